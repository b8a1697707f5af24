"""Writes a gin config that reproduces a call from any folder, with the user's own objects.

An object that gin made is written as gin's lines. One from Python is pickled beside the config.
"""

import ast
import contextlib
import dataclasses
import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from speculative.errors import Error, first_line
from speculative.io.storage import read_file

Calls = dict[str, dict[str, Any]]  # Keywords, by the name of the call that takes them.

_IMPORT_PATHS = re.compile(r"^IMPORT_PATHS = (.*)$", re.MULTILINE)
_IMPORT = re.compile(r"(?:import|from) ([\w.]+)")
_OUR_BINDING = re.compile(r"(speculative\.)?(load|generate|evaluate)\.")
_STRING = re.compile(r"'[^'\\]*[./][^'\\]*'")  # A string in gin's output that may be a path.
_NEVER_LISTED = {"speculative", "__main__", *sys.stdlib_module_names}
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_MAY_BE_OBJECTS = ("draft", "verifier", "processors", "metric")


@dataclasses.dataclass(frozen=True)
class Origin:
    """How gin made the user's own objects. It is empty for a call from Python."""

    lines: Sequence[str] = ()  # The user's imports and bindings.
    references: Mapping[int, str] = dataclasses.field(default_factory=dict)  # By the object's id.

    @property
    def own_lines(self) -> list[str]:
        """The lines, with absolute paths and no bindings of `load`, `generate` or `evaluate`."""
        return [_STRING.sub(_absolute, line) for line in self.lines if not _OUR_BINDING.match(line)]

    def describe(self, value: Any) -> list[str]:
        """Describes an object for run.json. A replay of the run gives the same description."""
        objects = value if type(value) in (list, tuple) else [value]
        names = [self.references.get(id(each)) or _qualified_name(each) for each in objects]
        return [*self.own_lines, *names]

    def as_typed(self, _: object) -> list[str]:
        """Describes any object by gin's unchanged lines, as jobs and older runs record it."""
        return [*self.lines]


def is_literal(value: Any) -> bool:
    if isinstance(value, dict):
        return is_literal([*value, *value.values()])
    if type(value) in (list, tuple):  # A NamedTuple may be a drafter.
        return all(map(is_literal, value))
    return isinstance(value, str | int | float | None)


def to_gin(calls: Calls, origin: Origin, prefix: str) -> tuple[str, dict[str, bytes]]:
    """The config, and its pickles by name. It expects each pickle at `prefix` plus the name."""
    from speculative.runs.object_digests import own_modules

    pickles: dict[str, bytes] = {}
    modules: list[str] = []

    def gin_value(value: Any) -> str:
        if is_literal(value):
            return repr(value)
        if type(value) in (list, tuple) and id(value) not in origin.references:
            return f"[{', '.join(map(gin_value, value))}]"
        modules.extend(used := own_modules(value))
        if id(value) in origin.references:
            return origin.references[id(value)]
        path = None
        # A pickle only names a class, and a later program has another `__main__`.
        if "__main__" not in used and (content := _pickled(value)):
            pickles[name := f"object_{len(pickles) + 1}.pickle"] = content
            path = prefix + name
        return repr({"object": _qualified_name(value), "pickle": path})

    bindings = [f"{call}.{k} = {gin_value(v)}" for call in calls for k, v in calls[call].items()]
    own_lines = [] if is_literal(calls) else origin.own_lines
    modules += [match[1] for line in own_lines if (match := _IMPORT.match(line))]
    paths = [f"IMPORT_PATHS = {found!r}"] if (found := _import_paths(modules)) else []
    return "\n".join([*paths, *own_lines, *bindings, ""]), pickles


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """On exit, moves the paths that configs added to the end, where they cannot hide a library."""
    original_path = [*sys.path]
    try:
        yield
    finally:
        sys.path[:] = dict.fromkeys([*original_path, *sys.path])


def add_import_paths(config: str) -> str:
    """Puts a config's IMPORT_PATHS first in `sys.path`, and returns the config without them."""
    for match in _IMPORT_PATHS.finditer(config):
        sys.path[:0] = map(os.fspath, ast.literal_eval(match[1].strip()))
    return _IMPORT_PATHS.sub("", config)


def with_stored_objects(calls: Calls) -> Calls:
    """Replaces each reference to a pickle that `to_gin` wrote with the unpickled object."""
    return {
        call: {k: _restored(v, f"{call}.{k}") if k in _MAY_BE_OBJECTS else v for k, v in of.items()}
        for call, of in calls.items()
    }


def _absolute(quoted: re.Match[str]) -> str:
    path = quoted[0][1:-1]
    return repr(os.path.abspath(path)) if path.strip("./") and os.path.exists(path) else quoted[0]


def _restored(value: object, setting: str) -> object:
    if type(value) is list:
        return [_restored(each, setting) for each in value]
    if not (isinstance(value, dict) and value.keys() == {"object", "pickle"}):
        return value
    about = f"{setting} was the Python object {value['object']}"
    remedy = f"repeat the call in Python, or bind {setting} again."
    if not value["pickle"]:
        raise Error(f"{about}, which could not be pickled from a module of its own; {remedy}")
    if (content := read_file(str(value["pickle"]))) is None:
        raise Error(f"{about}, and there is no file {value['pickle']}; {remedy}")
    try:
        return pickle.loads(content)
    except Exception as error:  # Unpickling runs the user's imports, which may raise anything.
        raise Error(f"{about}, which fails to load ({first_line(error)}); {remedy}") from error


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None


def _qualified_name(value: Any) -> str:
    if isinstance(value, str):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _import_paths(modules: Iterable[str]) -> list[str]:
    """The folders that these modules were imported from, unless they are installed."""
    folders = set()
    for name in {name.partition(".")[0] for name in modules} - _NEVER_LISTED:
        module = sys.modules.get(name)
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
        folders |= {Path(place).absolute().parent for place in places if place}
    return sorted(str(each) for each in folders if each.name not in _PACKAGE_FOLDERS)
