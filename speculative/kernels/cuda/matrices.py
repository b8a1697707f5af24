"""Makes and cuts the [out, in] matrices of the CUDA kernels. Shapes may stand in for arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from speculative.kernels.operands import TransposedMatrix
from speculative.kernels.xla import quantization


def transposed(matrix: Array) -> TransposedMatrix:
    return _call(_transposed, matrix)


def quantize(matrix: TransposedMatrix, bits: int) -> TransposedMatrix:
    """Quantizes to the same integers and scales as XLA's back end."""
    if bits != 8:
        raise ValueError(f"The CUDA kernels have no {bits}-bit products.")
    return _call(_in_int8, matrix)


def first_columns(matrix: TransposedMatrix, count: int) -> TransposedMatrix:
    return _call(functools.partial(_first_columns, count=count), matrix)


def _transposed(matrix: Array) -> TransposedMatrix:
    return TransposedMatrix(matrix.T)


@jax.jit
def _in_int8(matrix: TransposedMatrix) -> TransposedMatrix:
    rounded = quantization.round_weights(matrix.values.T, bits=8, groups=1)
    return TransposedMatrix(rounded.values.T, rounded.scales)


def _first_columns(matrix: TransposedMatrix, count: int) -> TransposedMatrix:
    scales = None if matrix.scales is None else matrix.scales[:, :count]
    return TransposedMatrix(matrix.values[:count], scales)


def _call(function: Callable[[Any], TransposedMatrix], matrix: Any) -> TransposedMatrix:
    """Shapes give shapes, on the one device of their mesh if they have one."""
    first = jax.tree.leaves(matrix)[0]
    if not isinstance(first, jax.ShapeDtypeStruct):
        return function(matrix)
    sharding = first.sharding and NamedSharding(first.sharding.mesh, PartitionSpec())
    shapes = jax.eval_shape(function, matrix)
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), shapes)
