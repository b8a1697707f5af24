"""Keeps the native kernels' quantized weights on disk, where they load several times as fast."""

import contextlib
import json
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import xxhash

from speculative.hardware import host
from speculative.io import cache
from speculative.kernels import Matrix, PackedMatrix, build, packing
from speculative.models.model import device_bytes
from speculative.models.parameters import Params, Table

DISK_BYTES = 4 << 30
SMALLEST_BYTES = 32 << 20  # Smaller models are read about as fast from their checkpoints.


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    packed: list[int]  # A matrix's depth, columns and bits.
    checksum: str


def load_or_read(identity: str, table: Table, read: Callable[[], Params]) -> Params:
    """`identity` changes with the weights and their precision. A damaged file is made again."""
    key = f"{cache.code_version()} {build.library_name()} {identity}"
    path = cache.folder("weights") / xxhash.xxh3_128_hexdigest(key.encode())
    with contextlib.suppress(OSError, ValueError, TypeError):
        return _load(path, table)
    params = read()
    if SMALLEST_BYTES <= device_bytes(params) <= DISK_BYTES // 2:
        with cache.if_writable():
            _save(path, params)
            cache.trim(path.parent, DISK_BYTES)
    return params


def _save(path: Path, params: Params) -> None:
    """A checksum of a line of JSON, that line, and then each array from the start of a page."""
    arrays, entries = [], []
    for name, weights in params.items():
        packed = (
            [weights.depth, weights.columns, weights.bits]
            if isinstance(weights, PackedMatrix)
            else []
        )
        arrays.append(array := np.asarray(jax.tree.leaves(weights)[0]))
        entries.append(_Entry(name, array.shape, array.dtype.name, packed, _checksum(array)))
    line = json.dumps(entries).encode() + b"\n"
    with cache.writing(path) as file:
        file.write(_checksum(line).encode() + b"\n" + line)
        for array in arrays:
            file.write(bytes(-file.tell() % mmap.PAGESIZE))
            file.write(_bytes_of(array))


def _load(path: Path, table: Table) -> Params:
    """The matrices that every step reads are copied, since huge pages stream 5% faster.

    The rest is mapped, which is quicker. An embedding's unused parts then take no memory.
    """
    with open(path, "rb") as file:
        expected, line = file.readline(), file.readline()
        if expected.decode().strip() != _checksum(line):
            raise ValueError("The list of arrays is damaged.")
        entries = [_Entry(*entry) for entry in json.loads(line)]
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

        def read(entry: _Entry, offset: int) -> Matrix:
            if table[entry.name].is_step_matrix:
                array = packing.new_array(entry.shape, entry.dtype)
                if os.preadv(file.fileno(), [_bytes_of(array)], offset) != array.nbytes:
                    raise ValueError(f"{entry.name} is cut short.")
            else:
                array = np.ndarray(entry.shape, entry.dtype, mapped, offset)
            if _checksum(array) != entry.checksum:
                raise ValueError(f"{entry.name} is damaged.")
            shared = packing.share_with_xla(array)
            return PackedMatrix(shared, *entry.packed) if entry.packed else shared

        with ThreadPoolExecutor(host.thread_count()) as pool:
            weights = list(pool.map(read, entries, _offsets(file.tell(), entries)))
    mapped.madvise(mmap.MADV_DONTNEED)  # The checksums touched every page.
    cache.mark_used(path)
    return {entry.name: matrix for entry, matrix in zip(entries, weights, strict=True)}


def _offsets(start: int, entries: Iterable[_Entry]) -> Iterator[int]:
    for entry in entries:
        start += -start % mmap.PAGESIZE
        yield start
        start += math.prod(entry.shape) * np.dtype(entry.dtype).itemsize


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(content: bytes | np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(np.frombuffer(content, np.uint8).data)
