"""The paper's tables and figures: what each shows, and what has to be measured for it."""

import itertools
from typing import NamedTuple


class Item(NamedTuple):
    caption: str
    needs: tuple[tuple[str, str, int], ...] = ()  # Measurement, task and temperature.


def _each(kind: str, *tasks: str, temperatures: tuple[int, ...] = (0,)) -> tuple:
    return tuple(itertools.product([kind], tasks, temperatures))


_TIMED = _each("alpha", "EnDe", "CNNDM") + _each("speed", "EnDe", "CNNDM", temperatures=(0, 1))

ITEMS = {
    "table1": Item("Operations and speed-up from the formulas, with c = ĉ = 0."),
    "figure2": Item("Expected tokens for each call of the target."),
    "figure3": Item("The best γ for several costs c of a draft step."),
    "figure4": Item("Speed-up, and the growth in arithmetic."),
    "figure1": Item(
        "A sample at temperature 1 from the decoder-only pair, with γ = 7.",
        _each("trace", "lm1b", temperatures=(1,)),
    ),
    "figure5": Item(
        "One translation's timeline with the smallest draft, from measured costs.",
        _each("costs", "EnDe"),
    ),
    "table5": Item(
        "α by lenience: English to German at temperature 1.",
        _each("alpha", "EnDe"),
    ),
    "table2": Item(
        "Speed-up over plain decoding: Algorithm 1 at the paper's γ, batch size 1, encoders "
        "included.",
        _TIMED,
    ),
    "table4": Item(
        "Expected against measured speed-up. Scoring γ + 1 tokens costs v steps, where the paper "
        "takes v = 1. Neither expectation counts the encoders.",
        _TIMED + _each("costs", "EnDe", "CNNDM"),
    ),
    "table3": Item(
        "α for each task, draft and temperature.", _each("alpha", "EnDe", "CNNDM", "lm1b")
    ),
}  # Cheapest first.
