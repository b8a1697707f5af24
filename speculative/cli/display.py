"""Results as a person reads them in a terminal."""

import re
from collections.abc import Callable, Iterator, Sequence

from rich.text import Text

from speculative.results import Result

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# The colours of the paper's Figure 1. The brackets tell them apart where there is no colour.
_ACCEPTED, _REJECTED, _OWN = "green", "red strike", "bold blue"
LEGEND = Text.assemble(
    "One line for each call of the target: ",
    ("accepted", _ACCEPTED), " ", ("[-rejected-]", _REJECTED), " ", ("{the target's own}", _OWN),
)  # fmt: skip


def printable(text: str) -> str:
    """Control characters become visible escapes, so that a model cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def trace(result: Result, decode: Callable[[Sequence[int]], str], eos: int) -> Iterator[Text]:
    """A line for each block."""

    def added(before: list[int], tokens: list[int]) -> str:
        # Decoded in context, because a token's spaces and bytes depend on its neighbours.
        text = decode(before + tokens)[len(decode(before)) :]
        return printable(text).replace("\n", "\\n") + ("</s>" if eos in tokens else "")

    so_far: list[int] = []
    for accepted, rejected, own in result.blocks:
        line = Text()
        line.append(added(so_far, accepted), _ACCEPTED)
        so_far += accepted
        if rejected is not None:
            line.append(f"[-{added(so_far, [rejected])}-]", _REJECTED)
        if own is not None:
            line.append(f"{{{added(so_far, [own])}}}", _OWN)
            so_far.append(own)
        yield line
