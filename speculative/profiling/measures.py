"""The quantities in the paper's formula, measured for a loaded generator."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from speculative.decoding import loop
from speculative.decoding.acceptance import OverlapDecoder
from speculative.decoding.protocols import Drafter, Inputs, Proposal, needs_states
from speculative.decoding.rules import Rules
from speculative.decoding.state import State
from speculative.decoding.verifiers import Outcome, verify
from speculative.engine import shapes
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.kernels.layout import to_host
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.policy import Choice

ALPHA_TOKENS = 10_000  # As in the paper.
_ALPHA_BATCH, _LONG = 16, 256
_REPEATS = 7
_ENCODER_REPEATS = 3
_DRAFT_STEPS = 4


class Overlaps(NamedTuple):
    sums: np.ndarray  # [prompts, drafters, leniences]
    positions: np.ndarray  # [prompts]


class AlphaMeter:
    """Measures several generators' drafters along one decode of the target that they share."""

    def __init__(self, generators: Sequence[Generator]) -> None:
        self._generator = generators[0]
        drafters = (generator.drafter for generator in generators)
        self._drafters = tuple(drafter for drafter in drafters if drafter is not None)

    def measure(
        self, prompts: Sequence[Prompt], samplings: Sequence[Options], leniences: Sequence[float]
    ) -> Iterator[Overlaps]:
        """For each of several ways to sample."""
        target = self._generator.target
        if any(map(needs_states, self._drafters)):
            target = target.keeping_states()

        def choose(options: Options, rules: Rules, *_: object) -> Choice:
            plain = loop.Decoder(target, None, rules, gamma=0)
            return Choice(OverlapDecoder(plain, self._drafters, np.float32(leniences)))  # type: ignore[arg-type]

        for options in samplings:
            plainly = {"lenience": 1.0, "verifier": None, "logprobs": False}
            options = _one_sequence(options, batch_size=_alpha_batch_size(prompts), **plainly)
            requests = self._generator.scheduler(choose).run(prompts, options)
            # A draft is never asked for the last token before the length limit.
            found = [r.completions[0].measures[: r.limit - 1] for r in requests]  # type: ignore[index]
            yield Overlaps(np.stack([row.sum(0) for row in found]), np.array([*map(len, found)]))


def _one_sequence(options: Options, **changes: Any) -> Options:
    single: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "draft_nodes": 0}
    return dataclasses.replace(options, **single | changes)


def in_turn(prompts: Sequence[Prompt]) -> Iterator[Sequence[Prompt]]:
    """Batches in the prompts' own order, so that stopping early does not favour long ones."""
    size = _alpha_batch_size(prompts)
    return (prompts[first : first + size] for first in range(0, len(prompts), size))


def _alpha_batch_size(prompts: Sequence[Prompt]) -> int:
    return _ALPHA_BATCH // (2 if max(len(prompt.tokens) for prompt in prompts) > _LONG else 1)


class StepCosts(NamedTuple):
    seconds: float  # A target step.
    c: float  # A drafted token, in target steps.
    v: dict[int, float]  # By γ: scoring γ + 1 tokens, in target steps.


def measure_costs(
    generator: Generator, prompts: Sequence[Prompt], options: Options, gammas: Sequence[int]
) -> StepCosts:
    """Times each part of a block alone, taking turns, and keeps the medians."""
    steps = {"gamma": _DRAFT_STEPS, "max_new_tokens": _DRAFT_STEPS + 1, "min_new_tokens": 0}
    options = _one_sequence(options, batch_size=options.batch_size or len(prompts), **steps)
    batch = generator.scheduler().batch_for(prompts, options)
    decoder, state = batch.decoder, batch.prefill()

    def compiled(function: Callable, **static: int) -> Callable:
        return generator.programs.get(function, decoder, state, donate=(1,), **static)

    parts: dict[int | str, Callable] = {g: compiled(_score, gamma=g) for g in (0, *gammas)}
    parts["draft"] = compiled(_draft)
    times: dict[int | str, list[float]] = {part: [] for part in parts}
    for _ in range(_REPEATS):
        for part, program in parts.items():
            began = time.perf_counter()
            state, output = jax.block_until_ready(program(decoder, state))
            seconds = time.perf_counter() - began
            tokens = max(1, int(to_host(output.count).max())) if part == "draft" else 1
            times[part].append(seconds / tokens)
    step = statistics.median(times[0])
    cost = {part: statistics.median(times[part]) / step for part in parts}
    return StepCosts(step, cost["draft"], {gamma: cost[gamma] for gamma in gammas})


def measure_encoders(generator: Generator, prompts: Sequence[Prompt]) -> list[float]:
    """The seconds that the target, and then the drafter, take to read the prompts."""
    size = shapes.padded_batch_size(len(prompts), generator.target)
    inputs = shapes.to_inputs(prompts, size, generator.target)
    capacity = inputs.prefix.shape[1] + 1
    found = []
    for read, reader in (
        (LoadedModel.prefill, generator.target),
        (_init, generator.drafter),
    ):
        program = generator.programs.get(read, reader, inputs, capacity=capacity)
        times = []
        for _ in range(_ENCODER_REPEATS):
            began = time.perf_counter()
            jax.block_until_ready(program(reader, inputs))
            times.append(time.perf_counter() - began)
        found.append(statistics.median(times))
    return found


def _init(drafter: Drafter, inputs: Inputs, capacity: int) -> PyTree:
    return drafter.init(inputs, capacity)


def _score(decoder: loop.Decoder, state: State, *, gamma: int) -> tuple[State, Outcome]:
    count = jnp.where(state.live, gamma, 0)
    draft = Proposal(jnp.zeros((len(count), gamma), jnp.int32), count)
    logits, state = decoder.score(state, draft)
    return state, verify(decoder.rules, state, draft, logits, gamma)


def _draft(decoder: loop.Decoder, state: State) -> tuple[State, Proposal]:
    draft, state = decoder.propose(state)
    return state, Proposal(draft.tokens, draft.count)
