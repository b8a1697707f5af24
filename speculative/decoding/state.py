"""What the loop carries from block to block. Every array has the batch as its first axis."""

import enum
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, UInt32

from speculative.decoding.pacing import AcceptanceStats
from speculative.decoding.processors import History
from speculative.decoding.protocols import Drafter, Inputs, Model

# Values of `origin`. REPLACED + t says that the target's token replaced the drafted token t.
DRAFT, TARGET, REPLACED = 0, 1, 2
_GENERATOR = "threefry2x32"  # Named, so that a seed gives the same tokens whatever JAX's default.


class RandomStream(enum.IntEnum):
    """Independent streams of a row's randomness."""

    COUPLED = 0
    DRAFT = 1
    DRAFTER = 2
    ACCEPT = 3
    CORRECT = 4
    SAMPLE = 5  # Seeds the further samples of one input.


class BatchInputs(NamedTuple):
    """A batch to decode. A row's randomness comes from its seed and its index among the inputs."""

    inputs: Inputs
    max_new_tokens: Int[Array, " batch"]  # 0 for a padding row.
    seed: UInt32[Array, " #batch"]
    index: Int[Array, " batch"]  # type: ignore[assignment]


class DecodeState(struct.PyTreeNode):
    tokens: Int[Array, "batch capacity"]  # The prefix, then the output.
    origin: Int[Array, "batch capacity"]
    token_stats: PyTree  # None, or [batch, capacity, ...]: such as each token's log-probability.
    start: Int[Array, " batch"]  # Where the output begins.
    length: Int[Array, " batch"]
    end: Int[Array, " batch"]  # The length at which a row is stopped.
    live: Bool[Array, " batch"]
    stopped: Bool[Array, " batch"]  # Whether it met a stop token or a stop string.
    fault: Int[Array, " batch"]  # A `rules.Fault`.
    constraint_state: Int[Array, " batch"]  # The automaton's state after the committed tokens.
    key_data: UInt32[Array, "batch 2"]
    calls: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    stats: AcceptanceStats
    target: PyTree
    drafter: PyTree

    @property
    def history(self) -> History:
        return History(self.tokens, self.length, self.start, self.end)

    def keys(self, stream: RandomStream, *counters: Array | int) -> PRNGKeyArray:
        keys = jax.random.wrap_key_data(self.key_data, impl=_GENERATOR)
        for counter in (stream.value, *counters):
            keys = jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(counter, keys.shape))
        return keys

    def repeated(self, copies: int) -> Self:
        """Repeats each row for independent samples. The first copy keeps the row's key."""
        state = jax.tree.map(lambda array: jnp.repeat(array, copies, 0), self)
        copy = jnp.arange(len(state.live)) % copies
        further = jax.random.key_data(state.keys(RandomStream.SAMPLE, copy))
        return state.replace(key_data=jnp.where(copy[:, None] > 0, further, state.key_data))

    def without_caches(self) -> Self:
        """The part of the state that the host reads."""
        return self.replace(key_data=None, stats=None, target=None, drafter=None)


def prefill(
    target: Model, drafter: Drafter | None, batch_inputs: BatchInputs, capacity: int
) -> DecodeState:
    inputs = batch_inputs.inputs
    batch, width = inputs.prefix.shape
    end = jnp.minimum(inputs.prefix_length + batch_inputs.max_new_tokens, target.max_positions)
    seeds = jnp.broadcast_to(batch_inputs.seed, (batch,))
    keys = jax.vmap(lambda seed: jax.random.key(seed, impl=_GENERATOR))(seeds)
    zeros = jnp.zeros(batch, jnp.int32)
    return DecodeState(
        tokens=jnp.pad(inputs.prefix, ((0, 0), (0, capacity - width))),
        origin=jnp.zeros((batch, capacity), jnp.int32),
        token_stats=None,
        start=inputs.prefix_length,
        length=inputs.prefix_length,
        end=end,
        live=inputs.prefix_length < end,
        stopped=jnp.zeros(batch, bool),
        fault=zeros,
        constraint_state=zeros,
        key_data=jax.random.key_data(jax.vmap(jax.random.fold_in)(keys, batch_inputs.index)),
        calls=zeros,
        drafted=zeros,
        stats=AcceptanceStats.empty(batch),
        target=target.prefill(inputs, capacity),
        drafter=None if drafter is None else drafter.init(inputs, capacity),
    )
