"""The results of generating and of scoring."""

import dataclasses
import html
from typing import Any, Literal, NamedTuple

from speculative import traces


class Beam(NamedTuple):
    tokens: list[int]
    text: str
    score: float


class Score(NamedTuple):
    """The target's log-probability of each token of a given output, and their sum."""

    tokens: list[int]
    logprobs: list[float]
    total: float
    is_greedy: bool  # Whether every token is the likeliest in its place.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    tokens: list[int]  # The output's ids only, with EOS when it was reached.
    target_calls: int
    drafted: int
    accepted: int
    finish_reason: Literal["eos", "stop", "length"]
    truncated: bool  # Whether the input was cut.
    seconds: float  # A share of the batch's time, by tokens; compilation is left out.
    lenience: float  # Below 1, the output is not the target's own.
    beams: list[Beam] | None  # Best first; None without beam search.
    blocks: traces.Trace = dataclasses.field(repr=False)  # Empty with beam search.
    draft: str = "none"  # The drafter that was used, as `load` would name it.
    cached_tokens: int = 0  # Input tokens that the target did not have to prefill again.
    seed: int | None = None  # When sampling: the seed that repeats the call.
    logprobs: list[float] | None = None  # If asked for: from the raw logits, or as sampled.

    def to_json(self) -> dict[str, Any]:
        fields = {k: v for k, v in vars(self).items() if k != "blocks" and v is not None}
        return fields | ({"beams": [beam._asdict() for beam in self.beams]} if self.beams else {})

    def _repr_html_(self) -> str:
        """In a notebook: the text, and under it the coloured trace or the beams."""
        if self.beams:
            beams = (f"{beam.score:8.3f}  {beam.text}" for beam in self.beams if beam.tokens)
            detail = "<pre>{}</pre>".format(html.escape("\n".join(beams)))
        else:
            detail = traces.to_html(self.blocks.lines())
        counts = f"{len(self.tokens)} tokens from {self.target_calls} calls of the target"
        return f"<p><b>{html.escape(self.text)}</b></p>{detail}<p><small>{counts}</small></p>"
