"""Makes the loop's state from its parts: a small program lays it out, and prefills fill it in."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
from jaxtyping import PyTree

from speculative.decoding import loop
from speculative.decoding.protocols import Drafter, Inputs
from speculative.decoding.state import BatchInputs
from speculative.drafters.external import CheckedDrafter
from speculative.drafters.model import ModelDrafter
from speculative.engine import slots
from speculative.engine.prefill import Prefiller
from speculative.engine.request import Prompt
from speculative.models.model import LoadedModel


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Stands in for a model while a state is laid out, and marks where its cache goes."""

    number: int
    max_positions: int

    def prefill(self, inputs: Inputs, capacity: int) -> Self:
        return self


def start(
    prefiller: Prefiller,
    decoder: loop.AnyDecoder,
    prompts: Sequence[Prompt],
    inputs: BatchInputs,
    capacity: int,
    backlog: int,
) -> tuple[PyTree, list[list[int]]]:
    """`decoder.start`, and each model's cached tokens for each prompt. The target's come first."""
    run = prefiller.programs.run
    slot_count = decoder.cache_slots(capacity)
    decoder, models = _with_placeholders(decoder.for_start())
    state = run(loop.start, decoder, inputs, capacity=capacity)
    caches, cached = zip(
        *(
            prefiller.prefill(model, prompts, inputs.inputs, slot_count, backlog)
            for model in models
        ),
        strict=True,
    )
    if (copies := len(state.live) // len(inputs.index)) > 1:
        caches = run(slots.repeat_rows, caches, copies=copies)
    return _filled_in(state, caches), list(cached)


def prepare_start(
    prefiller: Prefiller, decoder: loop.AnyDecoder, inputs: BatchInputs, capacity: int
) -> PyTree:
    """Begins to compile `start`, and gives the shapes of its state."""
    slot_count = decoder.cache_slots(capacity)
    decoder, models = _with_placeholders(decoder.for_start())
    state = prefiller.programs.prepare(loop.start, decoder, inputs, capacity=capacity).out_info
    caches = [prefiller.prepare(model, inputs.inputs, slot_count) for model in models]
    if (rows := state.live.shape[0]) > len(inputs.index):
        caches = jax.tree.map(lambda like: like.update(shape=(rows, *like.shape[1:])), caches)
    return _filled_in(state, caches)


def start_drafter(
    prefiller: Prefiller, drafter: Drafter, prompts: Sequence[Prompt], inputs: Inputs, capacity: int
) -> PyTree:
    """`drafter.init`, with each of its models prefilled by the prefiller."""
    drafter, models = _with_placeholders(drafter)
    state = prefiller.programs.run(_init, drafter, inputs, capacity=capacity)
    return _filled_in(state, [prefiller.prefill(m, prompts, inputs, capacity)[0] for m in models])


def prepare_drafter(prefiller: Prefiller, drafter: Drafter, inputs: Inputs, capacity: int) -> None:
    """Begins to compile `start_drafter`."""
    drafter, models = _with_placeholders(drafter)
    prefiller.programs.prepare(_init, drafter, inputs, capacity=capacity)
    for model in models:
        prefiller.prepare(model, inputs, capacity)


def _init(drafter: Drafter, inputs: Inputs, *, capacity: int) -> PyTree:
    return drafter.init(inputs, capacity)


def _with_placeholders(owner: Any) -> tuple[Any, list[LoadedModel]]:
    models: list[LoadedModel] = []

    def stand_in(node: Any) -> Any:
        if not isinstance(node, LoadedModel):
            return node
        models.append(node)
        return _Placeholder(len(models) - 1, node.max_positions)

    return jax.tree.map(stand_in, owner, is_leaf=_is_opaque), models


def _filled_in(state: PyTree, caches: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(
        lambda node: caches[node.number] if isinstance(node, _Placeholder) else node,
        state,
        is_leaf=lambda node: isinstance(node, _Placeholder),
    )


def _is_opaque(node: object) -> bool:
    """A copy of the target has no prefill, and a user's drafter runs its own."""
    shares_cache = isinstance(node, ModelDrafter) and node.shares_cache
    return shares_cache or isinstance(node, LoadedModel | CheckedDrafter)
