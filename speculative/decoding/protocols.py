"""What the loop asks of models and drafters.

Both are passed to the compiled loop as pytrees, so their weights are arguments and not
constants. Every array in the state that they return has the batch as its first axis.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, TypeAlias

import jax
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from speculative.decoding.constraint import Forcing

Verdict: TypeAlias = tuple[Int[Array, ""], Float[Array, " vocab"]]
Verifier: TypeAlias = Callable[..., Verdict]  # See `verifiers.py`.


class Inputs(NamedTuple):
    """A padded batch: what an encoder reads, and what the output continues.

    T5's prefix is its start token. A decoder-only model has its prompt there, and no source.
    """

    source: Int[Array, "batch source"]
    source_length: Int[Array, " batch"]
    prefix: Int[Array, "batch prefix"]
    prefix_length: Int[Array, " batch"]


class Tree(struct.PyTreeNode):
    """Lets a cache's slots hold a tree of tokens, in which a parent comes before its children."""

    mask: Bool[Array, "batch n capacity"]  # The slots of each token's ancestors, and its own.
    positions: Int[Array, "batch capacity"]  # Each slot's position in its sequence.
    # If given, a slot's position can differ from its index only in the block's last `extent` slots.
    extent: int | None = struct.field(pytree_node=False, default=None)


class Model(Protocol):
    """A model with a cache. Only trees and beam search use `tree` and `keep`."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def prefill(self, inputs: Inputs, capacity: int) -> PyTree:
        """A cache of `capacity` slots, with the source and all but the last token of the prefix."""

    def score(
        self,
        cache: PyTree,
        tokens: Int[Array, "batch n"],
        position: Int[Array, " batch"],
        count: Int[Array, " batch"],
        last_only: bool = False,
        tree: Tree | None = None,
    ) -> tuple[Float[Array, "batch n vocab"], PyTree]:
        """Logits after each of the first `count` tokens, or after the last of those alone.

        A row's tokens start at its `position`; passing a smaller one rolls the row back. With a
        `tree`, that is only where they are stored, and no earlier slot may be unwritten.
        """

    def keep(
        self,
        cache: PyTree,
        slots: Int[Array, "batch n"],
        position: Int[Array, " batch"],
        count: Int[Array, " batch"],
    ) -> PyTree:
        """Moves the first `count` of those cache entries to `position` and on."""


class Draw(NamedTuple):
    token: Int[Array, " batch"]
    q: Float[Array, "batch vocab"]  # The distribution that the token was drawn from.
    confidence: Float[Array, " batch"]  # A guess at its chance of being accepted.


class Proposal(struct.PyTreeNode):
    """A drafter's guess at the next tokens of each row: a chain, or with `parents` a tree."""

    tokens: Int[Array, "batch n"]
    count: Int[Array, " batch"]  # How many of each row's tokens are proposed.
    # The distribution that each token was drawn from. None for tokens that were chosen without
    # randomness.
    q: Float[Array, "batch n vocab"] | None = None
    # A drafter that consults `Context.pays` gives this. Without it, the loop shortens the chain.
    confidence: Float[Array, "batch n"] | None = None
    # The earlier token that each one follows, or −1 for the committed text.
    parents: Int[Array, "batch n"] | None = None
    # `Context.target_cache`, handed back by a drafter that has written to it.
    target_cache: PyTree | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What a drafter is told at the start of a block."""

    tokens: Int[Array, "batch capacity"]  # The prefix, then the output so far.
    length: Int[Array, " batch"]  # How many of those there are.
    limit: Int[Array, " batch"]  # Tokens deeper than this are ignored; 0 for a finished row.
    gamma: int  # The length of a chain, and the depth of a tree.
    vocab_size: int
    eos: int
    key: PRNGKeyArray  # One for each row, new in each block.
    # draw(logits[batch, vocab], i, drafted=None, sharpness=1) samples the proposal's token i under
    # the user's settings. Logits processors see the first i tokens of `drafted[batch, n]`.
    # A model that is close to the target is surer than its logits say: see `sampling.confidence`.
    draw: Callable[..., Draw]
    # pays(i, reach, confidence=None): is token i worth drafting, when the product of the
    # confidences before it is `reach`? A token, once drawn, must be proposed: pass its own
    # confidence only if it was chosen without randomness.
    pays: Callable[..., Bool[Array, " batch"]]

    nodes: int = 0  # How many tokens a tree should have; 0 asks for a chain.
    # scores(logits, i, drafted=None): what `draw` takes the argmax of. It ranks a tree's branches.
    scores: Callable[..., Float[Array, "batch vocab"]] | None = None
    # The target's cache holds all committed tokens but the last. A drafter may write to later
    # slots.
    target_cache: PyTree | None = None
    # These two are given to a drafter whose `needs_states` is true. Entry i of the first is the
    # target's last hidden state after reading token i, for i < length − 1.
    hidden_states: Float[Array, "batch capacity embed"] | None = None
    encoder_output: Float[Array, "batch source embed"] | None = None
    # Like `hidden_states`: the output of each layer in the drafter's `state_layers`, in that order.
    layer_states: tuple[Float[Array, "batch capacity embed"], ...] = ()
    # The target's embedding, and its output head, which turns `hidden_states` into its logits.
    embed: Callable[[Int[Array, "..."]], Float[Array, "... embed"]] | None = None
    logits: Callable[[Float[Array, "batch ... embed"]], Float[Array, "batch ... vocab"]] | None = (
        None
    )
    forcing: Forcing | None = None  # The constraint, if any. `draw` and `scores` apply it.
    on_gpu: bool = False  # On a GPU, each turn of a loop of unknown length waits for the host.
    has_processors: bool = True  # If not, `draw` and `scores` ignore the drafted tokens.


class Drafter(Protocol):
    """Two pure functions, and four optional attributes.

    `cost` is the time to draft a token, and `block_cost` the time of any work that is done once per
    block, both in target steps. `needs_states` asks for the target's hidden states and its
    encoder's output. `state_layers` asks for the outputs of those layers too.
    """

    def init(self, inputs: Inputs, capacity: int) -> PyTree:
        """The state for a batch. Its axes are padded with zeros if a row moves to larger ones."""

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, PyTree]:
        """The next tokens after `context.tokens`, and the new state."""


def is_on_gpu(model: Model) -> bool:
    """A model that names no `platform` is taken to be on JAX's default one."""
    return (getattr(model, "platform", None) or jax.default_backend()) == "gpu"


def cost_of(drafter: Drafter | None) -> float:
    return float(getattr(drafter, "cost", 0.0))


def block_cost_of(drafter: Drafter | None) -> float:
    return float(getattr(drafter, "block_cost", 0.0))


def needs_states(drafter: Drafter | None) -> bool:
    return bool(getattr(drafter, "needs_states", False) or state_layers(drafter))


def state_layers(drafter: Drafter | None) -> tuple[int, ...]:
    layers = getattr(drafter, "state_layers", ())
    return tuple(layers) if isinstance(layers, Iterable) else (layers,)
