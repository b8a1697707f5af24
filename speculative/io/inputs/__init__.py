"""Streams inputs from text, JSON, CSV, TSV, Parquet or SGML.

Whatever is skipped, or could be read in two ways, gets a warning.
"""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from speculative.errors import Error, first_line
from speculative.io.inputs import sgml, tables
from speculative.io.inputs.records import Content, Fields, ReadOptions, Row, too_long
from speculative.io.inputs.text import TextFile
from speculative.io.storage import is_remote, read_file
from speculative.options.validation import require_choice

_STANDARD_INPUT = "-"
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FORMATS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "table", ".tsv": "table",
    ".parquet": "parquet", ".sgm": "sgml", ".sgml": "sgml", ".xml": "sgml", ".tmx": "sgml",
}  # fmt: skip
# An object, or a list of objects, strings, lists or ids, but not a sentence such as "[Applause]".
_JSON_OPENING = re.compile(r'\{\s*("|$)|\[\s*([{"\[]|$)|\[[\d\s,]+\]\s*$')
_SGML_OPENING = re.compile(r"<((src|ref|tst)set|\?xml|tmx|dataset)\b", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9]*://")
_DEFAULTS = ReadOptions()


class Column(NamedTuple):
    path: str  # "-" is standard input.
    field: str | None = None


def read_rows(columns: Sequence[Column], options: ReadOptions = _DEFAULTS) -> Iterator[Row]:
    """Reads several columns side by side. They are fields of one file, or parallel files."""
    require_choice("quoting", options.quoting or "csv", ("csv", "none"))
    paths = list(dict.fromkeys(column.path for column in columns))
    files = [_read(path, [c.field for c in columns if c.path == path], options) for path in paths]
    first_blank = 0
    should_warn = len(columns) == 1
    for rows in _zip_files(files, paths):
        cells = {path: iter(row.contents) for path, row in zip(paths, rows, strict=True)}
        row = rows[0]
        if not row.error:
            row = row._replace(contents=tuple(next(cells[column.path], "") for column in columns))
        is_kept = options.keep_blank_lines or (options.keep_rows_with_data and row.has_data)
        is_skipped = not (is_kept or row.error or any(r.contents for r in rows))
        if is_skipped:
            first_blank = first_blank or row.line
        # Blank lines at the end shift no output, and so get no warning unless they have an id.
        if first_blank and should_warn and (not is_skipped or row.kept):
            should_warn = False
            options.warn(
                f"Line {first_blank} of {_name(paths[0])} is blank. Blank lines are skipped; "
                "generate's --keep_blank_lines keeps its output aligned with the input."
            )
        if not is_skipped:
            yield row


def is_blank(content: Content) -> bool:
    return isinstance(content, str) and not content.strip()


def with_prefix(content: Content, prefix: str, where: str) -> Content:
    """Only text takes a prefix, with or without tools beside it."""
    if isinstance(content, dict) and isinstance(text := content["messages"], str):
        return content | {"messages": prefix + text}
    if prefix and not isinstance(content, str):
        raise Error(f"{where} is not plain text, so it takes no prefix; leave it out.")
    return prefix + content if isinstance(content, str) else content


def is_pipe(path: str) -> bool:
    """Whether the file can be read only once, and may keep its reader waiting."""
    if path == _STANDARD_INPUT:
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def has_fields(path: str) -> bool:
    """Whether the file's extension promises named fields or columns."""
    return _FORMATS.get(_suffix(path)) in ("json", "table", "parquet")


def _zip_files(files: Sequence[Iterator[Row]], paths: Sequence[str]) -> Iterator[list[Row]]:
    """A row of each file. Only blank lines may follow the end of the shortest file."""
    for count, rows in enumerate(itertools.zip_longest(*files), 1):
        if None not in rows:
            yield list(rows)
            continue
        for path, row in zip(paths, rows, strict=True):
            if row and row.contents:
                raise Error(
                    f"Line {row.line} of {_name(path)} is its row {count}, and "
                    f"{_name(paths[rows.index(None)])} has fewer rows; give parallel files."
                )


def _read(path: str, fields: Fields, options: ReadOptions) -> Iterator[Row]:
    """Every row of one file. A blank row has no contents."""
    decompressor = _OPENERS.get(os.path.splitext(path.lower())[1])
    if path == _STANDARD_INPUT and sys.stdin is None:
        raise Error("Standard input is closed; name a file with --input.")
    try:
        with contextlib.ExitStack() as stack:
            is_stdin = path == _STANDARD_INPUT
            file = sys.stdin.buffer if is_stdin else stack.enter_context(_open(path))
            if decompressor:
                file = stack.enter_context(decompressor(file, "rb"))
            for row in _parse(file, path, fields, options):
                yield row._replace(contents=()) if all(map(is_blank, row.contents)) else row
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None)
        remedy = "check its path" if cause else "save or download it again"
        message = f"Cannot read the input {_name(path)} ({cause or first_line(error)}); {remedy}."
        raise Error(message) from error


def _open(path: str) -> Any:
    if is_remote(path):
        if (content := read_file(path)) is None:
            raise Error(f"There is no file {path}; check the bucket and the path.")
        return io.BytesIO(content)
    if _URL.match(path) and not os.path.exists(path):
        raise Error(f"The input {path} is neither local nor in gs://; download it first.")
    return open(path, "rb")


def _parse(binary: Any, path: str, fields: Fields, options: ReadOptions) -> Iterator[Row]:
    suffix = _suffix(path)
    if suffix == ".parquet":
        from speculative.io.inputs import parquet

        return parquet.read(binary, path, fields, options)
    file = TextFile(binary, _name(path), is_pipe(path), options)
    opening = file.peek(str.strip).lstrip().partition("\n")[0]
    match _format(suffix, opening, any(fields)) if opening else "text":
        case "json":
            from speculative.io.inputs import json_rows

            return json_rows.read(file, opening, fields, options)
        case "table":
            return tables.read(file, suffix, fields, options)
        case "sgml":
            return sgml.read(file, fields, options)
    return (
        options.bad_row(number, too_long(number, file.name))
        if is_too_long
        else Row(number, (options.trimmed(text),) * len(fields))
        for number, text, is_too_long in file.lines()
    )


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


def _suffix(path: str) -> str:
    """The format's extension: .csv for both a.csv and a.csv.gz."""
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in _OPENERS else suffix


def _name(path: str) -> str:
    return "standard input" if path == _STANDARD_INPUT else path
