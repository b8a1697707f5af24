"""Where each token came from, as in the paper's Figure 1: a line for each call of the target."""

import dataclasses
import html
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from speculative.errors import printable

COLOURS = {"accepted": "#1a7f37", "rejected": "#cf222e", "own": "#0969da"}

Line = Sequence[tuple[str, str]]  # (kind, text) pairs. A kind is a key of COLOURS.


class Block(NamedTuple):
    """What one call of the target added."""

    accepted: list[int]  # The draft tokens that the target accepted.
    rejected: int | None  # The first draft token that it rejected.
    own: int | None  # The target's token; None when the draft's EOS ended the text.


@dataclasses.dataclass(frozen=True)
class Detokenizer:
    """Decodes one result's tokens. Unlike a tokenizer, it is small and can be pickled."""

    token_bytes: dict[int, bytes]
    strips_first_space: bool

    def __call__(self, tokens: Sequence[int]) -> str:
        joined = b"".join(self.token_bytes.get(token, b"") for token in tokens)
        text = joined.decode(errors="replace").rstrip("\ufffd")  # An unfinished character.
        return text.removeprefix(" ") if self.strips_first_space else text


class Trace(list[Block]):
    """A result's blocks, and the way to show them as text."""

    def __init__(
        self, blocks: Iterable[Block], decode: Callable[[Sequence[int]], str] = str, eos: int = -1
    ) -> None:
        super().__init__(blocks)
        self._decode = decode
        self._eos = eos

    def lines(self) -> Iterator[Line]:
        so_far: list[int] = []

        def added(tokens: list[int]) -> str:
            # Decoded in context, because a character may span several tokens.
            text = self._decode(so_far + tokens)[len(self._decode(so_far)) :]
            return printable(text).replace("\n", "\\n") + "</s>" * (self._eos in tokens)

        for accepted, rejected, own in self:
            line = [("accepted", added(accepted))]
            so_far += accepted
            if rejected is not None:
                # Half a character has no text, but the rejection should still show.
                line.append(("rejected", added([rejected]) or "□"))
            if own is not None:
                line.append(("own", added([own])))
                so_far.append(own)
            yield line


def to_html(lines: Iterable[Line]) -> str:
    def span(kind: str, text: str) -> str:
        struck = ";text-decoration:line-through" * (kind == "rejected")
        return f'<span style="color:{COLOURS[kind]}{struck}">{html.escape(text)}</span>'

    body = "\n".join("".join(span(*piece) for piece in line) for line in lines)
    return f'<pre style="white-space:pre-wrap">{body}</pre>'
