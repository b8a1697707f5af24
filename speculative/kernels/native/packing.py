"""Stores a model's matrices the way that the native kernels read them."""

import contextlib
import functools
import math
import mmap
import threading
import weakref
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from speculative.kernels.native import operations
from speculative.kernels.operands import PackedMatrix

_SLAB_BYTES = 64 << 20
_SAMPLE = 8  # A corner of this size is checked first, since it usually shows true float32.

# The type of a matrix's panels tells the kernels its format.
_PANEL_TYPES = {32: np.float32, 16: np.uint16, 8: np.int8, 4: np.uint8}
_PANEL_BITS = {np.dtype(dtype): bits for bits, dtype in _PANEL_TYPES.items()}
# Float32 panels that start with this word hold bfloat16s after a header. See csrc/formats.h.
_NARROW_MARK = 0x7FC0BF16
_NARROW_HEADER_BYTES = 64


class _Slabs:
    """Hands out zeroed memory from slabs of huge pages, which stream faster.

    An array's pages are freed with it, so that an old matrix does not keep its neighbours' too.
    """

    def __init__(self) -> None:
        self._slab = mmap.mmap(-1, 1)
        self._start = len(self._slab)  # Where the slab's free part begins.
        self._lock = threading.Lock()

    def take(self, size: int, used: int | None = None) -> np.ndarray:
        """The bytes past `used` take no memory: they belong to later arrays, and are never read."""
        used = size if used is None else used
        used += -used % mmap.PAGESIZE  # No two arrays share a page, so that all can be freed.
        with self._lock:
            if self._start + max(size, used) > len(self._slab):
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANON
                self._slab = mmap.mmap(-1, max(size, used, _SLAB_BYTES), flags=flags)
                self._start = 0
                with contextlib.suppress(AttributeError, OSError):
                    self._slab.madvise(mmap.MADV_HUGEPAGE)
            taken = np.frombuffer(self._slab, np.uint8, size, self._start)
            weakref.finalize(taken, _free_pages, self._slab, self._start, used).atexit = False
            self._start += used
        return taken


