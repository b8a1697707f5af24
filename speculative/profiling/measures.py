"""Times each part of decoding alone: a target step, a draft step, verification and prefill."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from speculative.decoding import loop
from speculative.decoding.protocols import (
    Drafter,
    Inputs,
    Proposal,
    block_cost_of,
    cost_of,
    is_on_gpu,
)
from speculative.decoding.state import DecodeState
from speculative.decoding.verifiers import Verification, verify
from speculative.engine import shapes
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.hardware import clock
from speculative.kernels.partitioning import to_host
from speculative.models.model import LoadedModel
from speculative.options import Options

_REPEATS = 7
_PREFILL_REPEATS = 3
_DRAFT_STEPS = 4


class StepCosts(NamedTuple):
    seconds: float  # A target step.
    c: float  # A drafted token, in target steps.
    v: dict[int, float]  # By γ: scoring γ + 1 tokens, in target steps.
    block: float = 0.0  # What the drafter does once for a whole block, in target steps.


def single_sequence(options: Options, **changes: Any) -> Options:
    """The options without beams, extra samples or a draft tree."""
    return dataclasses.replace(
        options, num_beams=1, num_return_sequences=1, draft_nodes=0, **changes
    )


def measure_costs(
    generator: Generator, prompts: Sequence[Prompt], options: Options, gammas: Sequence[int]
) -> StepCosts:
    """Medians of interleaved runs, so that a busy moment slows every part alike."""
    steps = {"gamma": _DRAFT_STEPS, "max_new_tokens": _DRAFT_STEPS + 1, "min_new_tokens": 0}
    options = single_sequence(options, batch_size=options.batch_size or len(prompts), **steps)
    batch = generator.first_batch(prompts, options)
    decoder = batch.decoder
    state = batch.start()

    def compiled(function: Callable, **static: int) -> Callable:
        return generator.programs.get(function, decoder, state, donate=(1,), **static)

    parts: dict[int | str, Callable] = {g: compiled(_score, gamma=g) for g in (0, *gammas)}
    parts["draft"] = compiled(_draft)
    times: dict[int | str, list[float]] = {part: [] for part in parts}
    drafted = 1
    for _ in range(1 + _REPEATS):
        for part, program in parts.items():
            seconds, (state, output) = _timed(program, decoder, state)
            if part == "draft":
                drafted = max(1, int(to_host(output.count).max()))
                seconds /= drafted
            times[part].append(seconds)
    step = _warm_median(times[0])
    cost = {part: _warm_median(times[part]) / step for part in parts}
    # The measured time is split between the tokens and the block, in the ratio of the costs that
    # the drafter states.
    block_cost = block_cost_of(generator.drafter)
    share = block_cost / (block_cost + drafted * cost_of(generator.drafter)) if block_cost else 0.0
    v = {gamma: cost[gamma] for gamma in gammas}
    return StepCosts(step, (1 - share) * cost["draft"], v, share * drafted * cost["draft"])


def measure_prefills(generator: Generator, prompts: Sequence[Prompt]) -> list[float]:
    """The seconds of the target's prefill, and of the drafter's."""
    size = shapes.padded_batch_size(len(prompts), generator.target)
    inputs = shapes.to_inputs(prompts, size, generator.target)

    def median(prefill: Callable, model: object) -> float:
        capacity = inputs.prefix.shape[1] + 1
        program = generator.programs.get(prefill, model, inputs, capacity=capacity)
        return _warm_median(
            [_timed(program, model, inputs)[0] for _ in range(1 + _PREFILL_REPEATS)]
        )

    return [median(LoadedModel.prefill, generator.target), median(_init, generator.drafter)]


def _warm_median(seconds: Sequence[float]) -> float:
    """Without the program's first run."""
    return statistics.median(seconds[1:])


def _timed(program: Callable, *arguments: object) -> tuple[float, Any]:
    start = clock.now()
    output = jax.block_until_ready(program(*arguments))
    return clock.now() - start, output


def _init(drafter: Drafter, inputs: Inputs, capacity: int) -> PyTree:
    return drafter.init(inputs, capacity)


def _score(
    decoder: loop.Decoder, state: DecodeState, *, gamma: int
) -> tuple[DecodeState, Verification]:
    count = jnp.where(state.live, gamma, 0)
    draft = Proposal(jnp.zeros((len(count), gamma), jnp.int32), count)
    logits, state = decoder.score(state, draft)
    return state, verify(decoder.rules, state, draft, logits, gamma, is_on_gpu(decoder.target))


def _draft(decoder: loop.Decoder, state: DecodeState) -> tuple[DecodeState, Proposal]:
    draft, state = decoder.propose(state)
    return state, Proposal(draft.tokens, draft.count)
