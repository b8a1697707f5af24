"""Quantizes the XLA back end's matrices to 8 or 4 bits, on the devices that hold them."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from speculative.kernels.operands import QuantizedMatrix

_GROUP = 32  # Weights of a column that share a 4-bit scale.


def dequantize(matrix: QuantizedMatrix) -> Array:
    """The [in, out] weights that it stands for, in the type of its scales."""
    groups, columns = matrix.scales.shape
    values = matrix.values.astype(matrix.scales.dtype).reshape(groups, -1, columns)
    return (values * matrix.scales[:, None]).reshape(-1, columns)


def quantize(matrix: Array | QuantizedMatrix, bits: int) -> QuantizedMatrix:
    """Sharded like `matrix`. A `ShapeDtypeStruct` gives shapes."""
    source = matrix.values if isinstance(matrix, QuantizedMatrix) else matrix
    sharding = _mesh_sharding(source)
    depth = source.shape[0]
    shard_depth = sharding.shard_shape(source.shape)[0] if sharding else depth
    groups = 1 if bits == 8 else depth // math.gcd(shard_depth, _GROUP)
    program = _program(bits, groups, sharding)
    if isinstance(source, jax.ShapeDtypeStruct):
        return program.eval_shape(matrix)  # type: ignore[attr-defined]
    return program(matrix)


def first_columns(matrix: Array | QuantizedMatrix, count: int) -> Array | QuantizedMatrix:
    def cut(array: Array) -> Array:
        program = _cutter(count, _mesh_sharding(array))
        is_abstract = isinstance(array, jax.ShapeDtypeStruct)
        return program.eval_shape(array) if is_abstract else program(array)  # type: ignore[attr-defined]

    return jax.tree.map(cut, matrix)


@functools.cache
def _cutter(count: int, sharding: NamedSharding | None) -> jax.stages.Wrapped:
    return jax.jit(lambda whole: whole[:, :count], out_shardings=sharding)


def _mesh_sharding(array: Array) -> NamedSharding | None:
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


@functools.cache
def _program(bits: int, groups: int, sharding: NamedSharding | None) -> jax.stages.Wrapped:
    of_scales = sharding
    if sharding and groups == 1:
        of_scales = NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec[1:]))
    shardings = QuantizedMatrix(sharding, of_scales, bits) if sharding else None  # type: ignore[arg-type]
    return jax.jit(
        functools.partial(round_weights, bits=bits, groups=groups), out_shardings=shardings
    )


def round_weights(matrix: Array | QuantizedMatrix, bits: int, groups: int) -> QuantizedMatrix:
    source = dequantize(matrix) if isinstance(matrix, QuantizedMatrix) else matrix
    weights = source.astype(jnp.float32).reshape(groups, -1, source.shape[1])
    lowest = weights.min(1)
    highest = weights.max(1)
    # The weight farthest from zero becomes the lowest integer, so 4 bits use all 16 values.
    least, most = (-127, 127) if bits == 8 else (-8, 7)
    scales = (jnp.where(-lowest > highest, lowest, highest) / least).astype(source.dtype)
    steps = weights / jnp.where(scales == 0, 1, scales)[:, None]
    values = jnp.clip(jnp.round(steps), least, most).astype(jnp.int8 if bits == 8 else jnp.int4)
    return QuantizedMatrix(values.reshape(source.shape), scales, bits)
