"""The quantities in the paper's formula, measured for a loaded generator."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from speculative.decoding import acceptance, loop
from speculative.decoding.protocols import Proposal
from speculative.decoding.state import State
from speculative.generator import Generator
from speculative.options import Options
from speculative.running.batching import Batch, Prompt, batches

_REPEATS = 7
_DRAFT_STEPS = 4


def measure_alpha(
    generator: Generator, prompts: Sequence[Prompt], options: Options
) -> tuple[float, int]:
    """α, and the number of the target's tokens that it is the mean over."""
    options = dataclasses.replace(options, gamma=1)
    total, positions = 0.0, 0
    for batch in batches(prompts, None, generator._target):
        job = generator._job(batch, options)
        arguments = (generator._decoder(options, batch.size), job.start(options.max_new_tokens))
        overlap, counted = generator._programs.get(acceptance.overlap, *arguments)(*arguments)
        total, positions = total + float(overlap), positions + int(counted)
    return total / max(positions, 1), positions


class StepCosts(NamedTuple):
    c: float  # A drafted token, in target steps.
    v: dict[int, float]  # By γ: scoring γ + 1 tokens, in target steps.


def measure_costs(
    generator: Generator, batch: Batch, options: Options, gammas: Sequence[int]
) -> StepCosts:
    """Times each part of a block alone, taking turns, and keeps the medians."""
    options = dataclasses.replace(options, gamma=_DRAFT_STEPS, max_new_tokens=_DRAFT_STEPS + 1)
    decoder = generator._decoder(options, batch.size)
    state = generator._job(batch, options).start()

    def compiled(function: Callable, **static: int) -> Callable:
        return generator._programs.get(function, decoder, state, donate=(1,), **static)

    parts: dict[int | str, Callable] = {g: compiled(_score, gamma=g) for g in (0, *gammas)}
    parts["draft"] = compiled(_draft)
    times: dict[int | str, list[float]] = {part: [] for part in parts}
    for _ in range(_REPEATS):
        for part, program in parts.items():
            began = time.perf_counter()
            state, output = jax.block_until_ready(program(decoder, state))
            steps = max(1, int(output.count.max())) if part == "draft" else 1
            times[part].append((time.perf_counter() - began) / steps)
    cost = {part: statistics.median(times[part]) / statistics.median(times[0]) for part in parts}
    return StepCosts(cost["draft"], {gamma: cost[gamma] for gamma in gammas})


def _score(decoder: loop.Decoder, state: State, *, gamma: int) -> tuple[State, Any]:
    count = jnp.where(state.live, gamma, 0)
    draft = Proposal(jnp.zeros((len(count), gamma), jnp.int32), count)
    logits, target_state = loop.score(decoder, state, draft)
    return state.replace(target=target_state), loop.verify(decoder, state, draft, logits)


def _draft(decoder: loop.Decoder, state: State) -> tuple[State, Proposal]:
    draft, drafter_state = loop.propose(decoder, state)
    return state.replace(drafter=drafter_state), Proposal(draft.tokens, draft.count)
