"""Opens the model's arrays in one T5X checkpoint: msgpack plus zarr, or Orbax.

The arrays' names come from the checkpoint's index, never from a directory listing, so that a
missing layer is an error and not a shallower model.
"""

import json
import os
import re
from typing import Any

import ml_dtypes
import numpy as np
import tensorstore as ts
import xxhash
from flax import serialization, traverse_util

from speculative.errors import Error, first_line
from speculative.formats.tensors import Index, LazyTensor, Tensor
from speculative.io.storage import Folder, store_fault

# For each parameter, its values, or the path of the zarr array that holds them.
_Contents = dict[str, np.ndarray | str]
_INNER_PATH = re.compile(r"\w[\w.+=-]*(/\w[\w.+=-]*)*/?")
_CACHE_MARGIN = 1.25  # For chunks that overhang an array's edge.


def as_tensor(view: ts.TensorStore, shape: tuple[int, ...], label: str) -> Tensor:
    """Where `view` has separate axes for heads and head size, the tensor merges the two."""

    def read(index: Index) -> np.ndarray:
        part_shape = [len(range(size)[part]) for size, part in zip(shape, index, strict=True)]
        if view.ndim > len(shape):
            axis = int(view.shape[0] == shape[0])
            start, stop, _ = index[axis].indices(shape[axis])
            head_size = view.shape[axis + 1]
            heads = slice(start // head_size, stop // head_size)  # A shard holds whole heads.
            index = (*index[:axis], heads, slice(None), *index[axis + 1 :])
        try:
            return _as_floats(view[index].read().result()).reshape(part_shape)
        except ValueError as error:
            raise _unreadable(label, error) from error

    return LazyTensor(shape, read)


def open_arrays(folder: Folder) -> dict[str, ts.TensorStore]:
    """Opens the arrays without reading them. A missing chunk will be an error, and not zeros."""
    index, store, driver = _read_index(folder)
    paths = {name: path for name, path in index.items() if isinstance(path, str)}

    def open_all(context: ts.Context) -> dict[str, ts.TensorStore]:
        opening = {name: _open(store, driver, path, context) for name, path in paths.items()}
        arrays = {name: ts.array(index[name]) for name in index.keys() - paths.keys()}
        for name, future in opening.items():
            try:
                arrays[name] = future.result()
            except ValueError as error:
                raise _unreadable(f"{paths[name]} in {folder}", error) from error
        return arrays

    # A chunk may serve several layers, or both ends of a tied model. A cache with room for the
    # largest array avoids reading such a chunk repeatedly.
    sizes = (a.size * a.dtype.numpy_dtype.itemsize for a in open_all(ts.Context()).values())
    room = int(max(sizes) * _CACHE_MARGIN)
    return open_all(ts.Context({"cache_pool": {"total_bytes_limit": room}}))


def fingerprint(folder: Folder) -> str:
    """A digest of the model's bytes on a disk, and of its objects' generations in a bucket.

    An object gets a new generation whenever it is written, so no weight has to be downloaded.
    """
    index, store, _ = _read_index(folder)
    digest = xxhash.xxh3_128()
    try:
        for name in sorted(index):
            digest.update(name.encode())
            if isinstance(entry := index[name], np.ndarray):
                digest.update(entry.tobytes())
        arrays = [_inner(store, path) for _, path in sorted(index.items()) if isinstance(path, str)]
        listings = [array.list() for array in arrays]
        chunks = [
            (array, key)
            for array, listing in zip(arrays, listings, strict=True)
            for key in sorted(listing.result())
        ]
        if folder.remote:
            for stat in [array.read(key, byte_range=slice(0, 0)) for array, key in chunks]:
                digest.update(stat.result().stamp.generation)
        else:
            for array, key in chunks:
                digest.update(array.read(key).result().value)
    except ValueError as error:
        raise _unreadable(str(folder), error) from error
    return digest.hexdigest()


def _read_index(folder: Folder) -> tuple[_Contents, ts.KvStore, str]:
    """The index, the store that holds its arrays, and their driver."""
    if not folder.remote:
        _refuse_links_out(str(folder))
    index = _read_msgpack(folder)
    store = folder.store
    driver = "zarr"
    if not index:
        index, store, driver = _read_orbax(folder / "state")
    if not index:
        raise Error(f"{folder} has neither `checkpoint` nor `state/_METADATA`; copy it again.")
    for path in index.values():
        if isinstance(path, str):
            _require_inside(folder, path)
    return index, store, driver


def _as_floats(array: np.ndarray) -> np.ndarray:
    """Version 2 checkpoints store bfloat16 as uint16."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def _unreadable(what: str, error: Exception) -> Error:
    return Error(f"Cannot read {what} ({store_fault(error)}); copy the checkpoint again.")


def _require_inside(folder: Folder, path: str) -> None:
    if not _INNER_PATH.fullmatch(path):
        raise Error(f"{folder} refers to {path!r}, outside its folder; use another checkpoint.")


def _inner(store: ts.KvStore, path: str) -> ts.KvStore:
    return store / f"{path.rstrip('/')}/"


def _open(store: ts.KvStore, driver: str, path: str, context: ts.Context) -> ts.Future:
    spec = {"driver": driver, "fill_missing_data_reads": False, "recheck_cached_data": False}
    return ts.open(spec, kvstore=_inner(store, path), context=context, read=True, open=True)


def _refuse_links_out(folder: str) -> None:
    root = os.path.realpath(folder)
    for parent, folders, files in os.walk(root):
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            if os.path.islink(path) and not os.path.realpath(path).startswith(root + os.sep):
                raise Error(f"{path} links to outside its checkpoint; copy it with `cp -rL`.")


def _read_msgpack(folder: Folder) -> _Contents:
    if (content := folder.read("checkpoint")) is None:
        return {}
    try:
        tree: Any = serialization.msgpack_restore(content)
        leaves = traverse_util.flatten_dict(
            tree.get("optimizer", tree)["target"], is_leaf=lambda _, n: "driver" in n, sep="/"
        )
        return {name: _entry(leaf) for name, leaf in leaves.items()}
    except Exception as error:  # Damaged bytes may decode to any structure.
        raise Error(
            f"{folder}/checkpoint is not a T5X index ({first_line(error)}); copy it again."
        ) from error


def _entry(leaf: object) -> np.ndarray | str:
    if isinstance(leaf, dict):  # A tensorstore spec, of which only the path is trusted.
        return str(leaf.get("path") or leaf["kvstore"]["path"])
    if isinstance(leaf, str):
        return leaf.removeprefix("PLACEHOLDER://")
    return _as_floats(np.asarray(leaf)).astype(np.float32)


def _read_orbax(state: Folder) -> tuple[_Contents, ts.KvStore, str]:
    """The index, the store and its driver. Older versions keep small arrays in a msgpack file."""
    index = _read_msgpack(state)
    metadata = {}
    if (content := state.read("_METADATA")) is not None:
        try:
            metadata = json.loads(content)
            for entry in metadata["tree_metadata"].values():
                root, *keys = (key["key"] for key in entry["key_metadata"])
                if root == "target":
                    index.setdefault("/".join(keys), ".".join([root, *keys]))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _unreadable(f"{state}/_METADATA", error) from error
    store = state.store
    if state.read("manifest.ocdbt") is not None:
        _check_data_files(state)
        store = ts.KvStore.open({"driver": "ocdbt", "base": store.spec()}).result()
    elif metadata.get("use_ocdbt"):
        raise Error(f"{state}/manifest.ocdbt is missing; copy the checkpoint again.")
    return index, store, "zarr3" if metadata.get("use_zarr3") else "zarr"


def _check_data_files(state: Folder) -> None:
    """OCDBT packs many arrays into each file, and its errors do not name a truncated file."""

    def file_and_end(location: str) -> tuple[str, int]:
        _, base, path, offset, length = location.split(":")
        _require_inside(state, base + path)
        return base + path, int(offset) + int(length)

    file = "manifest.ocdbt"
    sizes: dict[str, int] = {}
    try:
        nodes = [ts.ocdbt.dump(state.store).result()["versions"][-1]["root"]["location"]]
        while nodes:
            file, _ = file_and_end(node := nodes.pop())
            for entry in ts.ocdbt.dump(state.store, node).result()["entries"]:
                nodes += [entry["location"]] if "location" in entry else []
                if "indirect_value" in entry:
                    path, end = file_and_end(entry["indirect_value"])
                    sizes[path] = max(end, sizes.get(path, 0))
        for file, size in sizes.items():
            if not state.store.read(file, byte_range=slice(size - 1, size)).result().value:
                raise ValueError("it is missing")
    except (ValueError, LookupError, TypeError) as error:
        raise _unreadable(f"{state}/{file}", error) from error
