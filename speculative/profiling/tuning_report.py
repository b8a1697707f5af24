"""What `tune` measured: as text, as a table with a row for each trial, and as a chart."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from speculative.errors import one_line, shortened
from speculative.io.storage import write_file
from speculative.profiling.intervals import Estimate
from speculative.profiling.tuning import Trial, Tuning

Row = dict[str, object]

_PANEL_INCHES = 6.4, 3.6
_LEGEND_LINE_INCHES = 0.22
_LONGEST_LABEL = 60  # Characters.


def lines(tuning: Tuning) -> Iterator[str]:
    yield (
        f"{one_line(tuning.draft)} at temperature {tuning.temperature:g}: α = {tuning.alpha:.3f} "
        f"over {tuning.alpha_tokens} tokens, c = {tuning.c:.3f}"
    )
    layout = "{:>6}  {:<10}{:<18}{:>11}{:>11}  {}".format
    yield layout("γ", "verifier", "v", "tokens/call", "predicted", "measured")
    for trial in tuning.trials:
        v = "" if trial.v is None else f"{trial.v:.2f}"
        predicted = "" if trial.predicted is None else f"{trial.predicted:.2f}"
        figures = v, f"{trial.tokens_per_call:.2f}", predicted, f"{trial.speedup:.2f}"
        yield layout(trial.options.gamma, trial.verifier, *figures)


def ranked(tunings: Sequence[Tuning], temperature: float) -> list[Tuning]:
    """The fastest first."""
    found = [tuning for tuning in tunings if tuning.temperature == temperature]
    return sorted(found, key=lambda tuning: -tuning.best.speedup.value)


def ranking_lines(tunings: Sequence[Tuning]) -> Iterator[str]:
    for temperature in _temperatures(tunings):
        yield f"Ranking at temperature {temperature:g}:"
        for place, tuning in enumerate(ranked(tunings, temperature), 1):
            best = tuning.best
            verifier = f" and {best.verifier}" if temperature else ""
            way = f"{one_line(tuning.draft)} with γ = {best.options.gamma}{verifier}"
            interval = "" if best.speedup.interval is None else " ({:.2f}–{:.2f})"
            yield f"{place:3}. {best.speedup.value:.2f}× {way}" + interval.format(
                *best.speedup.interval or ()
            )


def write_table(tunings: Sequence[Tuning], path: Path) -> None:
    """As JSON or CSV, by the name's ending."""
    rows = [_row(tuning, trial) for tuning in tunings for trial in tuning.trials]
    text = io.StringIO()
    if path.suffix.lower() == ".json":
        print(json.dumps(rows, indent=1), file=text)
    else:
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    write_file(path, text.getvalue())


def _row(tuning: Tuning, trial: Trial) -> Row:
    v = trial.v.as_columns("v") if trial.v else dict.fromkeys(["v", "v_low", "v_high"])
    return {
        "draft": tuning.draft,
        "temperature": tuning.temperature,
        "verifier": trial.verifier,
        "gamma": trial.options.gamma,
        **tuning.alpha.as_columns("alpha"),
        "alpha_tokens": tuning.alpha_tokens,
        **tuning.c.as_columns("c"),
        **v,
        "tokens_per_call": trial.tokens_per_call,
        "predicted": trial.predicted,
        **trial.speedup.as_columns("speedup"),
    }


def write_chart(tunings: Sequence[Tuning], path: Path) -> None:
    """Speed-up against γ: a panel for each temperature, and a line for each draft and verifier."""
    from matplotlib.figure import Figure

    from speculative.profiling.charts import render

    temperatures = _temperatures(tunings)
    curves = [
        (tuning, verifier)
        for tuning in tunings
        for verifier in dict.fromkeys(trial.verifier for trial in tuning.trials)
    ]
    names = list(dict.fromkeys((tuning.draft, verifier) for tuning, verifier in curves))
    width, height = _PANEL_INCHES
    size = width * len(temperatures), height + _LEGEND_LINE_INCHES * len(names)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(temperatures), squeeze=False, sharey=True)[0]
    gammas = list(dict.fromkeys(trial.options.gamma for trial in tunings[0].trials))
    for axes, temperature in zip(panels, temperatures, strict=True):
        axes.set(title=f"Temperature {temperature:g}", xlabel="γ")
        axes.set_xticks(range(len(gammas)), map(str, gammas))
        axes.axhline(1, color="grey", linestyle="--", linewidth=1)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Speed-up over plain decoding")

    handles = {}
    for tuning, verifier in curves:
        axes, name = panels[temperatures.index(tuning.temperature)], (tuning.draft, verifier)
        colour = f"C{names.index(name)}"
        speedups = [trial.speedup for trial in tuning.trials if trial.verifier == verifier]
        fixed = speedups[: len(gammas) - ("auto" in gammas)]  # `auto` is last, and stands apart.
        axes.plot([speedup.value for speedup in fixed], color=colour)
        (handles[name],) = axes.plot([speedup.value for speedup in speedups], "o", color=colour)
        axes.vlines(range(len(gammas)), *zip(*map(_ends, speedups), strict=True), color=colour)
    labels = [
        f"{shortened(one_line(draft), _LONGEST_LABEL)}, {verifier}" for draft, verifier in handles
    ]
    legend = figure.legend(handles.values(), labels, loc="outside lower center", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)  # A draft's name may hold dollar signs.
    write_file(path, render(figure, path.suffix[1:].lower()))


def _ends(estimate: Estimate) -> tuple[float, float]:
    return estimate.interval or (estimate.value, estimate.value)


def _temperatures(tunings: Sequence[Tuning]) -> list[float]:
    return list(dict.fromkeys(tuning.temperature for tuning in tunings))
