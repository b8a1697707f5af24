"""Reads inputs from text, JSON, CSV, TSV, Parquet or SGML, without holding the file.

A row in is a row out: whatever is skipped, or could be read in two ways, gets a warning.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from speculative.errors import Error
from speculative.io.inputs.files import display_name, has_fields, is_pipe, read_file
from speculative.io.inputs.records import (
    QUOTINGS,
    Content,
    ReadOptions,
    Record,
    Row,
    is_blank,
    with_prefix,
)

__all__ = [
    "QUOTINGS", "Column", "Content", "ReadOptions", "Record", "Row", "has_fields", "is_blank",
    "is_pipe", "read_records", "read_rows", "with_prefix",
]  # fmt: skip

_USUAL = ReadOptions()


class Column(NamedTuple):
    path: str  # "-" is standard input.
    field: str | None = None


def read_records(
    path: str, field: str | None = None, reading: ReadOptions = _USUAL
) -> Iterator[Record]:
    """The inputs in one file."""
    for line, (content,) in read_rows([Column(path, field)], reading):
        yield Record(line, content)


def read_rows(columns: Sequence[Column], reading: ReadOptions = _USUAL) -> Iterator[Row]:
    """Several columns side by side: fields of one file, or files whose rows correspond."""
    if reading.quoting not in (None, *QUOTINGS):
        raise Error(f"quoting is {reading.quoting!r}; set it to one of {', '.join(QUOTINGS)}.")
    paths = list(dict.fromkeys(column.path for column in columns))
    fields = {path: [column.field for column in columns if column.path == path] for path in paths}
    files = [read_file(path, fields[path], reading) for path in paths]

    def joined() -> Iterator[Row]:
        for parts in _in_step([map(_blank_if_empty, file) for file in files], paths):
            contents = {path: iter(part.contents) for path, part in zip(paths, parts, strict=True)}
            is_empty = not any(part.contents for part in parts)
            found = () if is_empty else tuple(next(contents[c.path], "") for c in columns)
            yield Row(parts[0].line, found)

    if reading.keep_blank_lines:
        return (Row(line, contents or ("",) * len(columns)) for line, contents in joined())
    return _without_blanks(joined(), display_name(paths[0]), reading, warns=len(columns) == 1)


def _blank_if_empty(row: Row) -> Row:
    """Whatever its other fields hold."""
    return Row(row.line, ()) if all(map(is_blank, row.contents)) else row


def _in_step(files: Sequence[Iterator[Row]], paths: Sequence[str]) -> Iterator[list[Row]]:
    """A row of each file. Only blank lines may follow the end of the shortest."""
    for count, rows in enumerate(itertools.zip_longest(*files)):
        if None not in rows:
            yield list(rows)
            continue
        for path, row in zip(paths, rows, strict=True):
            if row and row.contents:
                shorter = display_name(paths[rows.index(None)])
                raise Error(
                    f"Line {row.line} of {display_name(path)} is its row {count + 1}, and "
                    f"{shorter} has fewer rows; give files whose rows correspond."
                )


def _without_blanks(
    rows: Iterable[Row], name: str, reading: ReadOptions, warns: bool
) -> Iterator[Row]:
    first_blank = None
    for row in rows:
        if not row.contents:
            first_blank = first_blank or row.line
            continue
        if first_blank and warns:  # Only now: blank lines at the end shift nothing.
            warns = False
            reading.warn(
                f"Line {first_blank} of {name} is blank. Blank lines are skipped; add "
                "--keep_blank_lines to keep the output in step with the input."
            )
        yield row
