"""Opens one file, and hands it to the reader of its format."""

import bz2
import contextlib
import dataclasses
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, cast

from speculative.errors import Error, first_line
from speculative.io.inputs import sgml, tables, text
from speculative.io.inputs.records import Fields, ReadOptions, Row
from speculative.io.inputs.text import Line, TextFile

STANDARD_INPUT = "-"
_UNPACKERS: dict[str, Callable[..., object]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_FORMATS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "table", ".tsv": "table",
    ".parquet": "parquet", ".sgm": "sgml", ".sgml": "sgml", ".xml": "sgml",
    ".tmx": "sgml",
}  # fmt: skip
# An object, or a list of objects, strings, lists or ids. A sentence that opens with [ is none.
_JSON_OPENING = re.compile(r'\s*(\{\s*("|$)|\[\s*([{"\[]|$)|\[[\d\s,]+\]\s*$)')
_SGML_OPENING = re.compile(r"\s*<((src|ref|tst)set|\?xml|tmx|dataset)\b", re.IGNORECASE)


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def is_pipe(path: str) -> bool:
    """Whether it can be read only once, and may keep its reader waiting."""
    if path == STANDARD_INPUT:
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def has_fields(path: str) -> bool:
    """Whether the file's name promises named fields or columns."""
    return _FORMATS.get(_suffix(path)) in ("json", "table", "parquet")


def read_file(path: str, fields: Fields, reading: ReadOptions) -> Iterator[Row]:
    """Every row, the blank ones too."""
    name = display_name(path)
    try:
        with _open(path) as file:
            if _FORMATS.get(_suffix(path)) == "parquet":
                from speculative.io.inputs import parquet

                yield from parquet.read(file, name, fields, reading)
            else:
                with contextlib.closing(TextFile(file, name, reading)) as text_file:
                    yield from _read_text(text_file, path, fields, reading)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None)
        remedy = "check its path" if cause else "save or download it again"
        message = f"Cannot read the input {name} ({cause or first_line(error)}); {remedy}."
        raise Error(message) from error


def _suffix(path: str) -> str:
    """The ending that tells the format, under any that tells the compression."""
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in _UNPACKERS else suffix


@contextlib.contextmanager
def _open(path: str) -> Iterator[io.BufferedReader]:
    with contextlib.ExitStack() as stack:
        if path != STANDARD_INPUT:
            opener = _UNPACKERS.get(os.path.splitext(path.lower())[1], open)
            file = stack.enter_context(cast(IO[bytes], opener(path, "rb")))
        elif sys.stdin is None:
            raise Error("Standard input is closed; name a file with --input.")
        else:
            file = sys.stdin.buffer
        # Filling a buffer from another would wait until it is full, so a pipe's is read raw.
        raw = cast(io.RawIOBase, getattr(file, "raw", file))
        buffered = io.BufferedReader(raw, text.BUFFER_BYTES)
        stack.callback(buffered.detach)
        yield buffered  # type: ignore[misc]


def _read_text(file: TextFile, path: str, fields: Fields, reading: ReadOptions) -> Iterator[Row]:
    pieces = file.pieces()
    first = next((piece for piece in pieces if piece.text.strip()), None)
    blank_lines = (Line(n, "\n") for n in range(1, first.number if first else file.line_count + 1))
    if first is None:
        return text.read(blank_lines, len(fields), reading)
    suffix = _suffix(path)
    kind = _format(suffix, first.text, any(fields))
    if kind == "table":
        lines = text.whole_lines(itertools.chain([first], pieces), file.name)
        return _read_table(lines, file, path, fields, reading)
    pieces = itertools.chain(blank_lines, [first], pieces)
    if kind == "json":
        from speculative.io.inputs import json_rows

        return json_rows.read(pieces, first, file.name, fields, reading)
    if kind == "sgml":
        return sgml.read(text.whole_lines(pieces, file.name), file.name, fields)
    return text.read(text.whole_lines(pieces, file.name), len(fields), reading)


def _format(suffix: str, opening: str, has_field: bool) -> str:
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    if suffix == ".txt" and not has_field:
        return "text"
    if _JSON_OPENING.match(opening):
        return "json"
    if _SGML_OPENING.match(opening):
        return "sgml"
    return "table" if has_field else "text"


def _read_table(
    lines: Iterator[Line], file: TextFile, path: str, fields: Fields, reading: ReadOptions
) -> Iterator[Row]:
    head: list[Line] = []
    names = [field.strip().casefold() for field in fields if field]
    is_named = False
    for line in itertools.islice(lines, tables.HEAD_LINES):
        head.append(line)
        is_named = is_named or all(name in line.text.casefold() for name in names)
        if is_named and is_pipe(path) and line.number >= file.lines_at_hand:
            break  # The writer may be waiting for our answer.

    def reread() -> Iterator[Line]:
        if is_pipe(path):
            yield from head
            return
        quietly = dataclasses.replace(reading, warns=False)
        with _open(path) as again, contextlib.closing(TextFile(again, path, quietly)) as copy:
            yield from text.whole_lines(copy.pieces(), path)

    return tables.read(head, lines, reread, file.name, _suffix(path), fields, reading)
