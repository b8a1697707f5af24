"""Tables 1 to 5, with our figures beside the paper's, and one table that goes beyond it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from speculative import theory
from speculative.profiling.intervals import Estimate
from speculative.reproduction.setting import DIALOG, TEMPERATURES, published

if TYPE_CHECKING:
    from speculative.reproduction.experiments import Experiments, Speed

Row = dict[str, str]


def table1(experiments: None) -> list[Row]:
    def row(alpha: float, gamma: int) -> Row:
        return {
            "alpha": str(alpha),
            "gamma": str(gamma),
            "operations": f"{theory.operations(alpha, gamma):.2f}",
            "speed": f"{theory.speedup(alpha, gamma):.2f}",
        }

    return [row(float(paper["alpha"]), int(paper["gamma"])) for paper in published("table1")]


def table2(experiments: "Experiments") -> list[Row]:
    def ours(row: Row) -> Row:
        speedup, _, inputs = _speed(experiments, row)
        return (
            _alpha(experiments, row) | _columns("speed", speedup, ".2f") | {"inputs": str(inputs)}
        )

    return _beside_paper("table2", experiments, ours, ("alpha", "speed"))


def table3(experiments: "Experiments") -> list[Row]:
    return _beside_paper(
        "table3", experiments, lambda row: _alpha(experiments, row), ("target", "alpha")
    )


def table4(experiments: "Experiments") -> list[Row]:
    def ours(row: Row) -> Row:
        task = row["task"]
        draft = row["draft"]
        gamma = int(row["gamma"])
        (alpha, _), _ = experiments.alpha(task, draft, int(row["temperature"]))
        costs = experiments.costs(task)[draft]
        speedup, _, inputs = _speed(experiments, row)
        c = costs["c"] + costs.get("block", 0) / gamma
        v = max(1, costs["v"][str(gamma)])  # Only noise makes v less than 1.
        return {
            "alpha": f"{alpha:.3f}",
            "c": f"{c:.3f}",
            "expected": f"{theory.speedup(alpha, gamma, c):.2f}",
            "v": f"{v:.2f}",
            "expected_with_v": f"{theory.speedup(alpha, gamma, c, v):.2f}",
            **_columns("empirical", speedup, ".2f"),
            "inputs": str(inputs),
        }

    return _beside_paper("table4", experiments, ours, ("alpha", "c", "expected", "empirical"))


def table5(experiments: "Experiments") -> list[Row]:
    fixed = {"task": "EnDe", "temperature": "1"}
    return _beside_paper(
        "table5", experiments, lambda row: _alpha(experiments, row | fixed), ("alpha",)
    )


def beyond(experiments: "Experiments") -> list[Row]:
    rows = []
    for temperature in TEMPERATURES:
        for name, method, (speedup, tokens_per_call, inputs) in experiments.methods(temperature):
            assert tokens_per_call is not None
            row = {
                "method": name,
                "temperature": str(temperature),
                "gamma": str(method.gamma),
                "nodes": str(method.draft_nodes or ""),
                "verifier": method.verifier if temperature else "greedy",
                **_columns("tokens_per_call", tokens_per_call, ".2f"),
                **_columns("speed", speedup, ".2f"),
                "inputs": str(inputs),
                "measured_on": f"{experiments.scale.target} with {method.draft}",
                "our_target": experiments.scale.target,
                "our_draft": method.draft,
            }
            rows.append(row)
    return rows


def _alpha(experiments: "Experiments", row: Row) -> Row:
    temperature = int(row["temperature"])
    lenience = float(row.get("lenience", 1))
    alpha, tokens = experiments.alpha(row["task"], row["draft"], temperature, lenience)
    return _columns("alpha", alpha, ".3f") | {"tokens": str(tokens)}


def _speed(experiments: "Experiments", row: Row) -> "Speed":
    return experiments.speeds(row["task"], int(row["temperature"]))[row["draft"]]


def _columns(name: str, estimate: Estimate, spec: str) -> Row:
    columns = estimate.as_columns(name).items()
    return {column: "" if value is None else format(value, spec) for column, value in columns}


def _beside_paper(
    table: str,
    experiments: "Experiments",
    ours: Callable[[Row], Row],
    paper_columns: tuple[str, ...],
) -> list[Row]:
    """Puts our results beside the paper's `paper_columns`. The other columns identify a row."""

    def beside(row: Row) -> Row:
        task = row.get("task", "EnDe")
        draft = experiments.scale.drafts_with_ngrams(task).get(row["draft"])
        target = experiments.scale.target_of(task)
        models = f"{target} with {draft}"
        if task == DIALOG:
            models = f"stand-ins, on model-written prompts: {models}"
        return (
            {name: value for name, value in row.items() if name not in paper_columns}
            | (ours(row) if draft else {})
            | {f"paper_{name}": row[name] for name in paper_columns}
            | {"measured_on": models if draft else "not run: the paper's alone"}
            | {"our_target": target if draft else "", "our_draft": draft or ""}
        )

    return [beside(row) for row in published(table)]
