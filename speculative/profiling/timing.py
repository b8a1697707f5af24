"""Times several ways to decode one batch, taking turns, so that a busy moment slows all alike."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.options import Options
from speculative.profiling import intervals

Key = TypeVar("Key")


class Timing(NamedTuple):
    tokens: int
    seconds: float  # With the encoders, and without compilation.
    calls: int
    prefill_seconds: float
    longest: int  # The tokens of the batch's longest output.


def time_once(generator: Generator, prompts: Sequence[Prompt], options: Options) -> Timing:
    scheduler = generator.scheduler()
    options = dataclasses.replace(options, batch_size=options.batch_size or len(prompts))
    outputs = [each for request in scheduler.run(prompts, options) for each in request.completions]
    lengths, calls = [len(each.tokens) for each in outputs], sum(each.calls for each in outputs)
    stats = scheduler.stats
    return Timing(sum(lengths), stats.seconds, calls, stats.prefill_seconds, max(lengths))


def time_in_turn(
    ways: Mapping[Key, tuple[Generator, Options]],
    prompts: Sequence[Prompt],
    repeats: int = 1,
    advance: Callable[[], None] = lambda: None,
) -> dict[Key, Timing]:
    """The median timing of each way."""
    timings: dict[Key, list[Timing]] = {key: [] for key in ways}
    for repeat in range(repeats):
        backwards = (repeat + prompts[0].index) % 2  # So that none is always first.
        for key in reversed(list(ways)) if backwards else ways:
            generator, options = ways[key]
            timings[key].append(time_once(generator, prompts, options))
            advance()
    middle = (repeats - 1) // 2
    return {key: sorted(found, key=lambda t: t.seconds)[middle] for key, found in timings.items()}


def speedup(timings: Sequence[Timing], plain: Sequence[Timing]) -> intervals.Estimate:
    pairs = zip(timings, plain, strict=True)
    rows = [(one.tokens, one.seconds, other.tokens, other.seconds) for one, other in pairs]
    return intervals.estimate(rows, intervals.speedup)
