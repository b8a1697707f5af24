"""Forms of the XLA back end's products for a GPU, where a small one is faster than its launch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from speculative.kernels.operands import Matrix, Norm, QuantizedMatrix, TransposedMatrix

_FEW_ROWS = 64  # With more rows, a product takes longer than its launch, and cuBLAS may be better.
_TILE = 64  # XLA joins matrices without copying them if their columns are multiples of this.
_SMALL_MATRIX = 10**7  # Under this many weights, XLA turns a lone row's product into a plain sum.
_PARTS = 8
_SMALL_ATTENTION = 2**20  # Up to this many multiplications, attention uses plain sums.


def suits(x: Array, weights: Sequence[Matrix]) -> bool:
    """Whether `multiply` applies. Joining or splitting a sharded matrix would move it."""
    if isinstance(weights[0], TransposedMatrix):
        return False
    floats: Any = weights[0].scales if isinstance(weights[0], QuantizedMatrix) else weights[0]
    return (
        math.prod(x.shape[:-1]) <= _FEW_ROWS
        and floats.dtype == jnp.bfloat16
        and all(w.bits == 8 for w in weights if isinstance(w, QuantizedMatrix))
        and jax.typeof(floats).sharding.mesh.shape.get("model", 1) == 1
    )


def multiply(
    rows: Float[Array, "n depth"], weights: Sequence[Array | QuantizedMatrix], rms_norm: Norm | None
) -> list[Array]:
    """rms_norm(rows) times each matrix, in one product.

    The norm's divisor is applied afterwards, so that one kernel both finds it and rounds the rows.
    """
    factor = jnp.float32(1)
    if rms_norm is not None:
        factor = jax.lax.rsqrt((rows * rows).mean(-1, keepdims=True) + rms_norm.epsilon)
        rows *= rms_norm.scale
    rows = rows.astype(jnp.bfloat16)
    matrices = [w.values if isinstance(w, QuantizedMatrix) else w for w in weights]
    widths = [matrix.shape[1] for matrix in matrices]
    if any(width % _TILE for width in widths):
        products = [_product(rows, matrix) for matrix in matrices]
    else:
        products = jnp.split(_product(rows, jnp.hstack(matrices)), np.cumsum(widths[:-1]), 1)
    return [
        product * factor * (w.scales if isinstance(w, QuantizedMatrix) else 1)
        for product, w in zip(products, weights, strict=True)
    ]


def _product(rows: Array, matrix: Array) -> Array:
    """For a lone row and a small matrix, XLA would write out all terms before summing them."""
    dot = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
    floats = matrix.astype(rows.dtype)
    depth, columns = matrix.shape
    if len(rows) > 1 or matrix.size >= _SMALL_MATRIX:
        return dot(rows, floats)
    if matrix.dtype == jnp.int8 or depth % _PARTS:
        return dot(jnp.pad(rows, ((0, 1), (0, 0))), floats)[:1]
    # The partial sums keep the card busy, and the next kernel adds them up as it reads them.
    # Without the barrier, each part would get a kernel.
    parts = dot(rows.reshape(_PARTS, 1, -1), floats.reshape(_PARTS, -1, columns))
    return functools.reduce(jnp.add, jax.lax.optimization_barrier(parts))


def times_cache(
    rows: Float[Array, "batch heads sharing n width"],
    stored: Float[Array, "batch heads capacity size"],
    axis: int,
) -> Float[Array, "batch heads sharing n other"]:
    """Sums the rows' last axis against `axis` of the keys or values."""
    # With two axes of rows, XLA would transpose the cache.
    flat = rows.reshape(*rows.shape[:2], -1, rows.shape[-1]).astype(stored.dtype)
    if flat.shape[2] == 1 or flat.shape[2] * stored.size <= _SMALL_ATTENTION:
        # Unlike a product, a plain sum shares its kernel with the softmax and the rounding.
        spread = flat[:, :, :, None] if axis == 3 else flat[..., None]
        sums = (spread.astype(jnp.float32) * stored[:, :, None]).sum(axis + 1)
    else:
        precision = "highest" if stored.dtype == jnp.float32 else None
        axes = ((3,), (axis,)), ((0, 1), (0, 1))
        sums = jax.lax.dot_general(flat, stored, axes, precision, jnp.float32)
    return sums.reshape(*rows.shape[:-1], -1)
