"""Compiled copies of rows between states, and between a state and the prefix cache.

The native kernels never read a KV cache's unwritten slots, so those are neither copied nor cleared.
On XLA they are, since a masked slot that is not a number would still spoil a sum.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from speculative import kernels
from speculative.decoding.rows import leading
from speculative.kernels import KVCache
from speculative.models.config import ModelCache


def keep_live(state: PyTree, rows: Bool[Array, " batch"]) -> PyTree:
    return state.replace(live=state.live & rows)


def repeat_rows(cache: PyTree, *, copies: int) -> PyTree:
    return jax.tree.map(lambda array: jnp.repeat(array, copies, 0), cache)


def gather_rows(state: PyTree, rows: Int[Array, " batch"], *, new_shapes: tuple) -> PyTree:
    """A row of −1 is padding. Axes that grow are padded with zeros."""
    arrays, structure = jax.tree.flatten(state)
    dtypes = (array.dtype for array in arrays)
    like = jax.tree.unflatten(structure, map(jax.ShapeDtypeStruct, new_shapes, dtypes))
    unwritten = iter(
        kernels.allocate([*filter(_skips_unwritten, jax.tree.leaves(like, _skips_unwritten))])
    )
    places = leading(rows != jnp.arange(len(state.live))[:, None])  # Each old row's new place.

    def move(old: Any, new: Any) -> Any:
        if _skips_unwritten(old):
            return write_slots(next(unwritten), old, places)
        return _pad_to(old[rows], new.shape)

    return keep_live(jax.tree.map(move, state, like, is_leaf=_skips_unwritten), rows >= 0)


def insert_rows(state: PyTree, new: PyTree, places: Int[Array, " new"], *, written: int) -> PyTree:
    """Puts each new row at its place, unless that is past the end.

    Only the first `written` slots of its self-attention caches have been written.
    """

    def trim(node: Any) -> Any:
        if not isinstance(node, ModelCache) or node.self_attention[0].needs_clearing:
            return node
        return node._replace(self_attention=[c.first_slots(written) for c in node.self_attention])

    def put(old: Any, rows: Any) -> Any:
        if not _skips_unwritten(old):
            rows = _pad_to(rows, (len(rows), *old.shape[1:]))
        return write_slots(old, rows, places)

    new = jax.tree.map(trim, new, is_leaf=lambda node: isinstance(node, ModelCache))
    return jax.tree.map(put, state, new, is_leaf=_skips_unwritten)


def leading_slots(caches: PyTree, rows: Int[Array, " n"], *, count: int) -> PyTree:
    """The first `count` slots of those rows."""

    def trim(node: Any) -> Any:
        if isinstance(node, KVCache):
            return node.first_slots(count)
        return node[:, :count] if node.ndim > 1 else node

    trimmed = jax.tree.map(trim, caches, is_leaf=lambda node: isinstance(node, KVCache))
    return jax.tree.map(lambda array: array[rows], trimmed)


def write_slots(caches: PyTree, new: PyTree, places: Int[Array, " n"]) -> PyTree:
    """Writes each new row over the start of the row at its place, as far as it fits."""

    def put(array: Array, rows: Array) -> Array:
        common = [slice(min(sizes)) for sizes in zip(array.shape[1:], rows.shape[1:], strict=True)]
        return array.at[places, *common].set(rows[:, *common], mode="drop")

    return jax.tree.map(put, caches, new)


def _skips_unwritten(node: object) -> bool:
    return isinstance(node, KVCache) and not node.needs_clearing


def _pad_to(array: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
