"""Layers that the families share. A `norm` of None is left out, as a post-norm model needs."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative import kernels
from speculative.kernels import Activation, Backend, KVCache, Norm, Span
from speculative.models.parameters import Params

QKV = ["query", "key", "value"]
# An encoder's queries go in chunks of this size, on a back end that `holds_all_scores`.
_QUERIES_AT_ONCE = 1024
_BFLOAT16_SHIFT = 16  # A bfloat16 is the upper half of a float32.


def embed(
    table: Array, ids: Int[Array, "batch n"], scale: float = 1
) -> Float[Array, "batch n embed"]:
    """Ids past the table are clipped: a draft may have fewer than its target."""
    size = table.shape[-2]
    ids = jnp.clip(ids, 0, size - 1)
    if _is_in_halves(table):  # One flat table, since XLA would copy it to gather on another axis.
        ids = jnp.stack([ids, ids + size])
    taken = jnp.take(table.reshape(-1, table.shape[-1]), ids, axis=0, mode="clip")
    rows = _joined(*taken) if _is_in_halves(table) else _widened(taken)
    return rows if scale == 1 else kernels.unfused(rows * scale)


def as_float32(weights: Array) -> Array:
    """A whole parameter, however it is stored."""
    return _joined(*weights) if _is_in_halves(weights) else _widened(weights)


def _is_in_halves(table: Array) -> bool:
    """Whether it is a stack of its float32s' upper and lower 16 bits. See `packing.in_halves`."""
    return table.ndim == 3 and table.dtype == jnp.uint16


def _widened(weights: Array) -> Array:
    """A table of uint16 holds the bits of bfloat16s, which XLA:CPU would otherwise widen whole."""
    return _joined(weights, 0) if weights.dtype == jnp.uint16 else weights.astype(jnp.float32)


def _joined(upper: Array, lower: Array | int) -> Array:
    words = upper.astype(jnp.uint32) << _BFLOAT16_SHIFT | lower
    return jax.lax.bitcast_convert_type(words, jnp.float32)


def norm(params: Params, name: str, epsilon: float) -> Norm:
    return Norm(params[f"{name}/scale"], epsilon, params.get(f"{name}/bias"))


def project(
    backend: Backend,
    params: Params,
    names: list[str],
    x: Array,
    count: Array,
    norm: Norm | None,
    head_size: int,
) -> list[Float[Array, "batch n heads size"]]:
    """norm(x) times each of the matrices `names`, split into heads."""
    matrices, biases = _operands(params, names)
    outputs = backend.linear(x, matrices, count, norm=norm, biases=biases)
    return [y.reshape(*y.shape[:2], -1, head_size) for y in outputs]


def project_with_head_norms(
    backend: Backend, params: Params, x: Array, count: Array, input_norm: Norm, head_size: int
) -> tuple[Array, Array, Array]:
    """Queries, keys and values. The first two get the norm on each head, if the layer has one."""
    projected = project(backend, params, QKV, x, count, input_norm, head_size)
    return with_head_norms(backend, params, projected, count, input_norm.epsilon)


def with_head_norms(
    backend: Backend, params: Params, projected: list[Array], count: Array, epsilon: float
) -> tuple[Array, Array, Array]:
    queries, keys, values = projected
    queries = normalize_heads(backend, params, "query_norm", queries, count, epsilon)
    return queries, normalize_heads(backend, params, "key_norm", keys, count, epsilon), values


def normalize_heads(
    backend: Backend, params: Params, name: str, heads: Array, count: Array, epsilon: float
) -> Array:
    """Normalizes each head, if the layer has the norm `name`."""
    if f"{name}/scale" not in params:
        return heads
    return backend.normalize(heads, norm(params, name, epsilon), count)


def product(
    backend: Backend,
    params: Params,
    name: str,
    x: Array,
    count: Array,
    residual: Array | None = None,
) -> Array:
    """residual + x @ W + bias. Any heads in `x` are joined first."""
    matrices, biases = _operands(params, [name])
    x = x.reshape(*x.shape[:2], -1)
    return backend.linear(x, matrices, count, biases=biases, residual=residual)[0]


