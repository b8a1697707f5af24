"""Layers that the families share. A `norm` of None is left out, as a post-norm model needs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative import kernels
from speculative.kernels import Activation, Backend, Cache, Norm, Span
from speculative.models.parameters import Params

_QKV = ["query", "key", "value"]
_QUERIES_AT_ONCE = 1024  # In an encoder on XLA, which holds a score for each query and key.
_BFLOAT16_SHIFT = 16  # A bfloat16 is the upper half of a float32.


def look_up(table: Array, ids: Int[Array, "batch n"]) -> Float[Array, "batch n embed"]:
    """Ids past the table are clipped: a draft may have fewer than its target.

    A table of uint16 holds the bits of bfloat16s, which XLA:CPU would otherwise widen whole.
    """
    rows = jnp.take(table, ids, axis=0, mode="clip")
    if table.dtype == jnp.uint16:
        return jax.lax.bitcast_convert_type(rows.astype(jnp.uint32) << _BFLOAT16_SHIFT, jnp.float32)
    return rows.astype(jnp.float32)


def norm(params: Params, name: str, epsilon: float) -> Norm:
    return Norm(params[f"{name}/scale"], epsilon, params.get(f"{name}/bias"))


def normalize(x: Array, norm: Norm) -> Array:
    """For a norm that no product follows, and so cannot be fused into one."""
    if norm.bias is not None:
        x = x - _mean(x)
    # The maximum keeps XLA from fusing the squares with their sum for some shapes only.
    x = x * jax.lax.rsqrt(_mean(jnp.maximum(x * x, 0)) + norm.epsilon) * norm.scale
    return x if norm.bias is None else x + norm.bias


def _mean(x: Array) -> Array:
    """Summed by halves. The order of XLA's own sum changes with the number of tokens."""
    size = x.shape[-1]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, (1 << (size - 1).bit_length()) - size)])
    while x.shape[-1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=-1))
    return jnp.maximum(x / size, jnp.finfo(x.dtype).min)


def project(
    params: Params, names: list[str], x: Array, count: Array, norm: Norm | None, head_size: int
) -> list[Float[Array, "batch n heads size"]]:
    """norm(x) times each of the matrices `names`, split into heads."""
    matrices, biases = _operands(params, names)
    outputs = kernels.linear(x, matrices, count, norm=norm, biases=biases)
    return [y.reshape(*y.shape[:2], -1, head_size) for y in outputs]


def add_product(params: Params, name: str, x: Array, count: Array, residual: Array) -> Array:
    """residual + x @ W + bias. Any heads in `x` are joined first."""
    matrices, biases = _operands(params, [name])
    x = x.reshape(*x.shape[:2], -1)
    return kernels.linear(x, matrices, count, biases=biases, residual=residual)[0]


def add_self_attention(
    params: Params,
    x: Array,
    span: Span,
    norm: Norm | None,
    cache: Cache,
    head_size: int,
    bias: Array | None = None,
) -> tuple[Array, Cache]:
    """x + causal attention(norm(x)), and the cache with these tokens' keys and values."""
    queries, keys, values = project(params, _QKV, x, span.count, norm, head_size)
    cache = kernels.write(cache, keys, values, span)
    attended = kernels.attend(queries, cache, span, bias=bias)
    return add_product(params, "out", attended, span.count, residual=x), cache


def add_encoder_attention(
    params: Params,
    x: Array,
    length: Array,
    norm: Norm | None,
    backend: Backend,
    head_size: int,
    bias: Array | None = None,
) -> Array:
    """x + bidirectional attention(norm(x))."""
    queries, keys, values = project(params, _QKV, x, length, norm, head_size)
    attended = _attend_to_all(queries, backend.fill_cache(keys, values, length), length, bias)
    return add_product(params, "out", attended, length, residual=x)


def cross_attention_cache(
    params: Params,
    encoded: Array,
    length: Array,
    norm: Norm | None,
    backend: Backend,
    head_size: int,
) -> Cache:
    keys, values = project(params, ["key", "value"], encoded, length, norm, head_size)
    return backend.fill_cache(keys, values, length)


def add_cross_attention(
    params: Params,
    x: Array,
    span: Span,
    norm: Norm | None,
    cache: Cache,
    source_length: Array,
    head_size: int,
) -> Array:
    """x + attention from norm(x) to the encoder's output, whose keys and values `cache` holds."""
    (queries,) = project(params, ["query"], x, span.count, norm, head_size)
    attended = kernels.attend(queries, cache, span, length=source_length)
    return add_product(params, "out", attended, span.count, residual=x)


def _attend_to_all(queries: Array, cache: Cache, length: Array, bias: Array | None) -> Array:
    """On XLA a long source's queries go in pieces, so that memory grows linearly with it."""

    def attend(start: Array, piece: Array) -> Array:
        span = Span(start[None], jnp.clip(length - start, 0, piece.shape[1]))
        return kernels.attend(piece, cache, span, length=length, bias=bias)

    batch, width, *head = queries.shape
    if cache.native or width <= _QUERIES_AT_ONCE or width % _QUERIES_AT_ONCE:
        return kernels.attend(
            queries, cache, Span(jnp.zeros(1, jnp.int32), length), length=length, bias=bias
        )
    pieces = queries.reshape(batch, -1, _QUERIES_AT_ONCE, *head).swapaxes(0, 1)
    starts = jnp.arange(0, width, _QUERIES_AT_ONCE)
    attended = jax.lax.map(lambda piece: attend(*piece), (starts, pieces))
    return attended.swapaxes(0, 1).reshape(queries.shape)


def add_mlp(
    params: Params, x: Array, count: Array, norm: Norm | None, activation: Activation
) -> Array:
    """x + MLP(norm(x)). It is gated if it has `wi_0` and `wi_1` in place of `wi`."""
    gated = "wi/kernel" not in params
    matrices, biases = _operands(params, ["wi_0", "wi_1"] if gated else ["wi"])
    (hidden,) = kernels.linear(
        x, matrices, count, norm=norm, biases=biases, activation=activation, gated=gated
    )
    return add_product(params, "wo", hidden, count, residual=x)


def _operands(params: Params, names: list[str]) -> tuple[list[kernels.Matrix], list[Array | None]]:
    return [params[f"{n}/kernel"] for n in names], [params.get(f"{n}/bias") for n in names]
