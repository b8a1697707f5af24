"""What the loop carries from block to block. Every array has the batch as its first axis."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from speculative.decoding.pacing import Record
from speculative.decoding.protocols import Drafter, Inputs, Model

# Values of `State.origin`. Above them, the target's token replaced draft token origin − REPLACED.
DRAFT, TARGET, REPLACED = 0, 1, 2


class State(struct.PyTreeNode):
    tokens: Int[Array, "batch capacity"]  # The prefix, then the output.
    origin: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    end: Int[Array, " batch"]  # The length at which a row is stopped.
    live: Bool[Array, " batch"]
    broken: Bool[Array, " batch"]  # Whether the target gave logits that are not numbers.
    key: PRNGKeyArray
    calls: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    record: Record
    target: Any
    drafter: Any

    def report(self) -> "State":
        """What the host reads."""
        return self.replace(key=None, record=None, target=None, drafter=None)


def start(
    target: Model,
    drafter: Drafter | None,
    inputs: Inputs,
    max_new_tokens: Int[Array, " batch"],
    seed: Array,
    index: Int[Array, " batch"],
    *,
    capacity: int,
) -> State:
    """Reads a batch. A row's randomness comes from the seed and its `index` among the inputs."""
    batch, width = inputs.prefix.shape
    end = jnp.minimum(inputs.prefix_length + max_new_tokens, target.max_positions)
    key = jax.random.key(seed, impl="threefry2x32")
    return State(
        tokens=jnp.pad(inputs.prefix, ((0, 0), (0, capacity - width))),
        origin=jnp.zeros((batch, capacity), jnp.int32),
        length=inputs.prefix_length,
        end=end,
        live=inputs.prefix_length < end,
        broken=jnp.zeros(batch, bool),
        key=jax.vmap(jax.random.fold_in, (None, 0))(key, index),
        calls=jnp.zeros(batch, jnp.int32),
        drafted=jnp.zeros(batch, jnp.int32),
        record=Record.empty(batch),
        target=target.prefill(inputs, capacity),
        drafter=None if drafter is None else drafter.init(inputs, capacity),
    )


def is_cramped(state: State, gamma: int) -> Bool[Array, ""]:
    """Whether the next block might not fit in the buffers. It takes NumPy arrays too."""
    capacity = state.tokens.shape[-1]
    return (state.live & (state.length + gamma + 1 > capacity) & (state.end > capacity)).any()


def move(state: State, rows: Int[Array, " new_batch"], shapes: Sequence[tuple[int, ...]]) -> State:
    """Those `rows` alone, with the state's arrays enlarged to `shapes`. Row −1 is a filler."""

    def moved(array: Array, shape: tuple[int, ...]) -> Array:
        array = array[rows]
        padding = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
        return array if array.shape == shape else jnp.pad(array, padding)

    arrays, structure = jax.tree.flatten(state)
    state = jax.tree.unflatten(structure, map(moved, arrays, shapes))
    return state.replace(live=state.live & (rows >= 0))
