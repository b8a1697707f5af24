"""Stores the inputs of a Python call in its run folder, from which they are read like any file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from speculative.errors import Error, excerpt
from speculative.io.storage import Folder
from speculative.runs.resuming import Json


def stored(inputs: Iterable[Any], settings: Json) -> Json:
    """`evaluate`'s settings, with files in place of these inputs and their `references`."""
    if isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise Error("evaluate takes a list of inputs, or a file; put a single input in a list.")
    if not (rows := list(inputs)):
        raise Error("The list of inputs is empty; give at least one.")
    settings = dict(settings)
    if not all(isinstance(row, Mapping) for row in rows):
        rows = [{"input": row} for row in rows]
        settings["field"] = "input"
    folder = Folder(settings["output_dir"])
    if (references := settings.pop("references", None)) is not None:
        columns = _reference_columns(references, len(rows))
        files = ([{"reference": text} for text in column] for column in columns)
        settings["references"] = [_write(folder, "references", file) for file in files]
        settings["reference_field"] = "reference"
    return settings | {"input": _write(folder, "inputs", rows)}


def _reference_columns(references: Any, count: int) -> list[tuple[str, ...]]:
    """Every input's first reference, every input's second, and so on."""
    is_list = isinstance(references, Iterable) and not isinstance(references, str)
    given = references if is_list else ()
    rows = [each if isinstance(each, list | tuple) else [each] for each in given]
    if len(rows) != count or len({len(row) for row in rows}) != 1:
        raise Error(
            f"There are {count} inputs, and references does not match them; give a list with a "
            "text, or equally many texts, for each input."
        )
    return list(zip(*rows, strict=True))


def _write(folder: Folder, kind: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """The file's name holds its digest, so new inputs never overwrite those of an earlier run."""
    content = "".join(json.dumps(dict(row), default=_as_list) + "\n" for row in rows).encode()
    name = f"{kind}_{xxhash.xxh3_64_hexdigest(content)}.jsonl"
    if folder.read(name) != content:
        folder.write(name, content)
    return f"{folder}/{name}"


def _as_list(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise Error(f"The inputs hold {excerpt(value)}; give text, token ids or messages.")
    return value.tolist()
