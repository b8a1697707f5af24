"""Columns of a CSV or TSV file."""

import csv
import itertools
from collections.abc import Callable, Iterator

from speculative.errors import Error
from speculative.io.inputs import table_header, table_quotes
from speculative.io.inputs.records import MAX_LENGTH, Fields, ReadOptions, Row
from speculative.io.inputs.table_quotes import ALWAYS_QUOTED, Cells, Dialect
from speculative.io.inputs.text import Line

HEAD_LINES = 50  # Searched for the header.


def read(
    head: list[Line],
    rest: Iterator[Line],
    reread: Callable[[], Iterator[Line]],
    name: str,
    suffix: str,
    fields: Fields,
    reading: ReadOptions,
) -> Iterator[Row]:
    """`reread` gives the lines once more, as far as that is possible: a pipe's head only."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LENGTH))
    splits = table_header.splits(head, likeliest="\t" if suffix == ".tsv" else ",")
    if not splits:
        return
    header, columns = table_header.find(splits, name, fields, reading)
    if splits[0].number < header.number:
        reading.note(f"The header of {name} is on line {header.number}; skipping what is above it.")

    header_text = next((line.text for line in head if line.number == header.number), "")
    is_spaced = not reading.keep_spaces or f"{header.delimiter} " in header_text
    always_quoted = header.delimiter in ALWAYS_QUOTED
    dialect = Dialect(header.delimiter, len(header.cells), always_quoted and is_spaced)

    def below_header(lines: Iterator[Line]) -> Iterator[Line]:
        return (line for line in lines if line.number > header.number)

    def evidence() -> set[str]:
        found = table_quotes.evidence(below_header(reread()), dialect, name)
        return found | {"csv"} if suffix == ".csv" else found

    quoting = reading.quoting or ("csv" if always_quoted or header_text.startswith('"') else None)
    body = below_header(itertools.chain(head, rest))
    has_warned = reading.quoting is not None
    for number, cells in _cells(body, dialect, name, quoting, evidence, reading):
        names = [cell.strip() for cell in cells]
        if not has_warned and quoting == "csv" and any('\\"' in cell for cell in cells):
            has_warned = True
            reading.warn(f"Line {number} of {name} has a backslash before a quote; it is kept.")
        if not any(names):
            yield Row(number, ())
        elif names == header.cells and sum(map(bool, names)) > 1:  # As in joined files.
            reading.note(f"Line {number} of {name} repeats the header; skipping it.")
        elif len(cells) <= max(columns) or any(names[len(header.cells) :]):
            raise Error(
                f"Line {number} of {name} has {len(cells)} cells, and the table has "
                f"{len(header.cells)} columns; put text that holds a {header.delimiter!r} in "
                "double quotes."
            )
        else:
            yield Row(number, tuple(reading.trimmed(cells[column]) for column in columns))


def _cells(
    lines: Iterator[Line],
    dialect: Dialect,
    name: str,
    quoting: str | None,
    find_evidence: Callable[[], set[str]],
    reading: ReadOptions,
) -> Iterator[Cells]:
    """Rows that can be read in both ways follow the rest of the file, or else get a warning."""
    evidence: set[str] | None = None
    for stretch in table_quotes.stretches(lines, dialect, name, quoting):
        first, cells = stretch.lines[0].number, stretch.quoted
        if stretch.fits_both:
            is_first = evidence is None
            evidence = find_evidence() if evidence is None else evidence
            if len(evidence) == 1 and stretch.evidence in (None, *evidence):
                is_quoted = "csv" in evidence
            else:  # Merging rows would shift all that follow, so that takes proof.
                is_quoted = stretch.evidence == "csv" or len(stretch.lines) == 1
                if is_first or not is_quoted:
                    reading.warn(_both_readings(first, name, is_quoted))
            cells = cells if is_quoted else None
        if cells is None:
            for number, plain in map(dialect.split, stretch.lines):
                yield number, [c.lstrip(" ") for c in plain] if dialect.skips_spaces else plain
        else:
            yield first, cells


def _both_readings(line: int, name: str, is_quoted: bool) -> str:
    taken, other = ("a spreadsheet's, and removed", "none") if is_quoted else ("text", "csv")
    return (
        f"The double quotes on line {line} of {name} can be read in two ways. They are taken for "
        f"{taken}; add --quoting {other} for the other reading."
    )
