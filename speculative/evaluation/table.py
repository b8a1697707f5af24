"""Arranges metrics.json as a table: a row for each draft, then the differences from the first."""

from collections.abc import Sequence

from speculative.errors import one_line, shortened
from speculative.profiling.intervals import MIN_SAMPLES
from speculative.profiling.markup import DRAFT, MINUS, Block, Cell, Column, Table, short_names
from speculative.runs.resuming import Json

# The header and the decimals of each figure that the table shows, if a draft has it.
_FIGURES = {
    "tokens_per_call": ("τ", 2), "alpha": ("α", 3), "speedup": ("Speed-up", 2),
    "bleu": ("BLEU", 1), "chrf": ("chrF", 1), "rouge2": ("ROUGE-2", 1),
    "exact_match": ("Match", 1),
}  # fmt: skip
_MAX_GROUPS = 8  # More would not fit a page.
_MAX_TITLE_LENGTH = 40  # Characters of a group's name, which cannot wrap.


def to_table(summary: Json, settings: Json) -> Table:
    """`settings` are those of run.json."""
    drafts = summary["drafts"]
    labels = [str(draft["draft"] or settings["draft"]) for draft in drafts]
    short = short_names([*labels, settings["target"]])
    names = [short[label] for label in labels]
    shown = [name for name in _FIGURES if any(draft.get(name) is not None for draft in drafts)]

    def rows(figures: Sequence[Json], suffix: str = "") -> list[list[Cell]]:
        return [
            [Cell(name), *(_cell(found, figure, suffix) for figure in shown)]
            for name, found in zip(names, figures, strict=True)
        ]

    groups = summary.get("groups", {})
    blocks = []
    for group in groups if len(groups) <= _MAX_GROUPS else ():
        title = shortened(one_line(group), _MAX_TITLE_LENGTH)
        blocks.append(Block(title, rows([draft["groups"][group] for draft in drafts])))
    blocks.append(Block("Overall" if blocks else "", rows(drafts)))
    if len(drafts) > 1:
        blocks.append(Block("Difference from the first draft", rows(drafts, "_difference")[1:]))
    columns = [Column(DRAFT, False), *(Column(_FIGURES[name][0], True) for name in shown)]
    caption = "Tokens for each call of the target (τ), "
    caption += "acceptance rate (α), " * ("alpha" in shown) + "and speed-up over plain decoding."
    return Table(caption, _notes(summary, settings, short[settings["target"]]), columns, blocks)


def _cell(figures: Json, figure: str, suffix: str) -> Cell:
    if (value := figures.get(figure + suffix)) is None:
        return Cell("")
    decimals = _FIGURES[figure][1]
    text = f"{value:{'+' if suffix else ''}z.{decimals}f}".replace("-", MINUS)
    text += "×" * (figure == "speedup")
    if not (interval := figures.get(f"{figure}{suffix}_interval")):
        return Cell(text)
    return Cell(text, f"{max(value - interval[0], interval[1] - value):.{decimals}f}")


def _notes(summary: Json, settings: Json, target: str) -> str:
    task = f" of {one_line(settings['task'])}" if settings.get("task") else ""
    notes = [
        f"The target is {target}, on {summary['examples']:,} inputs{task} at temperature "
        f"{settings['temperature']:g}, with γ = {settings['gamma']} and batch size "
        f"{settings['batch_size'] or 1}."
    ]
    if device := summary["hardware"].get("device"):
        notes.append(f"Timed on {one_line(str(device))}.")
    if summary["tokens_per_call_interval"]:
        notes.append("± spans the 95% interval, from resampling inputs.")
    if not summary["speedup_interval"]:
        notes.append(f"Intervals need at least {MIN_SAMPLES} inputs, or batches for a speed-up.")
    return " ".join(notes)
