"""Times whole decodes of one batch, and never a program's first run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from speculative.engine import programs
from speculative.engine.request import Prompt
from speculative.errors import logger
from speculative.generator import Generator
from speculative.options import Options

Key = TypeVar("Key")
T = TypeVar("T")

_MAX_RUNS = 8  # Any run may compile new programs, since `auto` tries other strategies.


class Timing(NamedTuple):
    tokens: int
    seconds: float  # With prefill, and without compilation.
    calls: int
    prefill_seconds: float
    longest_output: int


def warm(generator: Generator, work: Callable[[], T]) -> T:
    """Repeats timed work until a run uses no new program and none compiles. Returns its result.

    A program's first run is slow, because it loads its kernels and touches new memory.
    """
    for _ in range(_MAX_RUNS):
        generator.background.finish_all()
        before = programs.first_runs(), generator.background.jobs
        result = work()
        if before == (programs.first_runs(), generator.background.jobs):
            return result
    logger.warning("Every run compiled another program, so this timing includes its first run.")
    return result


def time_once(generator: Generator, prompts: Sequence[Prompt], options: Options) -> Timing:
    return warm(generator, lambda: _time(generator, prompts, options))


def _time(generator: Generator, prompts: Sequence[Prompt], options: Options) -> Timing:
    scheduler = generator.scheduler()
    options = dataclasses.replace(options, batch_size=options.batch_size or len(prompts))
    outputs = [each for request in scheduler.run(prompts, options) for each in request.completions]
    lengths = [len(each.tokens) for each in outputs]
    calls = sum(each.calls for each in outputs)
    stats = scheduler.stats
    return Timing(sum(lengths), stats.seconds, calls, stats.prefill_seconds, max(lengths))


def time_interleaved(
    variants: Mapping[Key, tuple[Generator, Options]],
    prompts: Sequence[Prompt],
    repeats: int = 1,
    advance: Callable[[], None] = lambda: None,
) -> dict[Key, Timing]:
    """Each variant's median. Runs are interleaved, so that a busy moment slows all alike."""
    timings: dict[Key, list[Timing]] = {key: [] for key in variants}
    for repeat in range(repeats):
        backwards = (repeat + prompts[0].index) % 2  # So that no variant is always first.
        for key in reversed(list(variants)) if backwards else variants:
            generator, options = variants[key]
            timings[key].append(time_once(generator, prompts, options))
            advance()
    middle = (repeats - 1) // 2
    return {key: sorted(runs, key=lambda t: t.seconds)[middle] for key, runs in timings.items()}
