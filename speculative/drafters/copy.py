"""Drafting by copying: find the text's longest suffix earlier on, and propose what followed."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int, PyTree

from speculative.decoding import rows, trees
from speculative.decoding.protocols import Context, Drafter, Inputs, Proposal, cost_of, needs_states
from speculative.drafters.config import DraftConfig, DraftEstimate, Load, costs_against
from speculative.loading.checkpoint import Checkpoint
from speculative.models.model import LoadedModel
from speculative.timing import ModelTiming

_LONGEST_MATCH = 16
_GAP = -1  # Not a token: nothing matches it, and a copy ends there.
_HALF_SURE_MATCH = 1.5  # A match of this many tokens goes on half of the time.
_COVERAGE = 0.05  # Of the blocks of a translation. Summaries quote far more.


class CopyDrafter(struct.PyTreeNode):
    def init(self, inputs: Inputs, capacity: int) -> Int[Array, "batch source+1"]:
        """The source and a gap, less `_GAP`, so that padding it with zeros adds gaps."""
        return jnp.pad(_masked(inputs.source, inputs.source_length) - _GAP, ((0, 0), (0, 1)))

    def propose(self, state: Array, context: Context) -> tuple[Proposal, Array]:
        return _copy(state + _GAP, context)[0], state


class CopyOr(struct.PyTreeNode):
    """Copies where the match is long, and asks another drafter elsewhere."""

    other: Drafter
    long_match: int = struct.field(pytree_node=False, default=6)

    @property
    def cost(self) -> float:
        return cost_of(self.other)

    @property
    def needs_states(self) -> bool:
        return needs_states(self.other)

    def init(self, inputs: Inputs, capacity: int) -> tuple[Array, PyTree]:
        return CopyDrafter().init(inputs, capacity), self.other.init(inputs, capacity)

    def propose(self, state: tuple[Array, PyTree], context: Context) -> tuple[Proposal, PyTree]:
        source, other_state = state
        copied, matched = _copy(source + _GAP, context)
        copies = (matched >= self.long_match) & (copied.count > 0)
        elsewhere = dataclasses.replace(context, limit=jnp.where(copies, 0, context.limit))
        asked, other_state = self.other.propose(other_state, elsewhere)

        cache, asked = asked.target_cache, asked.replace(target_cache=None)
        merged = rows.select(copies, _shaped_like(asked, copied, context.vocab_size), asked)
        return merged.replace(target_cache=cache), (source, other_state)


def _shaped_like(other: Proposal, chain: Proposal, vocab: int) -> Proposal:
    """The chain, with the other's width and optional fields."""
    width, origin = other.tokens.shape[1], jnp.zeros_like(chain.count)
    chain = Proposal(
        rows.read(chain.tokens, origin, width),
        jnp.minimum(chain.count, width),
        confidence=None if other.confidence is None else rows.read(chain.confidence, origin, width),  # type: ignore[arg-type]
    )
    return chain.replace(
        q=None if other.q is None else jax.nn.one_hot(chain.tokens, vocab, dtype=jnp.float32),
        parents=None if other.parents is None else trees.parents_of(chain),
    )


def _masked(tokens: Array, length: Array) -> Array:
    return jnp.where(rows.first(length, tokens.shape[1]), tokens, _GAP)


def _copy(source: Array, context: Context) -> tuple[Proposal, Array]:
    """Also gives the length of each row's match."""
    matched, tokens = _longest_match(source, context)
    lengths = matched[:, None] + jnp.arange(context.gamma, dtype=jnp.float32)
    confidence = lengths / (lengths + _HALF_SURE_MATCH)
    reach = jnp.pad(confidence.cumprod(-1), ((0, 0), (1, 0)), constant_values=1)[:, :-1]
    pays = jax.vmap(context.pays, (0, 1, 1), 1)(jnp.arange(context.gamma), reach, confidence)
    count = rows.leading(pays & (tokens != _GAP) & (matched[:, None] > 0))
    return Proposal(tokens, jnp.minimum(count, context.limit), None, confidence), matched


def _longest_match(source: Array, context: Context) -> tuple[Array, Array]:
    """For each row, the length of the best match and the γ tokens after it."""
    text = jnp.hstack([source, _masked(context.tokens, context.length)])
    text = jnp.pad(text, ((0, 0), (_LONGEST_MATCH, context.gamma)), constant_values=_GAP)
    size = text.shape[1] - _LONGEST_MATCH - context.gamma

    # Candidate j would continue with text[_LONGEST_MATCH + j].
    suffix = rows.read(text, source.shape[1] + context.length, _LONGEST_MATCH)
    is_matching = text[:, _LONGEST_MATCH:][:, :size] != _GAP
    matched = jnp.zeros(is_matching.shape, jnp.int32)
    for i in reversed(range(_LONGEST_MATCH)):
        is_matching &= (text[:, i : i + size] == suffix[:, i, None]) & (suffix[:, i, None] != _GAP)
        matched += is_matching

    # Ties go to the latest place in the output, then the earliest in the source, whose opening
    # is what summaries quote.
    order = jnp.arange(size)
    best = jnp.argmax(matched * 2 * size + jnp.where(order < source.shape[1], -order, order), -1)
    return matched.max(-1), rows.read(text, _LONGEST_MATCH + best, context.gamma)


class CopyDraftConfig(DraftConfig):
    name = "copy"

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        return DraftEstimate(costs_against(target, 0.0), coverage=_COVERAGE)

    def build(self, target: LoadedModel, load: Load) -> CopyDrafter:
        return CopyDrafter()


class CopyOrDraftConfig(DraftConfig):
    """`OTHER+copy`."""

    def __init__(self, other: DraftConfig) -> None:
        self.name, self.other, self.shares_cache = f"{other.name}+copy", other, other.shares_cache

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        return self.other.checkpoints

    @property
    def beam_draft(self) -> DraftConfig | None:
        return self.other.beam_draft

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        return self.other.estimate(target)

    def build(self, target: LoadedModel, load: Load) -> CopyOr:
        return CopyOr(self.other.build(target, load))
