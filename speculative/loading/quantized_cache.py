"""Caches the native kernels' packed weights on disk, where they load several times as fast."""

import contextlib
import json
import math
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

from speculative.errors import Error
from speculative.formats import safetensors_file
from speculative.hardware import host
from speculative.io import cache
from speculative.kernels import Matrix, PackedMatrix
from speculative.kernels.native import build, packing
from speculative.models.parameters import Params, Table

DISK_BYTES = 4 << 30
SMALLEST_BYTES = 32 << 20  # Smaller models are read about as fast from their checkpoints.
_ALIGNMENT = 64  # XLA copies a mapped array that is not aligned to this many bytes.
_DTYPES = {"F32": "float32", "U16": "uint16", "I8": "int8", "U8": "uint8"}


def load_or_read(identity: str, table: Table, read: Callable[[], Params]) -> Params:
    """`identity` changes with the weights and their precision. A damaged file is written again."""
    key = f"{cache.code_version()} {build.library_name()} {identity}"
    path = cache.folder("weights") / f"{xxhash.xxh3_128_hexdigest(key.encode())}.safetensors"
    with contextlib.suppress(Error, OSError, LookupError, TypeError, ValueError):
        return _load(path, table)
    params = read()
    if (
        SMALLEST_BYTES
        <= sum(_used(weights).nbytes for weights in params.values())
        <= DISK_BYTES // 2
    ):
        with cache.if_writable():
            _save(path, params)
            cache.trim(path.parent, DISK_BYTES)
    return params


def _used(weights: Matrix) -> np.ndarray:
    is_packed = isinstance(weights, PackedMatrix)
    return packing.used_panels(weights) if is_packed else np.asarray(weights)  # type: ignore[arg-type]


def _save(path: Path, params: Params) -> None:
    arrays = {}
    entries = {}
    for name, weights in params.items():
        is_packed = isinstance(weights, PackedMatrix)
        packed = [weights.depth, weights.columns, weights.bits] if is_packed else []
        arrays[name] = _used(weights)
        entries[name] = packed, _checksum(name, packed, arrays[name])
    data_bytes = sum(array.nbytes for array in arrays.values())
    index = json.dumps(entries)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        safetensors.numpy.save_file(arrays, path, {"index": index})
        # safetensors has no setting for alignment, so the header is padded once its size is known.
        if padding := (data_bytes - path.stat().st_size) % _ALIGNMENT:
            path.unlink(missing_ok=True)  # Replacing a file would wait for the disk.
            safetensors.numpy.save_file(arrays, path, {"index": index + " " * padding})
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from error


def _load(path: Path, table: Table) -> Params:
    """Packed matrices are copied to huge pages, which stream 5 to 10% faster.

    The other arrays are mapped, so that an embedding's unused rows take no memory.
    """
    tensors, metadata = safetensors_file.read_header(path)
    index = json.loads(metadata["index"])
    with path.open("rb") as file, ThreadPoolExecutor(host.thread_count()) as pool:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

        def read(name: str) -> Matrix:
            tensor = tensors[name]
            packed, checksum = index[name]
            dtype = _DTYPES[tensor.dtype]
            if not packed:
                array = np.ndarray(tensor.shape, dtype, mapped, tensor.offset)
            elif packed[2] == 16 and dtype == "float32":
                array = packing.new_narrow_panels(*packed[:2])
            else:
                array = packing.new_array(tensor.shape, dtype)
            used = array.ravel()[: math.prod(tensor.shape)].reshape(tensor.shape)
            if packed:
                os.preadv(file.fileno(), [used.data], tensor.offset)
            if _checksum(name, packed, used) != checksum:
                raise ValueError(f"{name} is damaged.")
            shared = packing.share_with_xla(array)
            return PackedMatrix(shared, *packed) if packed else shared

        params = dict(zip(table, pool.map(read, table), strict=True))
    mapped.madvise(mmap.MADV_DONTNEED)  # The checksums touched every page.
    cache.mark_used(path)
    return params


def _checksum(name: str, packed: list[int], array: np.ndarray) -> int:
    """Covers the array's entry in the header too."""
    entry = f"{name} {packed} {array.dtype} {array.shape}"
    return xxhash.xxh3_64_intdigest(array.data, seed=xxhash.xxh3_64_intdigest(entry.encode()))
