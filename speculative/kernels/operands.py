"""The operands of the back ends' operations."""

from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from speculative.decoding.protocols import Tree
from speculative.kernels.partitioning import Partitioner

_Arrays = TypeVar("_Arrays")

# `gelu` is the tanh form. The kernels' sources number them in this order.
Activation = Literal["none", "relu", "gelu", "gelu_exact", "silu"]
Heads: TypeAlias = Float[Array, "batch n heads size"]
# The cosines and the sines of each token's angles.
Rotation: TypeAlias = tuple[Float[Array, "#batch n half_size"], Float[Array, "#batch n half_size"]]


class Norm(NamedTuple):
    """An RMS norm, or with a bias a layer norm."""

    scale: Float[Array, " depth"]
    epsilon: float
    bias: Float[Array, " depth"] | None = None


class Window(NamedTuple):
    """A query sees only the keys that are at most this many positions before it, and after it."""

    before: int
    after: int = 0


class Scoring(NamedTuple):
    """How the product of a query and a key becomes an attention score."""

    scale: float = 1.0
    soft_cap: float | None = None  # A scaled product s becomes soft_cap * tanh(s / soft_cap).
    window: Window | None = None


class Span(struct.PyTreeNode):
    """Where a block of tokens lies in each row.

    Only the first `count` tokens of a row matter. The native kernels skip the others, which
    makes padding, finished rows and short drafts free.
    """

    position: Int[Array, " #batch"]  # With one position for all rows, XLA builds only one bias.
    count: Int[Array, " batch"]
    tree: Tree | None = None
    # If given, the block ends within this many slots, and attention may leave the others out.
    slot_limit: int | None = struct.field(pytree_node=False, default=None)
    is_first: bool = struct.field(pytree_node=False, default=False)  # If so, `position` is 0.

    def positions(self, n: int) -> Int[Array, "#batch n"]:
        """The positions of the block's tokens in their sequences."""
        slots = self.position[:, None] + jnp.arange(n)
        if self.tree is None:
            return slots
        return jnp.take_along_axis(self.tree.positions, slots, 1, mode="clip")


class KVCache(struct.PyTreeNode):
    """One layer's keys and values, in its back end's layout. Padding with zeros enlarges it."""

    keys: Array
    values: Array | None  # On a GPU they may lie in `keys`. See XLA's `empty_cache`.
    partitioner: Partitioner | None = struct.field(pytree_node=False, default=None)
    # A TPU's forms, with `group_size` heads side by side. See XLA's `empty_cache`.
    slots_first: bool = struct.field(pytree_node=False, default=False)
    group_size: int = struct.field(pytree_node=False, default=1)

    # Whether attention reads unwritten slots too, so that they must hold numbers.
    needs_clearing: ClassVar[bool] = True

    def first_slots(self, count: int) -> Self:
        """A cache with at least that many of the slots, or with all of them."""
        index = np.s_[:, :count] if self.slots_first else np.s_[:, :, :count]
        return jax.tree.map(lambda stored: stored[index], self)


class PanelCache(KVCache):
    """The native kernels' layout, in which keys lie in panels of slots."""

    needs_clearing: ClassVar[bool] = False

    def first_slots(self, count: int) -> Self:
        assert self.values is not None
        panel = self.keys.shape[-1]
        keys = self.keys[:, :, : -(-count // panel)]
        return self.replace(keys=keys, values=self.values[:, :, :, : keys.shape[2] * panel])


Source: TypeAlias = tuple[KVCache, Int[Array, " batch"]]  # An encoder's keys, and their number.


def constrain_outputs(tree: _Arrays, partitioner: Partitioner) -> _Arrays:
    """Gives a program's outputs the one sharding that the next program is compiled for."""

    def pinned(node: Array | KVCache) -> Array | KVCache:
        if isinstance(node, KVCache):
            axes = ("batch", "slots", "heads") if node.slots_first else ("batch", "heads")
            return (node.partitioner or partitioner).constrain(node, *axes)
        return partitioner.constrain(node, *["batch"][: node.ndim])

    return jax.tree.map(pinned, tree, is_leaf=lambda node: isinstance(node, KVCache))


class PackedMatrix(struct.PyTreeNode):
    """A matrix as the native kernels stream it, in panels of a few columns."""

    panels: Array  # [panels, entries in one], with any scales among the weights.
    depth: int = struct.field(pytree_node=False)
    columns: int = struct.field(pytree_node=False)
    # A weight's bits when the model was loaded. After an update, a mark in float32 panels tells the
    # kernels whether they hold 16.
    bits: int = struct.field(pytree_node=False)


class QuantizedMatrix(struct.PyTreeNode):
    """A matrix of integers for XLA. Each group of rows has a scale for each column."""

    values: Int[Array, "depth columns"]
    scales: Float[Array, "groups columns"]  # Products are made in this type.
    bits: int = struct.field(pytree_node=False)


class TransposedMatrix(struct.PyTreeNode):
    """A matrix as the CUDA kernels stream it, in bfloat16 or int8. cuBLAS reads it as fast."""

    values: Array  # [out, in].
    scales: Float[Array, "1 columns"] | None = None  # For int8, in bfloat16.

    @property
    def bits(self) -> int:
        return 8 * self.values.dtype.itemsize


Matrix: TypeAlias = Array | PackedMatrix | QuantizedMatrix | TransposedMatrix
