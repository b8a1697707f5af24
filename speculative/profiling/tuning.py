"""Tries each γ and verifier on real inputs, beside what the paper's formula predicts."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from speculative import theory
from speculative.drafters.registry import Draft
from speculative.engine.request import Prompt
from speculative.generator import Generator, Input, load_generators
from speculative.io import progress
from speculative.loading import placement
from speculative.loading.target import Target
from speculative.options import LoadOptions, Options
from speculative.policy import defaults
from speculative.profiling import intervals
from speculative.profiling.alpha import estimate_alpha
from speculative.profiling.benchmark import Timing, time_interleaved
from speculative.profiling.intervals import Estimate
from speculative.profiling.measures import measure_costs


class Trial(NamedTuple):
    """One draft under one setting. Speed-ups are over plain decoding, and include prefill."""

    draft: str
    options: Options
    alpha: Estimate
    alpha_tokens: int
    c: Estimate
    v: Estimate | None  # None for γ = auto, as is `predicted`.
    tokens_per_call: float
    predicted: float | None
    speedup: Estimate
    block_cost: float = 0.0

    @property
    def verifier(self) -> str:
        chosen = self.options.chosen_verifier
        return chosen if isinstance(chosen, str) else getattr(chosen, "__name__", "own")


def load_candidates(
    target: Target, drafts: Sequence[Draft], loading: LoadOptions
) -> Iterator[Generator]:
    """A generator for each draft. `auto` stands for each of the default's candidates."""
    named = [draft for draft in drafts if draft != "auto"]
    generators = load_generators(target, ["none", *named], loading)
    plain = next(generators)
    yield from generators
    if "auto" in drafts:
        sibling = defaults.open_sibling(target)
        for draft in defaults.candidates(
            plain.policy.planner.timing, sibling, placement.free_bytes()
        ):
            if draft.name not in named:
                yield Generator(target, plain.target, [draft])


def tune(
    generator: Generator, inputs: Sequence[Input], settings: Sequence[Options], repeats: int
) -> list[Trial]:
    """A trial for each of `settings`, which differ only in γ and the verifier."""
    base = settings[0]
    prompts = generator.prompts(inputs, base)
    size = base.batch_size or 1
    ordered = prompts if size == 1 else sorted(prompts, key=lambda prompt: -len(prompt.tokens))
    batches = [ordered[first : first + size] for first in range(0, len(ordered), size)]
    timed = [dataclasses.replace(base, gamma=0), *settings]
    variants = {i: (generator, options) for i, options in enumerate(timed)}
    with progress.bar("Timing", len(batches) * len(variants) * repeats) as advance:
        by_batch = [time_interleaved(variants, batch, repeats, advance) for batch in batches]
    plain, *drafted = ([timings[i] for timings in by_batch] for i in variants)
    longest = max(run.longest_output for run in plain)
    alpha, alpha_tokens = estimate_alpha(generator, prompts, base, longest)
    gammas = sorted({options.gamma for options in settings if isinstance(options.gamma, int)})
    c, block, v_by_gamma = _costs(generator, batches[len(batches) // 2], base, gammas)

    def trial(options: Options, runs: Sequence[Timing]) -> Trial:
        v = predicted = None
        if isinstance(options.gamma, int):
            v = v_by_gamma[options.gamma]
            gain = float(theory.speedup(alpha.value, options.gamma, c.value, v.value + block))
            predicted = _with_prefill(gain, runs, plain)
        tokens_per_call = sum(run.tokens for run in runs) / sum(run.calls for run in runs)
        pairs = zip(runs, plain, strict=True)
        rows = [(run.tokens, run.seconds, other.tokens, other.seconds) for run, other in pairs]
        speedup = intervals.estimate(rows, intervals.speedup)
        draft = generator.draft_name
        return Trial(
            draft, options, alpha, alpha_tokens, c, v, tokens_per_call, predicted, speedup, block
        )

    return list(map(trial, settings, drafted))


def _costs(
    generator: Generator, prompts: Sequence[Prompt], options: Options, gammas: Sequence[int]
) -> tuple[Estimate, float, dict[int, Estimate]]:
    """Measures c, the block cost, and v for each γ. `gammas` must be in ascending order."""
    count = intervals.MIN_SAMPLES
    rounds = [measure_costs(generator, prompts, options, gammas) for _ in range(count)]
    measured = [[costs.v[gamma] for gamma in gammas] for costs in rounds]

    def v(index: int) -> Estimate:
        # A wider pass does all the work of a narrower one, so only noise can make it cheaper.
        return intervals.estimate(measured, lambda *sums: max(1, max(sums[: index + 1]) / count))

    c = intervals.mean([costs.c for costs in rounds])
    block = sum(costs.block for costs in rounds) / count
    return c, block, {gamma: v(index) for index, gamma in enumerate(gammas)}


def _with_prefill(gain: float, drafted: Sequence[Timing], plain: Sequence[Timing]) -> float:
    """The overall speed-up when decoding is `gain` times as fast, and prefill is not."""
    decoding = sum(run.seconds - run.prefill_seconds for run in plain)
    expected = sum(run.prefill_seconds for run in drafted) + decoding / gain
    return sum(run.seconds for run in plain) / expected
