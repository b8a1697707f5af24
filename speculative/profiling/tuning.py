"""Tries each γ and verifier on real inputs, beside what the paper's formula predicts."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from speculative import policy, progress, theory
from speculative.engine.request import Prompt
from speculative.generator import Generator, Input, load_generators
from speculative.loading import placement
from speculative.loading.target import Target
from speculative.options import Options
from speculative.profiling import intervals, timing
from speculative.profiling.alpha import estimate_alpha
from speculative.profiling.intervals import Estimate
from speculative.profiling.measures import measure_costs
from speculative.profiling.timing import Timing


class Trial(NamedTuple):
    options: Options
    v: Estimate | None  # None for `auto`, as is `predicted`.
    tokens_per_call: float
    predicted: float | None  # Speed-ups over plain decoding, with the encoders included.
    speedup: Estimate

    @property
    def verifier(self) -> str:
        chosen = self.options.chosen_verifier
        return chosen if isinstance(chosen, str) else getattr(chosen, "__name__", "own")


class Tuning(NamedTuple):
    """One draft at one temperature."""

    draft: str
    temperature: float
    alpha: Estimate
    alpha_tokens: int
    c: Estimate
    trials: list[Trial]

    @property
    def best(self) -> Trial:
        return max(self.trials, key=lambda trial: trial.speedup.value)


def load_candidates(target: Target, drafts: Sequence[str], **how: Any) -> Iterator[Generator]:
    """A generator for each draft. `auto` stands for each of the default's candidates."""
    named = [draft for draft in drafts if draft != "auto"]
    generators = load_generators(target, ["none", *named], **how)
    plain = next(generators)
    yield from generators
    if "auto" in drafts:
        sibling = policy.open_sibling(target)
        for draft in policy.candidates(plain.policy.timing, sibling, placement.free_bytes()):
            if draft.name not in named:
                yield Generator(target, plain.target, [draft])


def tune(
    generator: Generator, inputs: Sequence[Input], settings: Sequence[Options], repeats: int
) -> Tuning:
    """`settings` differ only in γ and the verifier."""
    usual = settings[0]
    prompts = generator.prompts(inputs, usual)
    size = usual.batch_size or 1
    ordered = prompts if size == 1 else sorted(prompts, key=lambda prompt: -len(prompt.tokens))
    batches = [ordered[first : first + size] for first in range(0, len(ordered), size)]
    plain, *drafted = _time(
        generator, batches, [dataclasses.replace(usual, gamma=0), *settings], repeats
    )
    longest = max(one.longest for one in plain)
    alpha, alpha_tokens = estimate_alpha(generator, prompts, usual, longest)
    gammas = sorted({options.gamma for options in settings if isinstance(options.gamma, int)})
    c, v = _costs(generator, batches[len(batches) // 2], usual, gammas)

    def trial(options: Options, timings: Sequence[Timing]) -> Trial:
        tokens_per_call = sum(one.tokens for one in timings) / sum(one.calls for one in timings)
        measured, gamma = timing.speedup(timings, plain), options.gamma
        if not isinstance(gamma, int):
            return Trial(options, None, tokens_per_call, None, measured)
        gain = float(theory.speedup(alpha.value, gamma, c.value, v[gamma].value))
        predicted = _with_encoders(gain, timings, plain)
        return Trial(options, v[gamma], tokens_per_call, predicted, measured)

    trials = list(map(trial, settings, drafted))
    return Tuning(generator.draft_name, usual.temperature, alpha, alpha_tokens, c, trials)


def _time(
    generator: Generator,
    batches: Sequence[Sequence[Prompt]],
    settings: Sequence[Options],
    repeats: int,
) -> list[list[Timing]]:
    """By setting, then batch."""
    ways = {place: (generator, options) for place, options in enumerate(settings)}
    with progress.bar("Timing", len(batches) * len(ways) * repeats) as advance:
        by_batch = [timing.time_in_turn(ways, batch, repeats, advance) for batch in batches]
    return [[timings[place] for timings in by_batch] for place in ways]


def _costs(
    generator: Generator, prompts: Sequence[Prompt], options: Options, gammas: Sequence[int]
) -> tuple[Estimate, dict[int, Estimate]]:
    """c, and v for each γ of `gammas`, which ascend."""
    rounds = [
        measure_costs(generator, prompts, options, gammas) for _ in range(intervals.FEWEST_SAMPLES)
    ]
    measured = np.array([[costs.v[gamma] for gamma in gammas] for costs in rounds])

    def v(place: int) -> Estimate:
        # A wider pass does all the work of a narrower one, so only noise can make it cheaper.
        return intervals.estimate(
            measured, lambda *sums: max(1, max(sums[: place + 1]) / len(rounds))
        )

    c = intervals.mean([costs.c for costs in rounds])
    return c, {gamma: v(place) for place, gamma in enumerate(gammas)}


def _with_encoders(gain: float, timings: Sequence[Timing], plain: Sequence[Timing]) -> float:
    """The whole speed-up, where drafting shortens only the time after the encoders."""
    decoding = sum(one.seconds - one.prefill_seconds for one in plain)
    expected = sum(one.prefill_seconds for one in timings) + decoding / gain
    return sum(one.seconds for one in plain) / expected
