"""Arranges a table's CSV for reading: our rows under our models' names, then the paper's rows."""

import csv
import io
from collections.abc import Sequence

from speculative.errors import one_line
from speculative.profiling.intervals import MIN_SAMPLES
from speculative.profiling.markup import DRAFT, Block, Cell, Column, Table, short_names
from speculative.reproduction.setting import DIALOG, ITEMS

Row = dict[str, str]

PAPER = "Leviathan et al."
_PAPER_TARGET = "T5-XXL"  # For the paper's tables that name no target.

_HEADERS = {
    "task": "Task", "method": "Method", "draft": DRAFT, "verifier": "Verifier",
    "temperature": "T", "lenience": "l", "gamma": "γ", "alpha": "α",
    "c": "c", "v": "v", "expected": "Expected", "expected_with_v": "With v",
    "empirical": "Measured", "operations": "Operations", "tokens_per_call": "τ",
    "speed": "Speed-up",
}  # fmt: skip
_TEXT_HEADERS = ("Task", "Method", DRAFT, "Verifier")
_SETTINGS = ("task", "draft", "temperature", "lenience", "gamma")  # Shared with the paper's row.
_RATIO_FIELDS = ("expected", "expected_with_v", "empirical", "operations", "speed")
_PIVOT_FIELDS = {"table3": "temperature", "table5": "lenience"}  # Each value gets a column of α.


def arrange(name: str, content: str) -> Table:
    """`content` is the item's CSV, perhaps from an earlier release."""
    stored = list(csv.DictReader(io.StringIO(content, newline=""), restval=""))
    ours = _our_rows(stored)
    papers = [_paper_row(row) for row in stored if "paper_alpha" in row]
    notes = [*_targets("Our", ours), *_targets("The paper's", papers), *_notes(ours)]
    pivot = _PIVOT_FIELDS.get(name)
    fields = [field for field in _HEADERS if any(row.get(field) for row in ours + papers)]
    if name == "table1":  # α is given there, and not measured.
        fields.sort(key=lambda field: field != "alpha")
    blocks = [[_cells(row, fields, pivot) for row in rows] for rows in (ours, papers)]
    headers = list(dict.fromkeys(header for rows in blocks for row in rows for header in row))
    columns = [Column(header, header not in _TEXT_HEADERS) for header in headers]

    def block(title: str, rows: list[dict[str, Cell]]) -> Block:
        merged: dict[object, dict[str, Cell]] = {}
        for number, row in enumerate(rows):
            key = tuple(cell for header, cell in row.items() if header in _TEXT_HEADERS)
            merged.setdefault(key if pivot else number, {}).update(row)
        cells = [[row.get(header, Cell("")) for header in headers] for row in merged.values()]
        return Block(title, cells, is_cited=title == PAPER)

    titles = ("Ours" if papers else "", PAPER)
    filled = [block(title, rows) for title, rows in zip(titles, blocks, strict=True) if rows]
    return Table(ITEMS[name].caption, " ".join(notes), columns, filled)


def _our_rows(stored: Sequence[Row]) -> list[Row]:
    if stored and "measured_on" not in stored[0]:  # Such a table comes from the formulas alone.
        return list(stored)
    measured = [(row, models) for row in stored if all(models := _models(row))]
    short = short_names({name for _, models in measured for name in models})
    return [
        row | {"target": short[target], "draft": short[draft], "replaces": row.get("draft", "")}
        for row, (target, draft) in measured
    ]


def _models(row: Row) -> tuple[str, str]:
    """Our target and draft. The draft is empty if the row was not run."""
    if "our_target" in row:
        return row["our_target"], row.get("our_draft", "")
    earlier_form = row["measured_on"].removeprefix("stand-ins, on model-written prompts: ")
    target, _, draft = earlier_form.partition(" with ")
    return target, draft


def _paper_row(row: Row) -> Row:
    figures = {f.removeprefix("paper_"): row[f] for f in row if f and f.startswith("paper_")}
    return {"target": _PAPER_TARGET} | {f: row[f] for f in _SETTINGS if f in row} | figures


def _cells(row: Row, fields: Sequence[str], pivot: str | None) -> dict[str, Cell]:
    """A row's cells, by their column's header."""
    cells = {}
    for field in fields:
        header = _HEADERS[field]
        text = one_line(row.get(field, ""))
        if pivot and field == "alpha":
            header = f"α ({_HEADERS[pivot]} = {float(row[pivot]):g})"
        if field != pivot:
            cells[header] = Cell(
                text + "×" * bool(text and field in _RATIO_FIELDS), _margin(row, field)
            )
    return cells


def _margin(row: Row, field: str) -> str:
    if not (low := row.get(f"{field}_low")):
        return ""
    value = float(row[field])
    decimals = len(row[field].partition(".")[2])
    return f"{max(value - float(low), float(row[f'{field}_high']) - value):.{decimals}f}"


def _targets(whose: str, rows: Sequence[Row]) -> list[str]:
    tasks: dict[str, dict[str, None]] = {}  # By target, in order.
    for row in rows:
        if "target" in row:
            tasks.setdefault(row["target"], {})[row.get("task", "")] = None
    if len(tasks) <= 1:
        return [f"{whose} target is {target}." for target in tasks]
    each = (f"{target} on {' and '.join(names)}" for target, names in tasks.items())
    return [f"{whose} targets: {', '.join(each)}."]


def _notes(ours: Sequence[Row]) -> list[str]:
    """The caption's notes, which hold what many rows would otherwise repeat."""

    def distinct(*fields: str) -> list[tuple[str, ...]]:
        values = (tuple(one_line(row.get(field, "")) for field in fields) for row in ours)
        return list(dict.fromkeys(value for value in values if value[0]))

    notes = []
    stand_ins = [f"{b} for {a}" for a, b in distinct("replaces", "draft") if a.lower() != b.lower()]
    if stand_ins:
        notes.append(f"Stand-ins: {', '.join(stand_ins)}.")
    if (DIALOG,) in distinct("task"):
        notes.append("Our dialog prompts are model-written.")
    notes += [f"A tree has {nodes} nodes." for (nodes,) in distinct("nodes")]
    if tokens := sorted({int(count) for (count,) in distinct("tokens")}):
        most = f" to {tokens[-1]:,}" * (len(tokens) > 1)
        notes.append(f"Each α of ours is over {tokens[0]:,}{most} tokens.")
    if inputs := [n + f" of {task}" * bool(task) for n, task in distinct("inputs", "task")]:
        notes.append(f"Inputs timed: {', '.join(inputs)}.")
    lows = [row[f"{field}_low"] for row in ours for field in _HEADERS if f"{field}_low" in row]
    if any(lows):
        notes.append("± spans the 95% interval, from resampling inputs.")
    if not all(lows):
        notes.append(f"Intervals need at least {MIN_SAMPLES} inputs.")
    return notes
