"""The operations in plain JAX. Norms, softmax and all sums are float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from speculative.hardware import host
from speculative.kernels.operands import (
    Activation,
    KVCache,
    Norm,
    QuantizedMatrix,
    Scoring,
    Source,
    Span,
    TransposedMatrix,
)
from speculative.kernels.partitioning import Partitioner
from speculative.kernels.xla import gpu, quantization

_T = TypeVar("_T")

# A TPU stores bfloat16 arrays in tiles of this many rows and lanes.
_TILE_ROWS, _TILE_LANES = 16, 128
_TILE_GROUPS = 8  # The fewest rows that its compiler is seen to leave in a tile's rows.
_AMX_TILE_ROWS = 16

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


def _on_gpu(special: Callable[..., _T], usual: Callable[..., _T], *operands: object) -> _T:
    """Compiles `special` for an NVIDIA GPU. It may round differently from `usual`."""
    return jax.lax.platform_dependent(*operands, cuda=special, default=usual)


def _with_enough_rows(
    function: Callable[[Array], _T], rows: Array, dtype: DTypeLike, batch_axes: int = 0
) -> _T:
    """`function(rows)`, which multiplies them by matrices of `dtype`, padded if they are too few.

    A TPU's compiler takes a product of one row off the matrix unit, and estimates it at three
    times the cycles. In bfloat16, XLA:CPU sums such a product in another order, and more slowly.
    With AMX it does so for some products of up to 15 rows, which cost as much as a tile of 16.
    """
    count = math.prod(rows.shape[batch_axes:-1])
    last = rows.shape[-2]

    def at_least(fewest: int, rows: Array) -> _T:
        if count >= fewest:
            return function(rows)
        # The barriers keep the compiler from seeing that the padding is not needed.
        padded = jax.lax.optimization_barrier(_pad(rows, -2, -(-fewest * last // count)))
        products = jax.lax.optimization_barrier(function(padded))
        return jax.tree.map(lambda y: y[..., :last, :], products)

    on_tpu = 2
    on_cpu = 1
    if dtype == jnp.bfloat16:
        on_cpu = _AMX_TILE_ROWS if "amx_bf16" in host.cpu_features() else 2
    if count >= max(on_tpu, on_cpu):
        return function(rows)
    tpu, cpu = (functools.partial(at_least, fewest) for fewest in (on_tpu, on_cpu))
    return jax.lax.platform_dependent(rows, tpu=tpu, cpu=cpu, default=function)


def _product_dtype(matrix: Array | QuantizedMatrix | TransposedMatrix) -> DTypeLike:
    if isinstance(matrix, TransposedMatrix):
        return jnp.bfloat16
    return (matrix.scales if isinstance(matrix, QuantizedMatrix) else matrix).dtype


def _times_matrix(rows: Array, matrix: Array | QuantizedMatrix | TransposedMatrix) -> Array:
    if isinstance(matrix, TransposedMatrix):
        product = _product(rows, matrix.values.astype(jnp.bfloat16), 1)
        return product if matrix.scales is None else product * matrix.scales
    if not isinstance(matrix, QuantizedMatrix):
        return _product(rows, matrix, 0)
    if matrix.scales.shape[0] == 1:
        return _product(rows, matrix.values.astype(matrix.scales.dtype), 0) * matrix.scales
    return _product(rows, quantization.dequantize(matrix), 0)


def normalize(x: Array, norm: Norm, in_fixed_order: bool = True) -> Array:
    def mean(x: Array) -> Array:
        return unfused(_sum(x, in_fixed_order) / x.shape[-1])

    if norm.bias is not None:
        x = x - mean(x)
    x = x * jax.lax.rsqrt(mean(unfused(x * x)) + norm.epsilon) * norm.scale
    return x if norm.bias is None else x + norm.bias


def unfused(product: Array) -> Array:
    """Stops a fused multiply-add, which rounds differently and which XLA uses for some shapes."""
    return jnp.maximum(product, jnp.finfo(product.dtype).min)


def _sum(x: Array, in_fixed_order: bool) -> Array:
    """Sums the last axis. XLA:CPU's own order of summing changes with the number of tokens.

    A fixed order takes longer to compile, and is no use beside float32 products, which vary too.
    """
    plain = functools.partial(jnp.sum, axis=-1, keepdims=True)

    def by_halves(x: Array) -> Array:
        x = _pad(x, -1, 1 << (x.shape[-1] - 1).bit_length())
        while x.shape[-1] > 1:
            x = jnp.add(*jnp.split(x, 2, axis=-1))
        return x

    if not in_fixed_order:
        return plain(x)
    return jax.lax.platform_dependent(x, cpu=by_halves, default=plain)


def _softmax(scores: Array, in_fixed_order: bool) -> tuple[Array, Array]:
    """The softmax, and the logarithm of its denominator."""
    peak = scores.max(-1, keepdims=True)
    shifted = scores - peak
    if in_fixed_order:
        # This changes no value. Without it, XLA:CPU gives a large maximum to YNNPACK together with
        # the exp, whose last bits then depend on the batch.
        shifted = jnp.where(shifted > 0, 0, shifted)
    weights = jnp.exp(shifted)
    total = _sum(weights, in_fixed_order)
    return weights / total, peak + jnp.log(total)


def linear(
    x: Array,
    weights: Sequence[Any],
    norm: Norm | None,
    biases: Sequence[Array | None],
    activation: Activation,
    gated: bool,
    residual: Array | None,
) -> Sequence[Array]:
    dtype = _product_dtype(weights[0])

    def as_rows(x: Array, norm: Norm | None) -> Array:
        """XLA's fast CPU products are the two-dimensional ones."""
        x = x if norm is None else normalize(x, norm, in_fixed_order=dtype == jnp.bfloat16)
        return x.reshape(-1, x.shape[-1])

    def multiply(x: Array) -> list[Array]:
        rows = as_rows(x, norm)
        return _with_enough_rows(
            lambda rows: [_times_matrix(rows, w) for w in weights], rows, dtype
        )

    def multiply_on_gpu(x: Array) -> list[Array]:
        layer_norm, rms_norm = (None, norm) if norm is None or norm.bias is None else (norm, None)
        return gpu.multiply(as_rows(x, layer_norm), weights, rms_norm)

    products = _on_gpu(multiply_on_gpu, multiply, x) if gpu.suits(x, weights) else multiply(x)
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
    first, second = jnp.split(x, 2, axis=-1)
    cos = jnp.concatenate([cos, cos], -1)
    sin = jnp.concatenate([-sin, sin], -1)
    swapped = jnp.concatenate([second, first], -1)
    return unfused(x * cos[:, :, None]) + unfused(swapped * sin[:, :, None])


