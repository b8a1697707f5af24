"""The operations of a model. `Backend` declares them, and each folder here is a back end."""

from speculative.kernels.backend import Backend, default_dtype
from speculative.kernels.matrices import (
    first_columns,
    float_array,
    matrix_bits,
    matrix_bytes,
    matrix_shape,
    quantize,
)
from speculative.kernels.native.backend import NativeBackend
from speculative.kernels.native.operations import allocate
from speculative.kernels.operands import (
    Activation,
    KVCache,
    Matrix,
    Norm,
    PackedMatrix,
    QuantizedMatrix,
    Rotation,
    Source,
    Span,
    Window,
    constrain_outputs,
)
from speculative.kernels.partitioning import Partitioner
from speculative.kernels.registry import choose_backend
from speculative.kernels.xla.backend import XlaBackend
from speculative.kernels.xla.operations import normalize, unfused

__all__ = [
    "Activation", "Backend", "KVCache", "Matrix", "NativeBackend", "Norm", "PackedMatrix",
    "Partitioner", "QuantizedMatrix", "Rotation", "Source", "Span", "Window", "XlaBackend",
    "allocate", "choose_backend", "constrain_outputs", "default_dtype", "first_columns",
    "float_array", "matrix_bits", "matrix_bytes", "matrix_shape", "normalize", "quantize",
    "unfused",
]  # fmt: skip
