"""Digests the code and the weights of a user's own object, such as a drafter that gin made."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
from jax.experimental import multihost_utils

from speculative.kernels import Backend

_LIBRARIES = {
    "speculative", "jax", "jaxlib", "flax", "numpy", "gin", "torch", "transformers",
    *sys.stdlib_module_names,
}  # fmt: skip
_Plain = str | bytes | int | float | None
_Array = jax.Array | np.ndarray | np.generic


def digests(value: object) -> dict[str, str | None]:
    """Digests the source files that an object uses, and all the data that it can reach."""
    code = xxhash.xxh3_128()
    weights = xxhash.xxh3_128()
    for item in _reachable(value):
        if isinstance(item, _Plain):
            weights.update(ascii(item).encode())
        elif isinstance(item, _Array):
            weights.update(_bytes_of(item))
        elif path := _source_of(item):
            code.update(path.read_bytes())
    return {"code": code.hexdigest(), "weights": weights.hexdigest()}


def own_modules(value: object) -> dict[str, Path | None]:
    """The user's modules that an object uses, each with its file. A notebook has no file."""
    modules = filter(inspect.ismodule, _reachable(value))
    return {each.__name__: _source_of(each) for each in modules if _is_user_module(each.__name__)}


def _reachable(value: object) -> Iterator[Any]:
    seen: dict[int, object] = {}  # Objects stay alive here, so that no id is reused.
    pending: list[Any] = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, _Plain | _Array):
            yield item
        elif id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending += _referents(item)


def _source_of(item: object) -> Path | None:
    if not (inspect.ismodule(item) and _is_user_module(item.__name__)):
        return None
    path = Path(getattr(item, "__file__", None) or "")
    return path.absolute() if path.is_file() else None


def _is_user_module(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] not in _LIBRARIES


def _bytes_of(array: Any) -> bytes:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    array = np.asarray(array)
    return ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()


def _referents(item: Any) -> Iterator[object]:
    if inspect.ismodule(item) or isinstance(item, Backend):  # A run may move to other hardware.
        return
    if isinstance(item, Mapping):
        yield from (part for pair in item.items() for part in pair)
    elif isinstance(item, list | tuple):
        yield from (type(item), *item)
    elif isinstance(item, set | frozenset):
        yield from sorted(item, key=ascii)
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, types.MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, property):
        yield item.fget
    elif isinstance(item, type):
        if _is_user_module(item.__module__):
            members = (member for name, member in vars(item).items() if name != "__slotnames__")
            yield from (sys.modules.get(item.__module__), *item.__bases__, *members)
    elif callable(item) and hasattr(item, "__wrapped__"):  # Set by jax.jit, gin or staticmethod.
        yield item.__wrapped__
    elif isinstance(item, types.FunctionType):
        yield from _used_by(item) if _is_user_module(item.__module__) else ()
    elif dataclasses.is_dataclass(item) and not _is_user_module(type(item).__module__):
        yield from (getattr(item, field.name, None) for field in dataclasses.fields(item))
    elif _is_user_module(type(item).__module__) or isinstance(item, types.SimpleNamespace):
        yield from (type(item), item.__getstate__() or getattr(item, "__dict__", None))
    else:
        yield from jax.tree.leaves(item)


def _used_by(function: types.FunctionType) -> Iterator[object]:
    """A function's module and the values that it names, which may be weights read at import."""
    names = sorted(_names_in(function.__code__))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    yield from (sys.modules.get(function.__module__), function.__defaults__, *named)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    for module in filter(inspect.ismodule, named):
        if _is_user_module(module.__name__):
            yield from (vars(module).get(name) for name in names)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
