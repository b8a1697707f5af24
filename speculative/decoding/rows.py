"""Small operations on padded batches, in which each row has a length of its own."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

T = TypeVar("T")


def leading(flags: Bool[Array, "... n"]) -> Int[Array, "..."]:
    """The number of true flags before the first false."""
    n = flags.shape[-1]
    return jnp.where(flags, n, jnp.arange(n, dtype=jnp.int32)).min(-1, initial=n)


def first(count: Int[Array, " batch"], width: int) -> Bool[Array, "batch width"]:
    """True in each row's first `count` places."""
    return jnp.arange(width) < count[:, None]


def take(array: Array, indices: Int[Array, "batch ..."]) -> Array:
    """`array[row, indices[row]]` for each row. Indices outside the row are clipped."""
    return jax.vmap(lambda row, at: jnp.take(row, at, 0, mode="clip"))(array, indices)


def read(array: Array, position: Int[Array, " batch"], width: int) -> Array:
    """`width` entries of each row, from its `position` on."""
    return take(array, position[:, None] + jnp.arange(width))


def write(array: Array, position: Array, values: Array, count: Array | int) -> Array:
    """Puts each row's first `count` values at its `position`. What does not fit is dropped."""
    if values.shape[1:] == (1,):  # A GPU takes three kernels to scatter a lone value.
        slot = jnp.where(jnp.asarray(count) > 0, position, -1)
        is_written = jnp.arange(array.shape[1]) == slot[:, None]
        return jnp.where(is_written, values.astype(array.dtype), array)
    offsets = jnp.arange(values.shape[1])
    in_use = offsets < jnp.asarray(count)[..., None]
    slots = jnp.where(in_use, position[:, None] + offsets, array.shape[1])
    return array.at[jnp.arange(len(array))[:, None], slots].set(values, mode="drop")


def select(rows: Bool[Array, " batch"], new: T, old: T) -> T:
    """`new` in those rows and `old` in the others, for each array of a pytree."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(rows, range(1, a.ndim)), a, b), new, old
    )


def exclusive_cumprod(values: Array) -> Array:
    """For each entry of a [batch, n] array, the product of those before it in its row."""
    return jnp.pad(values.cumprod(-1), ((0, 0), (1, 0)), constant_values=1)[:, :-1]
