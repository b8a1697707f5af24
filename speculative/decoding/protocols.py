"""What the loop asks of models and drafters.

Both are passed to the compiled loop as pytrees, so their weights are arguments and not
constants. Every array in the state that they return has the batch as its first axis.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


class Inputs(NamedTuple):
    """A padded batch: what an encoder reads, and what the output continues.

    T5's prefix is its start token. A decoder-only model has its prompt there, and no source.
    """

    source: Int[Array, "batch source"]
    source_length: Int[Array, " batch"]
    prefix: Int[Array, "batch prefix"]
    prefix_length: Int[Array, " batch"]


class Tree(NamedTuple):
    """Lets a cache's slots hold a tree of tokens, in which a parent comes before its children."""

    mask: Bool[Array, "batch n capacity"]  # The slots of each token's ancestors, and its own.
    positions: Int[Array, "batch capacity"]  # Each slot's position in its sequence.


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def prefill(self, inputs: Inputs, capacity: int) -> Any:
        """Reads the source and all but the last token of the prefix."""

    def score(
        self,
        state: Any,
        tokens: Int[Array, "batch n"],
        position: Int[Array, " batch"],
        count: Int[Array, " batch"],
        last_only: bool = False,
        tree: Tree | None = None,
    ) -> tuple[Float[Array, "batch n vocab"], Any]:
        """Logits after each of the first `count` tokens, or after the last of those alone.

        A row's tokens start at its `position`; passing a smaller one rolls the row back. With a
        `tree`, that is only where they are stored, and no earlier slot may be unwritten.
        """

    def keep(
        self,
        state: Any,
        slots: Int[Array, "batch n"],
        position: Int[Array, " batch"],
        count: Int[Array, " batch"],
    ) -> Any:
        """Moves the first `count` of those cache entries to `position` and on."""


class Draw(NamedTuple):
    token: Int[Array, " batch"]
    q: Float[Array, "batch vocab"]  # The distribution that the token was drawn from.
    confidence: Float[Array, " batch"]  # A guess at its chance of being accepted.


class Proposal(struct.PyTreeNode):
    """A drafter's guess at the next tokens of each row."""

    tokens: Int[Array, "batch gamma"]
    count: Int[Array, " batch"]  # How many of them are meant.
    # What each was drawn from. None for tokens that were chosen without randomness.
    q: Float[Array, "batch gamma vocab"] | None = None
    # Given by a drafter that consults `Context.pays`. The loop shortens the others' proposals.
    confidence: Float[Array, "batch gamma"] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What a drafter is told at the start of a block."""

    tokens: Int[Array, "batch capacity"]  # The prefix, then the output so far.
    length: Int[Array, " batch"]  # How many of those there are.
    limit: Int[Array, " batch"]  # Tokens past this many are ignored; 0 for a finished row.
    gamma: int  # The width of a proposal.
    vocab_size: int
    eos: int
    key: PRNGKeyArray  # One for each row, new in each block.
    # draw(logits[batch, vocab], i) samples the proposal's token i under the user's settings.
    draw: Callable[[Array, Array | int], Draw]
    # pays(i, reach, confidence=None): is token i worth drafting, when the product of the
    # confidences before it is `reach`? A token, once drawn, must be proposed: pass its own
    # confidence only if it was chosen without randomness.
    pays: Callable[..., Bool[Array, " batch"]]


class Drafter(Protocol):
    """Two pure functions. An optional `cost` is a drafted token's time over a target step's."""

    def init(self, inputs: Inputs, capacity: int) -> Any:
        """The state for a batch. Axes sized by `capacity` are padded with zeros if it grows."""

    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]:
        """The next tokens after `context.tokens`, and the new state."""