def empty_cache(
    shape: tuple[int, int, int, int], dtype: str, platform: str, partitioner: Partitioner | None
) -> KVCache:
    """For [batch, capacity, heads, size] keys, which are stored as [batch, heads, capacity, size].

    On a GPU each key is followed by its value, so that one kernel writes both.

    On a TPU the heads of a group lie side by side and the slots come first, as [batch, capacity,
    groups, width]. That fills whole tiles and keeps a token's entries together, as its scatter
    needs. Any other shape is copied to that form on entering a program, and back on leaving it.
    """
    batch, capacity, heads, size = shape
    if platform == "gpu":
        both = jnp.zeros((batch, heads, capacity, 2 * size), dtype)
        return KVCache(both, None, partitioner=partitioner)
    if platform != "tpu":
        zeros = jnp.zeros((batch, heads, capacity, size), dtype)
        return KVCache(zeros, zeros, partitioner=partitioner)
    group = _group_size(_on_one_device(heads, partitioner), size)
    capacity = _round_up(capacity, _TILE_ROWS)
    width = _round_up(group * size, _TILE_LANES)
    zeros = jnp.zeros((batch, capacity, heads // group, width), dtype)
    return KVCache(zeros, zeros, partitioner=partitioner, slots_first=True, group_size=group)


def filled_cache(
    keys: Array, values: Array, dtype: str, platform: str, partitioner: Partitioner | None
) -> KVCache:
    """A read-only cache has its heads first on a TPU too, which suits its products."""
    batch, n, heads, size = keys.shape
    lane_heads = max(1, _TILE_LANES // size) if platform == "tpu" else 1
    group = math.gcd(_on_one_device(heads, partitioner), lane_heads)
    keys, values = (
        new.astype(dtype).reshape(batch, n, -1, group * size).swapaxes(1, 2)
        for new in (keys, values)
    )
    return KVCache(keys, values, partitioner=partitioner, group_size=group)


def _on_one_device(heads: int, partitioner: Partitioner | None) -> int:
    return partitioner.sharding("heads").shard_shape((heads,))[0] if partitioner else heads


def _group_size(heads: int, size: int) -> int:
    """The fewest of a device's heads that fill whole lanes, in groups that fill whole tiles."""
    for group in range(1, heads):
        groups, rest = divmod(heads, group)
        if not rest and group * size % _TILE_LANES == 0 and groups % _TILE_GROUPS == 0:
            return group
    return heads


def _as_entries(new: Float[Array, "... heads size"], cache: KVCache) -> Array:
    """[..., groups, width], in the cache's type."""
    entries = new.reshape(*new.shape[:-2], -1, cache.group_size * new.shape[-1])
    return _pad(entries.astype(cache.keys.dtype), -1, cache.keys.shape[-1])


def write(cache: KVCache, keys: Array, values: Array, span: Span) -> KVCache:
    if cache.values is None:
        both = _as_entries(jnp.concatenate([keys, values], -1), cache)
        return cache.replace(keys=_write_entries(cache.keys, both, span, cache.slots_first))
    keys = _write_entries(cache.keys, _as_entries(keys, cache), span, cache.slots_first)
    values = _write_entries(cache.values, _as_entries(values, cache), span, cache.slots_first)
    return cache.replace(keys=keys, values=values)


def keep(cache: KVCache, slots: Array, span: Span) -> KVCache:
    def take(entries: Array, slots: Array) -> Array:
        return entries.at[slots].get(mode="clip")

    from_row = take if cache.slots_first else jax.vmap(take, (0, None), 1)
    moved = jax.tree.map(lambda stored: jax.vmap(from_row)(stored, slots), cache)
    # Without the barrier the reads are fused into the writes, which then need a copy to read.
    moved = jax.lax.optimization_barrier(moved)
    put = functools.partial(_write_entries, span=span, slots_first=cache.slots_first)
    return jax.tree.map(put, cache, moved)


@functools.partial(
    jax.jit, static_argnames="slots_first", inline=True
)  # Traced once for all layers.
def _write_entries(stored: Array, new: Array, span: Span, slots_first: bool) -> Array:
    def put(old: Array, new: Array, slots: Array) -> Array:
        return old.at[slots].set(new, mode="drop", unique_indices=True)

    def scatter(stored: Array, new: Array) -> Array:
        offsets = jnp.arange(new.shape[1])
        capacity = stored.shape[1 if slots_first else 2]
        # Tokens that are not in use go past the end, where a scatter drops them. A
        # dynamic_update_slice would clamp its index instead, and overwrite good entries.
        slots = span.position[:, None] + offsets
        slots = jnp.where(offsets < span.count[:, None], slots, capacity + offsets)
        into_row = put if slots_first else jax.vmap(put, (0, 1, None))
        return jax.vmap(into_row)(stored, new, slots)

    def scatter_two(stored: Array, new: Array) -> Array:
        """To scatter a lone token, XLA:CPU copies the whole cache and a GPU takes three kernels."""
        return scatter(stored, jnp.repeat(new, 2, axis=1) if new.shape[1] == 1 else new)

    def scatter_on_cpu(stored: Array, new: Array) -> Array:
        """XLA:CPU would widen the whole of a bfloat16 cache."""
        if stored.dtype != jnp.bfloat16:
            return scatter_two(stored, new)
        return scatter_two(stored.view(jnp.uint16), new.view(jnp.uint16)).view(stored.dtype)

    return jax.lax.platform_dependent(
        stored, new, cpu=scatter_on_cpu, cuda=scatter_two, default=scatter
    )


# Traced once for all layers.
@functools.partial(jax.jit, static_argnames=["scoring", "with_totals"], inline=True)
def attend(
    queries: Array,
    cache: KVCache,
    span: Span,
    length: Array | None,
    bias: Array | None,
    scoring: Scoring,
    with_totals: bool = False,
) -> tuple[Array, Array | None]:
    """If `with_totals`, also the logarithms of softmax's denominators, [batch, n, heads, 1]."""
    if cache.values is None:
        first_half, second_half = jnp.split(cache.keys, 2, -1)
        cache = cache.replace(keys=first_half, values=second_half)
    keys, values = (a.swapaxes(1, 2) if cache.slots_first else a for a in jax.tree.leaves(cache))
    n = queries.shape[1]
    capacity = keys.shape[2]
    slots = jnp.arange(capacity)
    tree = span.tree if length is None else None
    key_positions = slots if tree is None else _pad(tree.positions, -1, capacity)[:, None]
    distance = key_positions - span.positions(n)[..., None]
    visible = distance <= 0 if length is None else slots < length[:, None, None]
    visible = visible if tree is None else _pad(tree.mask, -1, capacity)
    if window := scoring.window:
        visible &= (distance >= -window.before) & (distance <= window.after)

    rows = _as_rows(queries, keys.shape[1], cache)
    scores = _times_cache(rows, keys, 3)
    scores *= scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * jnp.tanh(scores / scoring.soft_cap)
    if bias is not None:
        max_distance = bias.shape[1] // 2
        by_head = _look_up_bias(
            bias, jnp.clip(distance, -max_distance, max_distance) + max_distance
        )
        scores += by_head.reshape(-1, *scores.shape[1:])
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    weights, log_totals = _softmax(scores, in_fixed_order=keys.dtype == jnp.bfloat16)
    attended = _times_cache(weights, values, 2)
    log_totals = log_totals.reshape(len(queries), -1, n, 1).swapaxes(1, 2)
    return _from_rows(attended, queries.shape, cache), log_totals if with_totals else None


def _times_cache(rows: Array, stored: Array, axis: int) -> Array:
    def multiply(rows: Array) -> Array:
        return _with_enough_rows(lambda rows: _product(rows, stored, axis), rows, stored.dtype, 2)

    return _on_gpu(lambda rows: gpu.times_cache(rows, stored, axis), multiply, rows)


def attend_with_source(
    attend: Callable[..., tuple[Array, Any]],
    queries: Array,
    cache: KVCache,
    span: Span,
    length: Array | None,
    bias: Array | None,
    scoring: Scoring,
    source: Source | None,
) -> Array:
    """Attention to two caches under one softmax, from a back end's `attend` to each."""
    if source is None:
        return attend(queries, cache, span, length, bias, scoring)[0]
    own, own_total = attend(queries, cache, span, length, bias, scoring, True)
    everywhere = scoring._replace(window=None)
    other, other_total = attend(queries, source[0], span, source[1], None, everywhere, True)
    return other + unfused(jax.nn.sigmoid(own_total - other_total) * (own - other))


def _as_rows(
    queries: Float[Array, "batch n heads size"], groups: int, cache: KVCache
) -> Float[Array, "batch groups heads_of_a_group n width"]:
    """Each query is zero outside the lanes of its own head."""
    batch, n, _, size = queries.shape
    # Several query heads may share a head of the cache.
    sharing = jnp.moveaxis(queries.reshape(batch, n, groups * cache.group_size, -1, size), 3, 1)
    rows = jnp.moveaxis(_as_entries(sharing, cache), 3, 1)
    if cache.group_size == 1:
        return rows
    rows = jnp.where(_own_lanes(cache, size), rows[:, :, None], 0)
    return rows.reshape(batch, groups, -1, *rows.shape[-2:])


def _from_rows(rows: Array, shape: tuple[int, ...], cache: KVCache) -> Array:
    """The inverse of `_as_rows`, for queries of that shape."""
    batch, n, _, size = shape
    groups = rows.shape[1]
    width = rows.shape[-1]
    if cache.group_size > 1:
        rows = rows.reshape(batch, groups, cache.group_size, -1, n, width)
        rows = jnp.where(_own_lanes(cache, size), rows, 0).sum(2)
    entries = jnp.moveaxis(rows[..., : cache.group_size * size], 1, 3)
    sharing = entries.reshape(batch, -1, n, groups * cache.group_size, size)
    return jnp.moveaxis(sharing, 1, 3).reshape(shape)


def _own_lanes(cache: KVCache, size: int) -> np.ndarray:
    """[heads of a group, 1, 1, width]: the lanes that each head fills."""
    heads = np.arange(cache.group_size).reshape(-1, 1, 1, 1)
    return np.arange(cache.keys.shape[-1]) // size == heads


def _look_up_bias(
    bias: Float[Array, "heads distances"], index: Int[Array, "batch n keys"]
) -> Float[Array, "batch heads n keys"]:
    def multiply(bias: Array, index: Array) -> Array:
        """A TPU gathers one index at a time, and an input of 512 tokens has 262,144."""
        chosen = jax.nn.one_hot(index, bias.shape[1], dtype=bias.dtype)
        return jnp.einsum("hd,bnkd->bhnk", bias, chosen, precision="highest")

    def gather(bias: Array, index: Array) -> Array:
        # On a GPU the barrier makes all layers share one gather, which the softmax cannot absorb.
        return _on_gpu(jax.lax.optimization_barrier, jnp.asarray, bias[:, index].swapaxes(0, 1))

    return _on_tpu(multiply, gather, bias, index)


def _pad(array: Array, axis: int, size: int) -> Array:
    """Pads with zeros at the end of `axis`, up to `size`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return array if array.shape[axis] == size else jnp.pad(array, widths)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
