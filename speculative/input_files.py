"""Reads inputs from plain text or JSON Lines, a line at a time."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from speculative.errors import Error


class Record(NamedTuple):
    line: int
    content: str | list[int]


def read_records(path: str, field: str | None = None) -> Iterator[Record]:
    """The lines of a file, or of standard input for "-", without the blank ones.

    They are JSON if `field` is given or the name ends in .jsonl, and plain text otherwise.
    """
    is_json = field is not None or path.lower().endswith((".jsonl", ".ndjson"))
    name = "standard input" if path == "-" else path
    try:
        with _open(path) as file:
            for number, raw in enumerate(file, 1):
                where = f"Line {number} of {name}"
                if line := _decode(raw, where).strip():
                    yield Record(number, _from_json(line, field, where) if is_json else line)
    except OSError as error:
        raise Error(f"Cannot read the input {name} ({error.strerror}); check its path.") from error


def _open(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    return contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")


def _decode(raw: bytes, where: str) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in raw:  # UTF-16 would otherwise pass for UTF-8.
            return raw.decode("utf-8-sig")
    raise Error(f"{where} is not UTF-8 text; save the file as UTF-8.")


def _from_json(line: str, field: str | None, where: str) -> str | list[int]:
    try:
        value: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Error(
            f"{where} is not JSON; give one JSON value a line, or plain text without field."
        ) from error
    if isinstance(value, dict):
        if field is None and len(value) == 1:
            (field,) = value
        if field not in value:
            cause = "has several fields" if field is None and value else f"has no field {field}"
            raise Error(f"{where} {cause}; set field to one of: {', '.join(value)}.")
        value = value[field]
    if not isinstance(value, str | list):
        raise Error(f"{where} holds {json.dumps(value)[:40]}; give text or a list of token ids.")
    return value
