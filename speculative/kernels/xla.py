"""The back end for every device, in plain JAX. Norms, softmax and all sums are float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from speculative.kernels import quantization
from speculative.kernels.layout import Layout
from speculative.kernels.operands import Activation, Cache, Norm, QuantizedMatrix, Span

_T = TypeVar("_T")

# A TPU stores bfloat16 arrays in tiles of this many rows and lanes.
_TILE_ROWS, _TILE_LANES = 16, 128
_TILE_GROUPS = 8  # The fewest rows that its compiler is seen to leave in a tile's rows.

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


def _product(left: Array, stored: Array, axis: int) -> Array:
    """Sums the last axis of `left` against `axis` of `stored`; all but two axes are batch axes.

    Unlike einsum, this never makes XLA:CPU transpose the weights or the cache.
    """
    batch = tuple(range(stored.ndim - 2))
    return jax.lax.dot_general(
        left.astype(stored.dtype),
        stored,
        (((left.ndim - 1,), (axis,)), (batch, batch)),
        # Accelerators round float32 operands unless told not to.
        precision="highest" if stored.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


def _on_tpu(special: Callable[..., _T], usual: Callable[..., _T], *operands: object) -> _T:
    """Compiles `special` for a TPU and `usual` for any other device. They give equal values."""
    return jax.lax.platform_dependent(*operands, tpu=special, default=usual)


def _with_two_rows(function: Callable[[Array], _T], rows: Array, batch_axes: int = 0) -> _T:
    """`function(rows)`, which multiplies them by matrices, with a lone row doubled on a TPU.

    Its compiler takes a product of one row off the matrix unit, and estimates it at three times
    the cycles.
    """
    if math.prod(rows.shape[batch_axes:-1]) > 1:
        return function(rows)

    def doubled(rows: Array) -> _T:
        # The barriers keep the compiler from seeing that the second row is not needed.
        both = jax.lax.optimization_barrier(jnp.repeat(rows, 2, axis=-2))
        return jax.tree.map(lambda y: y[..., :1, :], jax.lax.optimization_barrier(function(both)))

    return _on_tpu(doubled, function, rows)


def _times_matrix(rows: Array, matrix: Array | QuantizedMatrix) -> Array:
    if not isinstance(matrix, QuantizedMatrix):
        return _product(rows, matrix, 0)
    if matrix.scales.shape[0] == 1:
        return _product(rows, matrix.values.astype(matrix.scales.dtype), 0) * matrix.scales
    return _product(rows, quantization.dequantize(matrix), 0)


def _normalize(x: Array, norm: Norm) -> Array:
    if norm.bias is not None:
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + norm.epsilon) * norm.scale
    return x if norm.bias is None else x + norm.bias


def linear(
    x: Array,
    weights: Sequence[Array | QuantizedMatrix],
    norm: Norm | None,
    biases: Sequence[Array | None],
    activation: Activation,
    gated: bool,
    residual: Array | None,
) -> Sequence[Array]:
    if norm is not None:
        x = _normalize(x, norm)
    # XLA's fast CPU products are the two-dimensional ones.
    rows = x.reshape(-1, x.shape[-1])
    products = _with_two_rows(lambda rows: [_times_matrix(rows, w) for w in weights], rows)
    if activation == "none" and residual is None:
        # Else a TPU folds the split into heads into the product, and keeps the weights transposed
        # as well: 3 GiB more for T5-XXL.
        products = _on_tpu(jax.lax.optimization_barrier, list, products)
    outputs = [product.reshape(*x.shape[:2], -1) for product in products]
    outputs = [y if bias is None else y + bias for y, bias in zip(outputs, biases, strict=True)]
    activate = _ACTIVATIONS[activation]
    outputs = [activate(outputs[0]) * outputs[1]] if gated else list(map(activate, outputs))
    return outputs if residual is None else [y + residual for y in outputs]


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), cos[:, :, None], sin[:, :, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def empty_cache(
    shape: tuple[int, int, int, int], dtype: str, platform: str, layout: Layout | None
) -> Cache:
    """For [batch, capacity, heads, size] keys, which are stored as [batch, heads, capacity, size].

    On a TPU the heads of a group lie side by side and the slots come first, as [batch, capacity,
    groups, width]. That fills whole tiles and keeps a token's entries together, as its scatter
    needs. Any other shape is copied to that form on entering a program, and back on leaving it.
    """
    batch, capacity, heads, size = shape
    if platform != "tpu":
        zeros = jnp.zeros((batch, heads, capacity, size), dtype)
        return Cache(zeros, zeros, native=False, layout=layout)
    group = _group_size(_on_one_device(heads, layout), size)
    capacity, width = _round_up(capacity, _TILE_ROWS), _round_up(group * size, _TILE_LANES)
    zeros = jnp.zeros((batch, capacity, heads // group, width), dtype)
    return Cache(zeros, zeros, native=False, layout=layout, slots_first=True, group_size=group)


def filled_cache(
    keys: Array, values: Array, dtype: str, platform: str, layout: Layout | None
) -> Cache:
    """One that is only read has its heads first on a TPU too, as its products prefer."""
    batch, n, heads, size = keys.shape
    lane_heads = max(1, _TILE_LANES // size) if platform == "tpu" else 1
    group = math.gcd(_on_one_device(heads, layout), lane_heads)
    keys, values = (
        new.astype(dtype).reshape(batch, n, -1, group * size).swapaxes(1, 2)
        for new in (keys, values)
    )
    return Cache(keys, values, native=False, layout=layout, group_size=group)


def _on_one_device(heads: int, layout: Layout | None) -> int:
    return layout.sharding("heads").shard_shape((heads,))[0] if layout else heads


def _group_size(heads: int, size: int) -> int:
    """The fewest of a device's heads that fill whole lanes, in groups that fill whole tiles."""
    for group in range(1, heads):
        groups, rest = divmod(heads, group)
        if not rest and group * size % _TILE_LANES == 0 and groups % _TILE_GROUPS == 0:
            return group
    return heads