def _free_pages(slab: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        slab.madvise(mmap.MADV_DONTNEED, start, size)
        slab.madvise(mmap.MADV_NOHUGEPAGE, start, size)  # Or Linux would in time fill the hole.


_SLABS = _Slabs()


def is_bfloat16(matrix: np.ndarray) -> bool:
    """Whether every entry is exactly a bfloat16, as in the float32 checkpoints of T5 1.0."""
    if matrix.dtype == jnp.bfloat16:
        return True
    words = np.asarray(matrix, np.float32).view(np.uint32)
    parts = words[:_SAMPLE, :_SAMPLE], words
    return not any(np.bitwise_or.reduce(part, axis=None) & 0xFFFF for part in parts)


def pack(matrix: np.ndarray, bits: int | None = None) -> PackedMatrix:
    """An [in, out] matrix quantized to 16, 8 or 4 bits, else in the fewest that lose nothing.

    In that case the panels have float32's shape and type whatever their bits, so that other
    weights can take their place in a compiled program.
    """
    return pack_and_check(matrix, bits)[0]


def pack_and_check(matrix: np.ndarray, bits: int | None) -> tuple[PackedMatrix, bool]:
    """`pack`, and whether all the weights are finite."""
    if matrix.dtype != jnp.bfloat16:
        matrix = np.asarray(matrix, np.float32)
    matrix = np.require(matrix, requirements=["ALIGNED"])
    depth, columns = matrix.shape
    strides = (stride // matrix.itemsize for stride in matrix.strides)
    if bits is None and depth > 1 and is_bfloat16(matrix):  # One row leaves no room for a header.
        bits = 16
        panels = new_narrow_panels(depth, columns)
        address = panels.ctypes.data + _NARROW_HEADER_BYTES
    else:
        bits = bits or 32
        panels = _new_panels(depth, columns, bits)
        address = panels.ctypes.data
    are_finite = operations.library().speculative_pack(
        matrix.ctypes.data, 8 * matrix.itemsize, depth, columns, *strides, address, bits
    )
    return PackedMatrix(share_with_xla(panels), depth, columns, bits), are_finite


def unpack(matrix: PackedMatrix) -> np.ndarray:
    """The [in, out] weights that the panels stand for, in float32."""
    count, width = operations.panel_count(matrix.columns)
    panels = _repack(matrix.depth, matrix.columns, 32, matrix.panels)
    by_rows = panels.reshape(count, -1, width)[:, : matrix.depth].swapaxes(0, 1)
    return by_rows.reshape(matrix.depth, -1)[:, : matrix.columns]


def quantize(matrix: PackedMatrix, bits: int) -> PackedMatrix:
    repack = functools.partial(_repack, matrix.depth, matrix.columns, bits)
    if isinstance(matrix.panels, jax.core.Tracer):
        shape = _panels_shape(matrix.depth, matrix.columns, bits)
        panels = jax.pure_callback(repack, shape, matrix.panels)
    else:
        panels = share_with_xla(repack(matrix.panels))
    return matrix.replace(panels=panels, bits=bits)


def first_columns(matrix: PackedMatrix, count: int) -> PackedMatrix:
    """Shares the matrix's memory, outside a compiled program."""
    kept = operations.panel_count(count)[0]
    if isinstance(matrix.panels, jax.core.Tracer):
        return matrix.replace(panels=matrix.panels[:kept], columns=count)
    return matrix.replace(panels=share_with_xla(np.asarray(matrix.panels)[:kept]), columns=count)


def packed_bytes(matrix: PackedMatrix) -> int:
    """The bytes that a product reads."""
    return _bytes(_panels_shape(matrix.depth, matrix.columns, matrix.bits))


def _repack(depth: int, columns: int, bits: int, stored: jax.Array) -> np.ndarray:
    source = np.asarray(stored)
    panels = _new_panels(depth, columns, bits)
    operations.library().speculative_repack(
        source.ctypes.data, _PANEL_BITS[source.dtype], depth, columns, panels.ctypes.data, bits
    )
    return panels


def _panels_shape(depth: int, columns: int, bits: int) -> jax.ShapeDtypeStruct:
    count, _ = operations.panel_count(columns)
    dtype = np.dtype(_PANEL_TYPES[bits])
    entries = operations.library().speculative_panel_bytes(bits, depth) // dtype.itemsize
    return jax.ShapeDtypeStruct((count, entries), dtype)


def _bytes(shape: jax.ShapeDtypeStruct) -> int:
    return shape.size * shape.dtype.itemsize


def _new_panels(depth: int, columns: int, bits: int) -> np.ndarray:
    panels = _panels_shape(depth, columns, bits)
    return new_array(panels.shape, panels.dtype.name)


def used_panels(matrix: PackedMatrix) -> np.ndarray:
    """The part of the panels that is read: about half, if float32 panels hold bfloat16s."""
    panels = np.asarray(matrix.panels)
    if panels.dtype != np.float32 or matrix.bits != 16:
        return panels
    return panels.ravel()[: (_NARROW_HEADER_BYTES + packed_bytes(matrix)) // panels.itemsize]


def new_narrow_panels(depth: int, columns: int) -> np.ndarray:
    """Panels of float32's shape that hold bfloat16s, and take only their memory."""
    wide = _panels_shape(depth, columns, 32)
    used = _NARROW_HEADER_BYTES + _bytes(_panels_shape(depth, columns, 16))
    words = _SLABS.take(_bytes(wide), used).view(np.uint32)
    words[0] = _NARROW_MARK
    return words.view(np.float32).reshape(wide.shape)


def in_halves(table: np.ndarray) -> jax.Array:
    """A float32 table's upper and lower 16 bits, stacked.

    If it is exactly bfloat16, the lower half is never written, and so takes no memory.
    """
    halves = new_array((2, *table.shape), "uint16")
    if table.dtype == jnp.bfloat16:
        halves[0] = table.view(np.uint16)
    else:
        words = np.asarray(table, np.float32).view(np.uint32)
        np.right_shift(words, 16, out=halves[0], casting="unsafe")
        if not is_bfloat16(table):
            np.copyto(halves[1], words, casting="unsafe")
    return share_with_xla(halves)


def new_array(shape: Sequence[int], dtype: str) -> np.ndarray:
    """A zeroed array in memory that `share_with_xla` need not copy."""
    return _SLABS.take(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def share_with_xla(panels: np.ndarray) -> jax.Array:
    return jax.device_put(panels, jax.local_devices(backend="cpu")[0], may_alias=True)
