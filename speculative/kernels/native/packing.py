"""Stores a model's matrices the way that the native kernels read them."""

import contextlib
import math
import mmap
import threading
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from speculative.kernels.native import operations
from speculative.kernels.operands import PackedMatrix

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64  # XLA uses a host buffer in place only when it is aligned like this.
_SAMPLE = 8  # Rows and columns of the corner that usually shows a matrix to be true float32.

# The type of a matrix's panels tells the kernels its format.
_PANEL_TYPES = {32: np.float32, 16: np.uint16, 8: np.int8, 4: np.uint8}


class _Slabs:
    """Hands out memory from slabs of huge pages, which stream faster.

    A slab is freed with the last matrix in it.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            if size > self._free.size:
                slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
                with contextlib.suppress(AttributeError, OSError):
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._free = np.frombuffer(slab, np.uint8)
            taken = self._free[:size]
            self._free = self._free[size + -size % _ALIGNMENT :]
        return taken


_SLABS = _Slabs()


def is_bfloat16(matrix: np.ndarray) -> bool:
    """Whether every entry is exactly a bfloat16, as in the float32 checkpoints of T5 1.0."""
    if matrix.dtype == jnp.bfloat16:
        return True
    words = np.asarray(matrix, np.float32).view(np.uint32)
    parts = words[:_SAMPLE, :_SAMPLE], words
    return not any(np.bitwise_or.reduce(part, axis=None) & 0xFFFF for part in parts)


def pack(matrix: np.ndarray, bits: int | None = None) -> PackedMatrix:
    """An [in, out] matrix quantized to 16, 8 or 4 bits, else in the fewest that lose nothing."""
    if matrix.dtype != jnp.bfloat16:
        matrix = np.asarray(matrix, np.float32)
    matrix = np.require(matrix, requirements=["ALIGNED"])
    bits = bits or (16 if is_bfloat16(matrix) else 32)
    depth, columns = matrix.shape
    strides = (stride // matrix.itemsize for stride in matrix.strides)
    panels = _new_panels(depth, columns, bits)
    operations.library().speculative_pack(
        matrix.ctypes.data, 8 * matrix.itemsize, depth, columns, *strides, panels.ctypes.data, bits
    )
    return PackedMatrix(share_with_xla(panels), depth, columns, bits)


def quantize(matrix: PackedMatrix, bits: int) -> PackedMatrix:
    source = np.asarray(matrix.panels)
    panels = _new_panels(matrix.depth, matrix.columns, bits)
    operations.library().speculative_repack(
        source.ctypes.data, matrix.bits, matrix.depth, matrix.columns, panels.ctypes.data, bits
    )
    return matrix.replace(panels=share_with_xla(panels), bits=bits)


def first_columns(matrix: PackedMatrix, count: int) -> PackedMatrix:
    """Shares the matrix's memory."""
    panels = np.asarray(matrix.panels)[: operations.panel_count(count)[0]]
    return matrix.replace(panels=share_with_xla(panels), columns=count)


def _new_panels(depth: int, columns: int, bits: int) -> np.ndarray:
    count, _ = operations.panel_count(columns)
    memory = _SLABS.take(count * operations.library().speculative_panel_bytes(bits, depth))
    return memory.view(_PANEL_TYPES[bits]).reshape(count, -1)


def new_array(shape: Sequence[int], dtype: str) -> np.ndarray:
    """In memory that `share_with_xla` need not copy."""
    return _SLABS.take(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def share_with_xla(panels: np.ndarray) -> jax.Array:
    return jax.device_put(panels, jax.local_devices(backend="cpu")[0], may_alias=True)
