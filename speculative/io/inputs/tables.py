"""Reads CSV and TSV. The header is the row that names the field, and it shows the delimiter."""

import collections
import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from speculative.errors import Error
from speculative.io.inputs.records import (
    MAX_LENGTH,
    Fields,
    ReadOptions,
    Row,
    field_error,
    matching_names,
    too_long,
)
from speculative.io.inputs.text import Line, TextFile

_DELIMITERS = ",;\t|"
_ALWAYS_QUOTED = ",;"  # Prose is full of these delimiters, so such a table needs quoting.
_SINGLE_COLUMN = "\0"  # As a delimiter it splits nothing, since no line has a NUL.
_HEAD_LINES = 50  # Searched for the header.
# If no field is named, these words are recognized as a single column's header, even below a title
# of a few lines.
_COMMON_HEADERS = ("text", "input", "inputs", "sentence", "source", "prompt", "article", "en")
_TITLE_LINES = 4


class _Header(NamedTuple):
    line: int  # 0 if the table has no header.
    delimiter: str
    names: list[str]


def read(file: TextFile, suffix: str, fields: Fields, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LENGTH))
    name = file.name
    field = next(filter(None, fields), "")
    head = file.peek(
        lambda text: (
            text.count("\n") > _HEAD_LINES
            # A pipe's writer may be waiting for an answer, so the header's arrival is enough.
            or (file.is_pipe and field.strip().casefold() in text.casefold())
        )
    )
    lines = dict(enumerate(head.split("\n"), 1))
    if not field:
        lines = _with_quoted_cells_joined(lines)
    filled = [number for number, line in lines.items() if line.strip(f' "{_DELIMITERS}')]
    if filled and len(lines[filled[0]]) > MAX_LENGTH:
        raise too_long(filled[0], name)
    filled = [number for number in filled if len(lines[number]) <= MAX_LENGTH]
    candidates = [
        _Header(number, delimiter, _names(lines[number], delimiter))
        for number in filled[:_HEAD_LINES]
        for delimiter in dict.fromkeys("\t" * (suffix == ".tsv") + _DELIMITERS)
    ]
    if not candidates:
        return
    header = _header_with(field, candidates) if field else _sole_header(candidates, name, options)
    columns = [_column(header, name, each) if field else 0 for each in fields]
    present = [each for each in options.keep_fields if matching_names(each, header.names)]
    kept_columns = {each: _column(header, name, each) for each in present}
    if candidates[0].line < header.line:
        options.note(f"The header of {name} is on line {header.line}; skipping what is above it.")

    for line, cells in _rows(file, header, lines.get(header.line, ""), suffix, options):
        if cells is None:
            yield options.bad_row(line, too_long(line, name))
            continue
        stripped = [cell.strip() for cell in cells]
        if not any(stripped):
            yield Row(line, ())
        elif stripped == header.names and sum(map(bool, stripped)) > 1:  # In concatenated files.
            options.note(f"Line {line} of {name} repeats the header; skipping it.")
        elif len(cells) <= max(columns) or any(stripped[len(header.names) :]):
            error = Error(
                f"Line {line} of {name} has {len(cells)} cells, and the table has "
                f"{len(header.names)} columns; put text that holds a {header.delimiter!r} in "
                "double quotes."
            )
            yield options.bad_row(line, error)  # Which cell is which is unknown, so none is kept.
        else:
            kept = {each: stripped[at] for each, at in kept_columns.items() if at < len(cells)}
            contents = tuple(options.trimmed(cells[column]) for column in columns)
            yield Row(line, contents, kept, has_data=True)


def _with_quoted_cells_joined(lines: dict[int, str]) -> dict[int, str]:
    """Joins the lines of a row that is one quoted cell, so its commas are not seen as columns."""
    joined = dict(lines)
    number = 1
    for _ in range(_HEAD_LINES):
        rest = (Line(each, lines[each]) for each in range(number, len(lines) + 1))
        if (first := next(rest, None)) is None:
            break
        taken, cells = _parse_row(first, rest, _SINGLE_COLUMN)
        taken = taken if cells else [first]
        joined[number] = " ".join(joined.pop(line.number) for line in taken)
        number += len(taken)
    return dict(sorted(joined.items()))


