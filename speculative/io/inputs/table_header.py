"""Finds a table's header, and with it the delimiter: the row that has the named field."""

import collections
import csv
from collections.abc import Sequence
from typing import NamedTuple

from speculative.errors import Error
from speculative.io.inputs.records import Fields, ReadOptions, field_error, matching_names
from speculative.io.inputs.text import Line

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # For a single column, whose text may hold any of them. No line has a NUL.
# Without a field, a single column's first line is its header if it is one of these.
_USUAL_NAMES = ("text", "input", "inputs", "sentence", "source", "prompt", "article", "en")
_TITLE_LINES = 4  # How far below the first line such a word might still be the header.


class Split(NamedTuple):
    """A line under one delimiter."""

    number: int  # 0 for the header of a table that has none.
    delimiter: str
    cells: list[str]


def splits(head: Sequence[Line], likeliest: str) -> list[Split]:
    """Each line that is not empty, under each delimiter."""
    return [
        Split(number, delimiter, _cells(line, delimiter))
        for number, line in head
        if line.strip(f' \n"{DELIMITERS}')
        for delimiter in dict.fromkeys(likeliest + DELIMITERS)
    ]


def _cells(line: str, delimiter: str) -> list[str]:
    rows = csv.reader(
        [line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=delimiter != "\t"
    )
    return [cell.strip() for cell in next(rows, [])]


def find(
    rows: list[Split], name: str, fields: Fields, reading: ReadOptions
) -> tuple[Split, list[int]]:
    """The header, and the column of each field."""
    field = next(filter(None, fields), None)
    if field is None:
        return _only_column(rows, name, reading), [0] * len(fields)
    naming = [row for row in rows if matching_names(field, row.cells)]
    header = max(naming, key=lambda row: _rank(row, rows)) if naming else _likely_header(rows)
    columns = [_column(header, name, field) for field in fields]
    if len(header.cells) == 1:
        header = header._replace(delimiter=NO_DELIMITER)
    return header, columns


def _rank(row: Split, rows: list[Split]) -> tuple[bool, int, int]:
    """A title or a sentence may hold the field's name too, but the rows below are not like it."""
    below = [r for r in rows if r.delimiter == row.delimiter and r.number > row.number]
    alike = sum(len(other.cells) == len(row.cells) for other in below)
    return len(row.cells) > 1 and 2 * alike > len(below), -row.number, len(row.cells)


def _column(header: Split, name: str, field: str | None) -> int:
    where = f"Line {header.number} of {name}"
    columns = matching_names(field, header.cells) if field else []
    if not columns:
        cause = f"has no column {field}" if field else "has several columns"
        raise field_error(where, cause, filter(None, header.cells))
    if len(columns) > 1:
        raise Error(f"{where} has the column {field} twice; rename one.")
    return columns[0]


def _likely_header(rows: list[Split]) -> Split:
    """The first full row, under a delimiter that splits most lines alike."""
    lines = len({row.number for row in rows})
    shapes = collections.Counter((r.delimiter, len(r.cells)) for r in rows if len(r.cells) > 1)
    for shape, count in shapes.most_common(1):
        if 2 * count > lines:
            alike = (row for row in rows if (row.delimiter, len(row.cells)) == shape)
            return max(alike, key=lambda row: sum(map(bool, row.cells)) > 1)
    return rows[0]._replace(delimiter=NO_DELIMITER)


def _only_column(rows: list[Split], name: str, reading: ReadOptions) -> Split:
    """With no field named, a table must have one column, which may have a header or not."""
    likely = _likely_header(rows)
    if likely.delimiter != NO_DELIMITER:
        if any(likely.cells[1:]):
            _column(likely, name, None)  # Refused.
        rows = [row for row in rows if row.delimiter == likely.delimiter]  # It ends each line.
    first = rows[0]
    for row in rows:
        word = "".join(row.cells)
        if word.casefold() in _USUAL_NAMES and row.number <= first.number + _TITLE_LINES:
            if row.number > first.number and not word.islower():  # As in a list of captions.
                raise _ambiguous(row.number, name, word)
            reading.warn(
                f"Line {row.number} of {name}, {word}, is taken for a header; set field to say "
                "so, or give the file a name that ends in .txt if it is an input."
            )
            return row._replace(delimiter=likely.delimiter)
    if not any(first.cells[1:]) and first.cells[0].isidentifier():
        raise _ambiguous(first.number, name, first.cells[0])
    return Split(0, likely.delimiter, [""])


def _ambiguous(line: int, name: str, word: str) -> Error:
    return Error(
        f"Line {line} of {name} is ambiguous: it may be a header or an input; set field to "
        f"{word}, or give the file a name that ends in .txt."
    )