def add_self_attention(
    backend: Backend,
    params: Params,
    x: Array,
    span: Span,
    norm: Norm | None,
    cache: KVCache,
    head_size: int,
    bias: Array | None = None,
    scale: float = 1.0,
) -> tuple[Array, KVCache]:
    """x + causal attention(norm(x)), and the cache with these tokens' keys and values."""
    queries, keys, values = project(backend, params, QKV, x, span.count, norm, head_size)
    attended, cache = backend.self_attend(
        queries, keys, values, cache, span, bias=bias, scale=scale
    )
    return product(backend, params, "out", attended, span.count, residual=x), cache


def add_encoder_attention(
    backend: Backend,
    params: Params,
    x: Array,
    length: Array,
    norm: Norm | None,
    head_size: int,
    bias: Array | None = None,
    scale: float = 1.0,
) -> Array:
    """x + bidirectional attention(norm(x))."""
    queries, keys, values = project(backend, params, QKV, x, length, norm, head_size)
    cache = backend.fill_cache(keys, values, length)
    attended = attend_to_all(backend, queries, cache, length, bias=bias, scale=scale)
    return product(backend, params, "out", attended, length, residual=x)


def cross_attention_cache(
    backend: Backend,
    params: Params,
    encoded: Array,
    length: Array,
    norm: Norm | None,
    head_size: int,
) -> KVCache:
    keys, values = project(backend, params, ["key", "value"], encoded, length, norm, head_size)
    return backend.fill_cache(keys, values, length)


def add_cross_attention(
    backend: Backend,
    params: Params,
    x: Array,
    span: Span,
    norm: Norm | None,
    cache: KVCache,
    source_length: Array,
    head_size: int,
    scale: float = 1.0,
) -> Array:
    """x + attention from norm(x) to the encoder's output, whose keys and values `cache` holds."""
    (queries,) = project(backend, params, ["query"], x, span.count, norm, head_size)
    attended = backend.attend(queries, cache, span, length=source_length, scale=scale)
    return product(backend, params, "out", attended, span.count, residual=x)


def attend_to_all(
    backend: Backend, queries: Array, cache: KVCache, length: Array, **options: Any
) -> Array:
    """An encoder's attention, with the `options` of `Backend.attend`.

    Where all scores are held at once, a long source's queries go in pieces, so that memory grows
    linearly with it.
    """

    def attend(start: Array, piece: Array) -> Array:
        span = Span(start[None], jnp.clip(length - start, 0, piece.shape[1]))
        return backend.attend(piece, cache, span, length=length, **options)

    batch, width, *head = queries.shape
    if not backend.holds_all_scores or width <= _QUERIES_AT_ONCE or width % _QUERIES_AT_ONCE:
        return backend.attend(
            queries, cache, Span(jnp.zeros(1, jnp.int32), length), length=length, **options
        )
    pieces = queries.reshape(batch, -1, _QUERIES_AT_ONCE, *head).swapaxes(0, 1)
    starts = jnp.arange(0, width, _QUERIES_AT_ONCE)
    attended = jax.lax.map(lambda piece: attend(*piece), (starts, pieces))
    return attended.swapaxes(0, 1).reshape(queries.shape)


def add_mlp(
    backend: Backend,
    params: Params,
    x: Array,
    count: Array,
    norm: Norm | None,
    activation: Activation,
) -> Array:
    return mlp(backend, params, x, count, norm, activation, residual=x)


def mlp(
    backend: Backend,
    params: Params,
    x: Array,
    count: Array,
    norm: Norm | None,
    activation: Activation,
    residual: Array | None = None,
) -> Array:
    """residual + MLP(norm(x)). It is gated if it has `wi_0` and `wi_1` in place of `wi`."""
    gated = "wi/kernel" not in params
    matrices, biases = _operands(params, ["wi_0", "wi_1"] if gated else ["wi"])
    (hidden,) = backend.linear(
        x, matrices, count, norm=norm, biases=biases, activation=activation, gated=gated
    )
    return product(backend, params, "wo", hidden, count, residual)


def _operands(params: Params, names: list[str]) -> tuple[list[kernels.Matrix], list[Array | None]]:
    return [params[f"{n}/kernel"] for n in names], [params.get(f"{n}/bias") for n in names]
