"""Detects that a user's function or object has changed, which makes its program stale."""

import gc
import numbers
import os
import sys
import sysconfig
import types
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
import xxhash

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_PLAIN = {str, bytes, int, type(None)}
_CONTAINERS = {"argparse", "builtins", "collections", "functools", "types"}


class _ByIdentity:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def snapshot(root: object) -> Hashable:
    """All that `root` can read: attributes, closures, and the globals that its code names."""
    found: list[Hashable] = []
    waiting = [root]
    seen = {}
    own_package = _package(getattr(root, "__module__", None))
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | bytes | numbers.Number | None):
            found.append(repr(value))
        elif isinstance(value, np.ndarray):
            found.append((value.shape, value.dtype, xxhash.xxh3_64_digest(value.tobytes())))
        elif id(value) not in seen:
            seen[id(value)] = value
            parts = list(_parts(value, own_package))
            found.append(
                len(parts) if isinstance(value, dict | list | tuple) else _ByIdentity(value)
            )
            if _PLAIN.issuperset(map(type, parts)):  # A vocabulary is too long to walk.
                found.append(tuple(parts))
            else:
                waiting += parts
    return tuple(found)


def _parts(value: object, own_package: str) -> Iterable[object]:
    def is_library(module: object) -> bool:
        """A library's code does not change, and its objects' inner state is not a setting."""
        path = getattr(sys.modules.get(str(module)), "__file__", None) or ""
        is_packaged = not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))
        is_installed = is_packaged or path.startswith(_STANDARD_LIBRARY)
        is_installed &= _package(module) != own_package
        return is_installed or _package(module) in ("speculative", *sys.builtin_module_names)

    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, types.FunctionType):
        named = () if is_library(value.__globals__.get("__name__")) else _globals_of(value)
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]
    if isinstance(value, type):
        return () if is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType):
        return ()
    module = type(value).__module__
    return gc.get_referents(value) if module in _CONTAINERS or not is_library(module) else ()


def _globals_of(function: types.FunctionType) -> Iterator[object]:
    names = sorted(_names_in(function.__code__))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, types.ModuleType):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _package(module: object) -> str:
    return str(module).partition(".")[0]