def _as_entries(new: Float[Array, "... heads size"], cache: Cache) -> Array:
    """[..., groups, width], in the cache's type."""
    entries = new.reshape(*new.shape[:-2], -1, cache.group_size * new.shape[-1])
    return _pad(entries.astype(cache.keys.dtype), -1, cache.keys.shape[-1])


def write(cache: Cache, keys: Array, values: Array, span: Span) -> Cache:
    keys = _write_entries(cache.keys, _as_entries(keys, cache), span, cache.slots_first)
    values = _write_entries(cache.values, _as_entries(values, cache), span, cache.slots_first)
    return cache.replace(keys=keys, values=values)


def keep(cache: Cache, slots: Array, span: Span) -> Cache:
    def take(entries: Array, slots: Array) -> Array:
        return entries.at[slots].get(mode="clip")

    from_row = take if cache.slots_first else jax.vmap(take, (0, None), 1)
    moved = tuple(jax.vmap(from_row)(stored, slots) for stored in (cache.keys, cache.values))
    # Without the barrier the reads are fused into the writes, which then need a copy to read.
    keys, values = jax.lax.optimization_barrier(moved)
    keys = _write_entries(cache.keys, keys, span, cache.slots_first)
    return cache.replace(
        keys=keys, values=_write_entries(cache.values, values, span, cache.slots_first)
    )


@functools.partial(
    jax.jit, static_argnames="slots_first", inline=True
)  # Traced once for all layers.
def _write_entries(stored: Array, new: Array, span: Span, slots_first: bool) -> Array:
    def put(old: Array, new: Array, slots: Array) -> Array:
        return old.at[slots].set(new, mode="drop", unique_indices=True)

    def scatter(stored: Array, new: Array) -> Array:
        offsets, capacity = jnp.arange(new.shape[1]), stored.shape[1 if slots_first else 2]
        # Tokens that are not in use go past the end, where a scatter drops them. A
        # dynamic_update_slice would clamp its index instead, and overwrite good entries.
        slots = span.position[:, None] + offsets
        slots = jnp.where(offsets < span.count[:, None], slots, capacity + offsets)
        into_row = put if slots_first else jax.vmap(put, (0, 1, None))
        return jax.vmap(into_row)(stored, new, slots)

    def scatter_two(stored: Array, new: Array) -> Array:
        """XLA:CPU rewrites a scatter of one token into a form that copies the whole cache."""
        return scatter(stored, jnp.repeat(new, 2, axis=1))

    if new.shape[1] > 1:
        return scatter(stored, new)
    return jax.lax.platform_dependent(stored, new, cpu=scatter_two, default=scatter)


