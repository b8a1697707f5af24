"""Lays a tree of draft tokens out in a cache, behind the committed text."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from speculative.decoding import rows
from speculative.decoding.protocols import Proposal, Tree


def parents_of(draft: Proposal) -> Int[Array, "batch n"]:
    """Each token's parent. In a chain, that is the token before it."""
    if draft.parents is not None:
        return draft.parents
    return jnp.broadcast_to(jnp.arange(draft.tokens.shape[1]) - 1, draft.tokens.shape)


def ancestors(parents: Int[Array, "batch n"]) -> Bool[Array, "batch n n"]:
    """Whether node j is node i or lies above it."""
    nodes = jnp.arange(parents.shape[1])
    found = (nodes == nodes[:, None]) | (nodes == parents[..., None])
    for _ in range(len(nodes).bit_length()):  # Each squaring looks twice as far up.
        found = found.astype(jnp.float32) @ found.astype(jnp.float32) > 0
    return found


def lineage(parents: Int[Array, "batch n"]) -> Bool[Array, "batch n+1 n+1"]:
    """`ancestors` in a block: the last committed token, followed by a proposal's nodes."""
    return ancestors(jnp.pad(parents + 1, ((0, 0), (1, 0)), constant_values=-1))


def lay_out(
    visible: Bool[Array, "batch n nodes"],
    depths: Int[Array, "batch nodes"],
    first_slot: Int[Array, " batch"],
    capacity: int,
) -> Tree:
    """The mask and positions for nodes that are stored from `first_slot` on. Each of the n queries
    sees all earlier slots, and its `visible` nodes. A node at depth 0 has the position
    `first_slot`."""
    slots = jnp.arange(capacity)
    node = slots - first_slot[:, None]
    is_node = (node >= 0) & (node < depths.shape[1])
    sees = rows.take(visible.swapaxes(1, 2), node).swapaxes(1, 2)
    mask = (node < 0)[:, None] | (is_node[:, None] & sees)
    positions = jnp.where(is_node, first_slot[:, None] + rows.take(depths, node), slots)
    return Tree(mask, positions, extent=depths.shape[1])


def of_block(parents: Int[Array, "batch n"], position: Int[Array, " batch"], capacity: int) -> Tree:
    """The layout of the last committed token, at `position`, and a proposal's nodes after it."""
    visible = lineage(parents)
    return lay_out(visible, visible.sum(-1, dtype=jnp.int32) - 1, position, capacity)


def frontier(nodes: int, depth: int) -> int:
    """How many branches a draft follows at each depth, to have twice `nodes` to choose from."""
    return min(nodes, -(-2 * nodes // depth))


def spare_slots(nodes: int, depth: int) -> int:
    """The cache slots that growing and scoring such a tree take."""
    return max(nodes, frontier(nodes, depth) * depth) if nodes else 0