def _names(line: str, delimiter: str) -> list[str]:
    rows = csv.reader(
        [line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=delimiter != "\t"
    )
    return [cell.strip() for cell in next(rows)]


def _header_with(field: str, candidates: list[_Header]) -> _Header:
    def rank(row: _Header) -> tuple[bool, int, int]:
        """A title may hold the field's name too, but the rows below a title have another width."""
        width = len(row.names)
        below = [len(r.names) for r in candidates if r.delimiter == row.delimiter and r > row]
        return width > 1 and 2 * below.count(width) > len(below), -row.line, width

    naming = [row for row in candidates if matching_names(field, row.names)]
    header = max(naming, key=rank) if naming else _first_full_row(candidates)
    return header if len(header.names) > 1 else header._replace(delimiter=_SINGLE_COLUMN)


def _first_full_row(candidates: list[_Header]) -> _Header:
    """The first complete row under a delimiter that splits most lines alike, if there is one."""
    shapes = collections.Counter((row.delimiter, len(row.names)) for row in candidates)
    half = len({row.line for row in candidates}) / 2
    rows = [r for r in candidates if len(r.names) > 1 and shapes[r.delimiter, len(r.names)] > half]
    return max(
        rows,
        key=lambda row: (shapes[row.delimiter, len(row.names)], sum(map(bool, row.names)) > 1),
        default=candidates[0]._replace(delimiter=_SINGLE_COLUMN),
    )


def _sole_header(candidates: list[_Header], name: str, options: ReadOptions) -> _Header:
    """Without a field, a table must have a single column, whose header is optional."""
    line, delimiter, names = _first_full_row(candidates)
    if delimiter != _SINGLE_COLUMN and any(names[1:]):
        raise field_error(f"Line {line} of {name}", "has several columns", filter(None, names))
    rows = [row for row in candidates if delimiter in (row.delimiter, _SINGLE_COLUMN)]
    top = (row for row in rows if row.line <= rows[0].line + _TITLE_LINES)
    row = next((row for row in top if "".join(row.names).casefold() in _COMMON_HEADERS), rows[0])
    word = "".join(row.names)
    # Further down, a capitalized word may as well be an input, as in a list of captions.
    if word.casefold() in _COMMON_HEADERS and (row.line == rows[0].line or word.islower()):
        options.warn(
            f"Line {row.line} of {name}, {word}, is taken for a header; set field to say so, or "
            "give the file a name that ends in .txt if that line is an input."
        )
        return row._replace(delimiter=delimiter)
    if word.isidentifier() and not any(row.names[1:]):
        raise Error(
            f"Line {row.line} of {name} is ambiguous: it may be a header or an input; set field "
            f"to {word}, or give the file a name that ends in .txt."
        )
    return _Header(0, delimiter, [""])


def _column(header: _Header, name: str, field: str | None) -> int:
    where = f"Line {header.line} of {name}"
    columns = matching_names(field, header.names) if field else []
    if not columns:
        cause = f"has no column {field}" if field else "has several columns"
        raise field_error(where, cause, filter(None, header.names))
    if len(columns) > 1:
        raise Error(f"{where} has the column {field} twice; rename one.")
    return columns[0]


def _rows(
    file: TextFile, header: _Header, header_text: str, suffix: str, options: ReadOptions
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row below the header: its first line's number, and its cells or None if too long."""
    delimiter = header.delimiter
    quoting = options.quoting
    if delimiter in _ALWAYS_QUOTED or header_text.startswith('"'):
        quoting = quoting or "csv"
    is_padded = not options.keep_spaces or f"{delimiter} " in header_text
    skips_spaces = is_padded and delimiter in _ALWAYS_QUOTED
    warns_of_backslash = quoting == "csv" and not options.quoting
    lines: Iterator[Line] = itertools.islice(file.lines(), header.line, None)
    while line := next(lines, None):
        where = f"Line {line.number} of {file.name}"
        cells = [c.lstrip(" ") if skips_spaces else c for c in line.text.split(delimiter)]
        has_quoted_cell = any(cell.startswith('"') for cell in cells)
        taken = [line]
        if has_quoted_cell and quoting is None:
            if line.is_too_long:  # Where its row ends depends on the quoting.
                raise too_long(line.number, file.name)
            lines, ahead = itertools.tee(lines)
            quoting, is_sure = _detect_quoting(file, itertools.chain([line], ahead), header, suffix)
            del ahead  # Otherwise `tee` would keep the rest of the file in memory.
            if not is_sure:
                options.warn(_ambiguous_quoting_warning(where, quoting))
        if has_quoted_cell and quoting == "csv":
            taken, cells = _parse_row(line, lines, delimiter, skips_spaces)
            if not cells:
                raise Error(
                    f"{where} has an unmatched double quote; write a quote inside a quoted cell as "
                    '"", or add --quoting none if all quotes are text.'
                )
        if warns_of_backslash and any('\\"' in cell for cell in cells):
            warns_of_backslash = False
            options.warn(f"{where} has a backslash before a quote; the backslash is kept.")
        yield line.number, None if any(each.is_too_long for each in taken) else cells


def _parse_row(
    first: Line, rest: Iterator[Line], delimiter: str, skips_spaces: bool = False
) -> tuple[list[Line], list[str]]:
    """The lines of one CSV row, and its cells. An invalid row has no cells."""
    taken = []

    def texts() -> Iterator[str]:
        for line in itertools.chain([first], rest):
            taken.append(line)
            yield line.text + "\n"

    reader = csv.reader(texts(), delimiter=delimiter, skipinitialspace=skips_spaces, strict=True)
    try:
        return taken, next(reader) or [""]
    except csv.Error:
        return taken, []


def _detect_quoting(
    file: TextFile, lines: Iterator[Line], header: _Header, suffix: str
) -> tuple[str, bool]:
    """The likelier quoting of these lines, and whether the other is ruled out.

    A spreadsheet quotes cells. A corpus does not, but its sentences may open with a quote.
    """
    evidence: set[str] = set()
    same_rows, length = True, 0  # Whether both quotings split the file into the same rows.
    for first in lines:
        taken, cells = _parse_row(first, lines, header.delimiter)
        text = "\n".join(line.text for line in taken)
        widths = {line.text.count(header.delimiter) + 1 for line in taken if line.text.strip()}
        if not cells or widths == {len(header.names)} != {len(cells)}:
            evidence.add("none")  # Not CSV, or the quotes would cut across whole rows.
            same_rows = False
        elif widths - {len(cells)}:
            evidence.add("csv")  # A quoted delimiter or line break.
        elif with_quote := [cell for cell in cells if '"' in cell]:
            is_doubled = all(cell.replace('"', '""') + '"' in text for cell in with_quote)
            evidence.add("csv" if is_doubled else "none")
        elif '"' in text and suffix == ".csv":
            evidence.add("csv")
        else:
            same_rows &= len(taken) == 1
        length += len(text) + 1
        if length > MAX_LENGTH or file.may_wait_after(taken[-1]):
            break
    if len(evidence) == 1:
        return evidence.pop(), True
    return "csv" if same_rows else "none", False


def _ambiguous_quoting_warning(where: str, quoting: str) -> str:
    taken, other = ("CSV quoting", "none") if quoting == "csv" else ("text", "csv")
    return (
        f"{where} has double quotes that can be read in two ways. They are taken for {taken}; "
        f"add --quoting {other} for the other reading."
    )
