"""Figures 1 to 5."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from speculative import theory
from speculative.traces import COLOURS, Line

if TYPE_CHECKING:
    from speculative.reproduction.study import Study

_ALPHAS = np.linspace(0.5, 0.95, 451)
_GAMMAS = (1, 3, 5, 7, 10)
_CHARACTER, _LINE = 10 * 0.602 / 72, 0.24  # Inches, in DejaVu Sans Mono at 10 points.
_PARTS = {
    "target's encoder": "#bc4c00",
    "draft's encoder": "#f2cc60",
    "draft step": "#54aeff",
    "target step": "#8250df",
}


def to_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():  # A sample may hold a character that the font lacks.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def draw_trace(prompt: str, lines: Sequence[Line]) -> Figure:
    """Each line repeats what was settled before it, in grey."""
    rows, settled = [], prompt
    for line in lines:
        rows.append([("settled", settled if len(settled) < 73 else f"…{settled[-72:]}"), *line])
        settled += "".join(text for kind, text in line if kind != "rejected")
    legend = [("accepted", "accepted"), ("settled", "  "), ("rejected", "rejected")]
    rows += [[], [*legend, ("own", "  the target's own"), ("settled", "  (a line for each call)")]]
    width = max(sum(len(text) for _, text in row) for row in rows) + 2
    figure = Figure(figsize=(width * _CHARACTER, (len(rows) + 1) * _LINE))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(len(rows) + 1, 0))
    axes.axis("off")
    for y, row in enumerate(rows, 1):
        x = 1
        for kind, text in row:
            style: dict[str, Any] = {"color": COLOURS.get(kind, "#6e7781"), "va": "center"}
            for offset, character in enumerate(text):  # One by one, to keep to the grid.
                axes.text(x + offset, y, character, family="monospace", parse_math=False, **style)
            if kind == "rejected":
                axes.plot([x + text.startswith(" "), x + len(text)], [y, y], c=style["color"], lw=1)
            x += len(text)
    return figure


def figure1(study: "Study") -> Figure:
    return draw_trace(**study.trace())


def _panels(*labels: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.4 * len(labels), 3.8), layout="constrained")
    panels = figure.subplots(1, len(labels), squeeze=False)[0]
    for axes, label in zip(panels, labels, strict=True):
        axes.set(xlabel="α", ylabel=label)
        axes.grid(alpha=0.3)
    return figure, panels


def figure2(study: None) -> Figure:
    figure, (axes,) = _panels("Expected tokens for each call of the target")
    axes.plot(_ALPHAS, theory.oracle_tokens(_ALPHAS), "k--", label="γ = ∞")
    for gamma in _GAMMAS[::-1]:
        axes.plot(_ALPHAS, theory.expected_tokens(_ALPHAS, gamma), label=f"γ = {gamma}")
    axes.set_ylim(1, 10)
    axes.legend()
    return figure


def figure3(study: None) -> Figure:
    figure, (axes,) = _panels("The best γ")
    for c in (0.01, 0.02, 0.05, 0.1):
        axes.step(_ALPHAS, theory.optimal_gamma(_ALPHAS, c), label=f"c = {c}")
    axes.legend()
    return figure


def figure4(study: None) -> Figure:
    figure, (speed, operations) = _panels("Speed-up, with c = 0", "Operations, as a factor")
    for gamma in _GAMMAS[::-1]:
        speed.plot(_ALPHAS, theory.speedup(_ALPHAS, gamma), label=f"γ = {gamma}")
        operations.plot(_ALPHAS, theory.operations(_ALPHAS, gamma))
    speed.legend()
    return figure


def figure5(study: "Study") -> Figure:
    """One sentence's real number of calls, laid out with the measured cost of each part."""
    costs = next(iter(study.costs("EnDe").values()))
    step, (encoder, draft_encoder) = costs["step"], costs["encoders"]
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    axes = figure.subplots()
    for row, gamma in enumerate((0, 3, 7)):
        run = costs[f"gamma {gamma}"]
        parts = [("target's encoder", encoder), ("draft's encoder", draft_encoder * (gamma > 0))]
        block = [("draft step", costs["c"] * step)] * gamma
        block.append(("target step", step * costs["v"].get(str(gamma), 1)))
        parts += block * run["calls"]
        widths = np.array([1000 * seconds for _, seconds in parts])
        colours = [_PARTS[name] for name, _ in parts]
        axes.barh(row, widths, left=widths.cumsum() - widths, color=colours, ec="white", lw=0.3)
    axes.set_yticks(range(3), ["plain", "γ = 3", "γ = 7"])
    axes.set_xlabel(f"milliseconds, for a translation of {costs['gamma 0']['tokens']} tokens")
    handles = [Patch(color=colour, label=name) for name, colour in _PARTS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    return figure
