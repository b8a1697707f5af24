"""Tables 1 to 5: a row for each of the paper's, with ours beside it."""

import csv
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from speculative import theory
from speculative.reproduction.setting import TASKS, published

if TYPE_CHECKING:
    from speculative.reproduction.study import Study

Row = dict[str, Any]


def table1(study: None) -> list[Row]:
    settings = [(float(row["alpha"]), int(row["gamma"])) for row in published("table1")]
    return [
        {
            "alpha": alpha,
            "gamma": gamma,
            "operations": f"{theory.operations(alpha, gamma):.2f}",
            "speed": f"{theory.speedup(alpha, gamma):.2f}",
        }
        for alpha, gamma in settings
    ]


def table2(study: "Study") -> list[Row]:
    def ours(row: Row) -> Row:
        speeds, inputs = study.speed(row["task"], int(row["temperature"]))
        return (
            _alpha(study, row)
            | _with_interval("speed", speeds[row["draft"]], 2)
            | {"inputs": inputs}
        )

    return list(_beside("table2", study, ours, ("alpha", "speed")))


def table3(study: "Study") -> list[Row]:
    return list(_beside("table3", study, lambda row: _alpha(study, row), ("target", "alpha")))


def table4(study: "Study") -> list[Row]:
    def ours(row: Row) -> Row:
        task, draft, temperature = row["task"], row["draft"], int(row["temperature"])
        alpha = study.alpha(task, temperature)[0][draft, 1.0][0]
        costs, gamma = study.costs(task)[draft], int(row["gamma"])
        c, v = costs["c"], costs["v"][str(gamma)]
        return {
            "alpha": f"{alpha:.3f}",
            "c": f"{c:.3f}",
            "expected": f"{theory.speedup(alpha, gamma, c):.2f}",
            "v": f"{v:.2f}",
            "expected_with_v": f"{theory.speedup(alpha, gamma, c, v):.2f}",
            "empirical": f"{study.speed(task, temperature)[0][draft][0]:.2f}",
        }

    return list(_beside("table4", study, ours, ("alpha", "c", "expected", "empirical")))


def table5(study: "Study") -> list[Row]:
    def ours(row: Row) -> Row:
        return _alpha(study, row | {"task": "EnDe", "temperature": 1})

    return list(_beside("table5", study, ours, ("alpha",)))


def _alpha(study: "Study", row: Row) -> Row:
    estimates, tokens = study.alpha(row["task"], int(row["temperature"]))
    estimate = estimates[row["draft"], float(row.get("lenience", 1))]
    return _with_interval("alpha", estimate, 3) | {"tokens": tokens}


def _with_interval(name: str, estimate: tuple[float, float, float], places: int) -> Row:
    names = (name, f"{name}_low", f"{name}_high")
    return {key: f"{value:.{places}f}" for key, value in zip(names, estimate, strict=True)}


def _beside(
    table: str, study: "Study", ours: Callable[[Row], Row], theirs: tuple[str, ...]
) -> Iterator[Row]:
    """`theirs` names the paper's columns that are results. The others say which row it is."""
    for row in published(table):
        task = row.get("task", "EnDe")
        drafts = {"unigram": "unigram", "bigram": "bigram"} | study.materials.drafts(task)
        runs = task in TASKS and row["draft"] in drafts
        models = f"{study.materials.target(task)} with {drafts[row['draft']]}" if runs else None
        yield (
            {name: value for name, value in row.items() if name not in theirs}
            | (ours(row) if runs else {})
            | {f"paper_{name}": row[name] for name in theirs}
            | {"measured_on": models or "not run: the paper's alone"}
        )


def to_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    fullest = max(rows, key=len)
    writer = csv.DictWriter(text, list(fullest), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def for_reading(table: str) -> list[list[str]]:
    """A CSV table's header and rows, with each interval folded into its value's cell."""
    reader = csv.DictReader(io.StringIO(table))
    names = [name for name in reader.fieldnames or () if not name.endswith(("_low", "_high"))]

    def cell(row: Row, name: str) -> str:
        low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
        return f"{row[name]} ({low}–{high})" if low else row[name]

    header = [name.replace("_", " ") for name in names]
    return [header, *([cell(row, name) for name in names] for row in reader)]


def to_markdown(table: str) -> str:
    header, *rows = for_reading(table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
