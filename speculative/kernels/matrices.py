"""What can be done with a stored matrix, whichever back end holds it."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from speculative.kernels.cuda import matrices as transposed
from speculative.kernels.native import packing
from speculative.kernels.operands import Matrix, PackedMatrix, QuantizedMatrix, TransposedMatrix
from speculative.kernels.xla import quantization


def matrix_shape(matrix: Matrix) -> tuple[int, int]:
    """The shape as [in, out], however the matrix is stored."""
    if isinstance(matrix, PackedMatrix):
        return matrix.depth, matrix.columns
    if isinstance(matrix, TransposedMatrix):
        return matrix.values.shape[1], matrix.values.shape[0]
    depth, columns = (matrix.values if isinstance(matrix, QuantizedMatrix) else matrix).shape
    return depth, columns


def matrix_bits(matrix: Matrix) -> int:
    """The bits of one weight, without its share of the scales: 32, 16, 8 or 4."""
    return (
        matrix.bits
        if isinstance(matrix, PackedMatrix | QuantizedMatrix | TransposedMatrix)
        else 8 * matrix.dtype.itemsize
    )


def matrix_bytes(matrix: Matrix) -> int:
    """The bytes that a product reads, scales included."""
    if isinstance(matrix, PackedMatrix):
        return packing.packed_bytes(matrix)
    if isinstance(matrix, QuantizedMatrix):
        return math.prod(matrix.values.shape) * matrix.bits // 8 + matrix_bytes(matrix.scales)
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(matrix))


def quantize(matrix: Matrix, bits: int) -> Matrix:
    """A copy with 8 or 4 bits for each weight, or the matrix itself if it has no more than that."""
    if matrix_bits(matrix) <= bits:
        return matrix
    if isinstance(matrix, PackedMatrix):
        return packing.quantize(matrix, bits)
    if isinstance(matrix, TransposedMatrix):
        return transposed.quantize(matrix, bits)
    return quantization.quantize(matrix, bits)


def first_columns(matrix: Matrix, count: int) -> Matrix:
    """matrix[:, :count]."""
    if count >= matrix_shape(matrix)[1]:
        return matrix
    if isinstance(matrix, PackedMatrix):
        return packing.first_columns(matrix, count)
    if isinstance(matrix, TransposedMatrix):
        return transposed.first_columns(matrix, count)
    return quantization.first_columns(matrix, count)


def float_array(weights: Matrix) -> Array:
    """The weights that a stored matrix stands for, as [in, out]. A plain array is left as it is."""
    if isinstance(weights, PackedMatrix):
        return jnp.asarray(packing.unpack(weights))
    if isinstance(weights, TransposedMatrix):
        if weights.scales is None:
            return weights.values.T
        weights = QuantizedMatrix(weights.values.T, weights.scales, weights.bits)
    if isinstance(weights, QuantizedMatrix):
        return quantization.dequantize(weights.replace(scales=weights.scales.astype(jnp.float32)))
    return weights
