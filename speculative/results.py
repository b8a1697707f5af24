"""What decoding one input gives."""

import dataclasses
from typing import Any, Literal, NamedTuple


class Block(NamedTuple):
    """What one call of the target added: a line of the paper's Figure 1."""

    accepted: list[int]  # The draft's tokens that were kept.
    rejected: int | None  # The first that was not.
    own: int | None  # The target's token; None when the draft's EOS ended the text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    tokens: list[int]  # Generated ids only, with EOS when it was reached.
    target_calls: int
    drafted: int
    accepted: int
    finish_reason: Literal["eos", "length"]
    truncated: bool  # Whether the input was cut.
    seconds: float  # A share of the batch's time, by tokens; compilation is left out.
    lenience: float  # Below 1, the output is not the target's own.
    blocks: list[Block] = dataclasses.field(repr=False)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "blocks"}
