"""Figures 1 to 5."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from speculative import theory
from speculative.errors import one_line
from speculative.reproduction.setting import FIGURE_5_GAMMAS
from speculative.runs.resuming import Json
from speculative.traces import COLOURS, Line

if TYPE_CHECKING:
    from speculative.reproduction.experiments import Experiments

# The paper's curves.
_ALPHAS = np.linspace(0.5, 0.95, 451)
_GAMMAS = (10, 7, 5, 3, 1)
_COSTS = (0.01, 0.02, 0.05, 0.1)

_PANEL_INCHES = 5.4, 3.8
_CHARACTER_INCHES, _LINE_INCHES = 10 * 0.602 / 72, 0.24  # Of DejaVu Sans Mono at 10 points.
_LINE_CHARACTERS = 76  # Figure 1 is then about as wide as a page's text.
_CONTEXT_COLOUR = "#6e7781"
_TRACE_LEGEND = [
    ("accepted", "accepted"),
    ("context", "  "),
    ("rejected", "rejected"),
    ("own", "  the target's own"),
    ("context", "  (a line for each call)"),
]
_PART_COLOURS = {
    "target's encoder": "#bc4c00",
    "draft's encoder": "#f2cc60",
    "draft step": "#54aeff",
    "target step": "#8250df",
}


def figure1(experiments: "Experiments") -> Figure:
    rows = [*trace_rows(experiments.trace()), [], _TRACE_LEGEND]
    width = max(sum(len(text) for _, text in row) for row in rows) + 2
    figure = Figure(figsize=(width * _CHARACTER_INCHES, (len(rows) + 1) * _LINE_INCHES))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(len(rows) + 1, 0))
    axes.axis("off")
    for y, row in enumerate(rows, 1):
        x = 1
        for kind, text in row:
            _draw_piece(axes, x, y, kind, text)
            x += len(text)
    return figure


def trace_rows(trace: Json) -> list[Line]:
    """A row for each call of the target, after as many whole words of the earlier text as fit."""
    rows: list[Line] = []
    context = one_line(trace["prompt"])
    for line in trace["lines"]:
        pieces = [(kind, one_line(text)) for kind, text in line]
        room = _LINE_CHARACTERS - sum(len(text) for _, text in pieces)
        rows.append([("context", _last_words(context, room)), *pieces])
        context += "".join(text for kind, text in pieces if kind != "rejected")
    return rows


def _last_words(text: str, room: int) -> str:
    """The last word stays even if it does not fit, since the next tokens may continue it."""
    starts = [word.start() for word in re.finditer(r"(?:(?<= )|(?<=\\n))\S", text)]
    if len(text) <= room or not starts:
        return text
    start = next((start for start in starts if len(text) - start + 2 <= room), starts[-1])
    return f"… {text[start:]}"


def _draw_piece(axes: Axes, x: int, y: int, kind: str, text: str) -> None:
    colour = COLOURS.get(kind, _CONTEXT_COLOUR)
    for column, character in enumerate(text, x):  # One by one, to keep to the grid.
        axes.text(column, y, character, family="monospace", parse_math=False, c=colour, va="center")
    if kind == "rejected":
        axes.plot([x + text.startswith(" "), x + len(text)], [y, y], color=colour, linewidth=1)


def _panels(*labels: str) -> tuple[Figure, Sequence[Axes]]:
    """A plot against α for each label."""
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * len(labels), height), layout="constrained")
    panels = figure.subplots(1, len(labels), squeeze=False)[0]
    for axes, label in zip(panels, labels, strict=True):
        axes.set(xlabel="α", ylabel=label)
        axes.grid(alpha=0.3)
    return figure, panels


def figure2(experiments: None) -> Figure:
    figure, (axes,) = _panels("Expected tokens for each call of the target")
    axes.plot(_ALPHAS, theory.oracle_tokens(_ALPHAS), "k--", label="γ = ∞")
    for gamma in _GAMMAS:
        axes.plot(_ALPHAS, theory.expected_tokens(_ALPHAS, gamma), label=f"γ = {gamma}")
    axes.set_ylim(1, 10)
    axes.legend()
    return figure


def figure3(experiments: None) -> Figure:
    figure, (axes,) = _panels("The best γ")
    for c in _COSTS:
        axes.step(_ALPHAS, theory.optimal_gamma(_ALPHAS, c), label=f"c = {c}")
    axes.legend()
    return figure


def figure4(experiments: None) -> Figure:
    figure, (speed, operations) = _panels("Speed-up, with c = 0", "Operations, as a factor")
    for gamma in _GAMMAS:
        speed.plot(_ALPHAS, theory.speedup(_ALPHAS, gamma), label=f"γ = {gamma}")
        operations.plot(_ALPHAS, theory.operations(_ALPHAS, gamma))
    speed.legend()
    return figure


def figure5(experiments: "Experiments") -> Figure:
    """One sentence's real number of calls, laid out with the measured cost of each part."""
    costs = experiments.costs("EnDe")[next(iter(experiments.scale.drafts_of("EnDe")))]
    step = costs["step"]
    encoder, draft_encoder = costs["encoders"]
    figure = Figure(figsize=(6.75, 2.2), layout="constrained")
    axes = figure.subplots()
    for gamma in FIGURE_5_GAMMAS:
        parts = [("target's encoder", encoder), ("draft's encoder", draft_encoder if gamma else 0)]
        c = costs["c"] + costs.get("block", 0) / max(gamma, 1)
        block = [("draft step", c * step)] * gamma
        block.append(("target step", step * (costs["v"][str(gamma)] if gamma else 1)))
        parts += block * costs[f"gamma {gamma}"]["calls"]
        widths = np.array([1000 * seconds for _, seconds in parts])
        colours = [_PART_COLOURS[name] for name, _ in parts]
        label = f"γ = {gamma}" if gamma else "plain"
        edges = [0 if name == "draft step" else 0.3 for name, _ in parts]  # Too thin for an edge.
        axes.barh(
            label, widths, left=widths.cumsum() - widths, color=colours, ec="white", linewidth=edges
        )
    axes.set_xlabel(f"milliseconds, for a translation of {costs['gamma 0']['tokens']} tokens")
    handles = [Patch(color=colour, label=name) for name, colour in _PART_COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    return figure
