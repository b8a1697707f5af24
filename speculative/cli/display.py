"""Traces as a person reads them in a terminal."""

from rich.text import Text

from speculative.traces import Line

# The colours of the paper's Figure 1. The brackets tell them apart where there is no colour.
_STYLES = {
    "accepted": ("{}", "green"),
    "rejected": ("[-{}-]", "red strike"),
    "own": ("{{{}}}", "bold blue"),
}


def coloured(line: Line) -> Text:
    pieces = ((_STYLES[kind][0].format(text), _STYLES[kind][1]) for kind, text in line)
    return Text.assemble(*pieces)


LEGEND = Text("One line for each call of the target: ") + coloured(
    [("accepted", "accepted "), ("rejected", "rejected"), ("own", "the target's own")]
)
