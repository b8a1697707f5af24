"""What `tune` measured: as text, as a table with a row for each trial, and as a chart."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from speculative.errors import one_line, shortened
from speculative.io.storage import write_file
from speculative.profiling import export
from speculative.profiling.tuning import Trial

_PANEL_INCHES = 6.4, 3.6
_LEGEND_LINE_INCHES = 0.22
_MAX_LABEL_LENGTH = 60  # Characters.


def lines(trials: Sequence[Trial]) -> Iterator[str]:
    """The trials of one draft at one temperature."""
    first = trials[0]
    yield (
        f"{one_line(first.draft)} at temperature {first.options.temperature:g}: "
        f"α = {first.alpha:.3f} over {first.alpha_tokens} tokens, c = {first.c:.3f}"
    ) + f", block cost = {first.block_cost:.3f}" * bool(first.block_cost)
    template = "{:>6}  {:<10}{:<18}{:>11}{:>11}  {}".format
    yield template("γ", "verifier", "v", "tokens/call", "predicted", "measured")
    for trial in trials:
        figures = trial.v, trial.tokens_per_call, trial.predicted, trial.speedup
        cells = ("" if figure is None else f"{figure:.2f}" for figure in figures)
        yield template(trial.options.gamma, trial.verifier, *cells)


def ranked(trials: Sequence[Trial], temperature: float) -> list[Trial]:
    """Each draft's best trial at that temperature, fastest first."""
    best: dict[str, Trial] = {}
    for trial in sorted(trials, key=lambda trial: -trial.speedup.value):
        if trial.options.temperature == temperature:
            best.setdefault(trial.draft, trial)
    return list(best.values())


def ranking_lines(trials: Sequence[Trial]) -> Iterator[str]:
    for temperature in dict.fromkeys(trial.options.temperature for trial in trials):
        yield f"Ranking at temperature {temperature:g}:"
        for rank, best in enumerate(ranked(trials, temperature), 1):
            verifier = f" and {best.verifier}" if temperature else ""
            setting = f"{one_line(best.draft)} with γ = {best.options.gamma}{verifier}"
            value, interval = best.speedup
            ends = " ({:.2f}–{:.2f})".format(*interval) if interval else ""
            yield f"{rank:3}. {value:.2f}× {setting}{ends}"


def write_table(trials: Sequence[Trial], path: Path) -> None:
    """Writes a row for each trial, as JSON or CSV according to the file's extension."""
    rows = [
        {
            "draft": trial.draft,
            "temperature": trial.options.temperature,
            "verifier": trial.verifier,
            "gamma": trial.options.gamma,
            **trial.alpha.as_columns("alpha"),
            "alpha_tokens": trial.alpha_tokens,
            **trial.c.as_columns("c"),
            **(trial.v.as_columns("v") if trial.v else dict.fromkeys(["v", "v_low", "v_high"])),
            "tokens_per_call": trial.tokens_per_call,
            "predicted": trial.predicted,
            **trial.speedup.as_columns("speedup"),
            "block_cost": trial.block_cost,
        }
        for trial in trials
    ]
    is_json = path.suffix.lower() == ".json"
    write_file(path, json.dumps(rows, indent=1) + "\n" if is_json else export.to_csv(rows))


def write_chart(trials: Sequence[Trial], path: Path) -> None:
    """Speed-up against γ: a panel for each temperature, and a curve for each draft and verifier."""
    from matplotlib.figure import Figure

    temperatures = list(dict.fromkeys(trial.options.temperature for trial in trials))
    gammas = list(dict.fromkeys(trial.options.gamma for trial in trials))
    curves = list(dict.fromkeys((trial.draft, trial.verifier) for trial in trials))
    width, height = _PANEL_INCHES
    size = width * len(temperatures), height + _LEGEND_LINE_INCHES * len(curves)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(temperatures), squeeze=False, sharey=True)[0]
    panels[0].set_ylabel("Speed-up over plain decoding")
    handles = {}
    for axes, temperature in zip(panels, temperatures, strict=True):
        axes.set(title=f"Temperature {temperature:g}", xlabel="γ")
        axes.set_xticks(range(len(gammas)), map(str, gammas))
        axes.axhline(1, color="grey", linestyle="--", linewidth=1)
        axes.grid(alpha=0.3)
        shown = [trial for trial in trials if trial.options.temperature == temperature]
        for curve in dict.fromkeys((trial.draft, trial.verifier) for trial in shown):
            colour = f"C{curves.index(curve)}"
            speedups = [trial.speedup for trial in shown if (trial.draft, trial.verifier) == curve]
            values = [speedup.value for speedup in speedups]
            # `auto` comes last, and is not joined to the fixed values of γ.
            axes.plot(values[:-1] if "auto" in gammas else values, color=colour)
            (handles[curve],) = axes.plot(values, "o", color=colour)
            ends = (interval or (value, value) for value, interval in speedups)
            axes.vlines(range(len(gammas)), *zip(*ends, strict=True), color=colour)
    labels = [
        f"{shortened(one_line(draft), _MAX_LABEL_LENGTH)}, {verifier}"
        for draft, verifier in handles
    ]
    legend = figure.legend(handles.values(), labels, loc="outside lower center", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)  # A draft's name may hold dollar signs.
    write_file(path, export.to_image(figure, path.suffix[1:].lower()))