@functools.partial(jax.jit, static_argnames="scale", inline=True)  # Traced once for all layers.
def attend(
    queries: Array, cache: Cache, span: Span, length: Array | None, bias: Array | None, scale: float
) -> Array:
    keys, values = (
        a.swapaxes(1, 2) if cache.slots_first else a for a in (cache.keys, cache.values)
    )
    n, capacity = queries.shape[1], keys.shape[2]
    slots = jnp.arange(capacity)
    tree = span.tree if length is None else None
    key_positions = slots if tree is None else _pad(tree.positions, -1, capacity)[:, None]
    distance = key_positions - span.positions(n)[..., None]
    visible = distance <= 0 if length is None else slots < length[:, None, None]
    visible = visible if tree is None else _pad(tree.mask, -1, capacity)

    rows = _as_rows(queries, keys.shape[1], cache)
    scores = _with_two_rows(lambda rows: _product(rows, keys, 3), rows, batch_axes=2) * scale
    if bias is not None:
        reach = bias.shape[1] // 2
        by_head = _look_up_bias(bias, jnp.clip(distance, -reach, reach) + reach)
        scores += by_head.reshape(-1, *scores.shape[1:])
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min))
    attended = _with_two_rows(lambda rows: _product(rows, values, 2), weights, batch_axes=2)
    return _from_rows(attended, queries.shape, cache)


def _as_rows(
    queries: Float[Array, "batch n heads size"], groups: int, cache: Cache
) -> Float[Array, "batch groups heads_of_a_group n width"]:
    """Each is zero outside the lanes of the head whose keys it meets."""
    batch, n, _, size = queries.shape
    # Several query heads may share a head of the cache.
    sharing = jnp.moveaxis(queries.reshape(batch, n, groups * cache.group_size, -1, size), 3, 1)
    rows = jnp.moveaxis(_as_entries(sharing, cache), 3, 1)
    if cache.group_size == 1:
        return rows
    rows = jnp.where(_own_lanes(cache, size), rows[:, :, None], 0)
    return rows.reshape(batch, groups, -1, *rows.shape[-2:])


def _from_rows(rows: Array, shape: tuple[int, ...], cache: Cache) -> Array:
    """The inverse of `_as_rows`, for queries of that shape."""
    batch, n, _, size = shape
    groups, width = rows.shape[1], rows.shape[-1]
    if cache.group_size > 1:
        rows = rows.reshape(batch, groups, cache.group_size, -1, n, width)
        rows = jnp.where(_own_lanes(cache, size), rows, 0).sum(2)
    entries = jnp.moveaxis(rows[..., : cache.group_size * size], 1, 3)
    sharing = entries.reshape(batch, -1, n, groups * cache.group_size, size)
    return jnp.moveaxis(sharing, 1, 3).reshape(shape)


def _own_lanes(cache: Cache, size: int) -> np.ndarray:
    """[heads of a group, 1, 1, width]: the lanes that each of them fills."""
    heads = np.arange(cache.group_size).reshape(-1, 1, 1, 1)
    return np.arange(cache.keys.shape[-1]) // size == heads


def _look_up_bias(
    bias: Float[Array, "heads distances"], index: Int[Array, "batch n keys"]
) -> Float[Array, "batch heads n keys"]:
    def multiply(bias: Array, index: Array) -> Array:
        """A TPU gathers one index at a time, and an input of 512 tokens has 262,144."""
        chosen = jax.nn.one_hot(index, bias.shape[1], dtype=bias.dtype)
        return jnp.einsum("hd,bnkd->bhnk", bias, chosen, precision="highest")

    return _on_tpu(multiply, lambda bias, index: bias[:, index].swapaxes(0, 1), bias, index)


def _pad(array: Array, axis: int, size: int) -> Array:
    """With zeros at the end of `axis`, up to `size`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return array if array.shape[axis] == size else jnp.pad(array, widths)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
