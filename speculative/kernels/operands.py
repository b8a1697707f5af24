"""What the kernels' two back ends take in common."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from speculative.decoding.protocols import Tree
from speculative.kernels.layout import Layout

# `gated_gelu` takes two matrices and gives one output: gelu(x @ first) * (x @ second).
Activation = Literal["none", "relu", "gelu", "gated_gelu"]


class Norm(NamedTuple):
    """An RMS norm, or with a bias a layer norm."""

    scale: Float[Array, " depth"]
    epsilon: float
    bias: Float[Array, " depth"] | None = None


class Span(struct.PyTreeNode):
    """Where a block of tokens lies in each row.

    Only the first `count` tokens of a row matter. The native kernels skip the others, which
    makes padding, finished rows and short drafts free.
    """

    position: Int[Array, " #batch"]  # One for all rows saves XLA a bias for each.
    count: Int[Array, " batch"]
    tree: Tree | None = None

    def positions(self, n: int) -> Int[Array, "#batch n"]:
        """Of the block's tokens in their sequences."""
        slots = self.position[:, None] + jnp.arange(n)
        if self.tree is None:
            return slots
        return jnp.take_along_axis(self.tree.positions, slots, 1, mode="clip")


class Cache(struct.PyTreeNode):
    """One layer's keys and values, in its back end's layout. Padding with zeros enlarges it."""

    keys: Array
    values: Array
    native: bool = struct.field(pytree_node=False)
    layout: Layout | None = struct.field(pytree_node=False, default=None)


class Packed(struct.PyTreeNode):
    """A matrix as the native kernel streams it: float32, bfloat16's bits, or scaled int8."""

    panels: Array  # [columns / panel width, depth, panel width]
    scales: Float[Array, " columns"]  # Empty unless int8.
    columns: int = struct.field(pytree_node=False)
