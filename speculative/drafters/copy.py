"""Drafting by copying: find the text's longest suffix earlier on, and propose what followed.

A short match is weak evidence, except where a copy is expected: at the start of the output, and
near the place where the last copy broke off, as it does at an edit. That place is found from the
text alone, so nothing has to be rolled back when a cascade's guesses are rejected.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from speculative.cost_model.passes import ModelTiming
from speculative.decoding import rows, trees
from speculative.decoding.protocols import (
    Context,
    Drafter,
    Inputs,
    Proposal,
    block_cost_of,
    cost_of,
    needs_states,
    state_layers,
)
from speculative.drafters.config import (
    DraftConfig,
    DraftEstimate,
    Fingerprints,
    Load,
    costs_against,
)
from speculative.loading.checkpoint import Checkpoint
from speculative.models.model import LoadedModel

_WINDOW = 32  # This many of the latest tokens are compared, one for each bit of a uint32.
_GAP = -1  # Not a token: nothing matches it, and a copy ends there.
# These were chosen by replaying translations, summaries, chats and corrected texts.
_HALF_SURE_MATCH = 1.5  # A match of this many tokens goes on half of the time.
_EXPECTED_WEIGHT = 3  # Where a copy is expected, a matching token counts as this many.
_UNMATCHED_WEIGHT = 0.2  # Before any token matches, such a place counts as this many tokens.
_RECENT = 16  # The last copy is sought among this many of the latest tokens.
# Among those recent tokens, 4 matches may be chance, and 8 are clearly a copy.
_CHANCE_COPY, _CLEAR_COPY = 4, 8
_MAX_SHIFT = 6  # An edit inserts or deletes fewer tokens than this.
_COVERAGE = 0.05  # This share of a translation's blocks has a copy. Summaries quote far more.


class _State(NamedTuple):
    # The source's ids are stored plus 1 and followed by a gap, so that zero padding reads as gaps.
    source: Int[Array, "batch source+1"]
    start: Int[Array, " batch"]  # Where the output begins.


class CopyDrafter(struct.PyTreeNode):
    def init(self, inputs: Inputs, capacity: int) -> _State:
        source = _masked(inputs.source, inputs.source_length)
        return _State(jnp.pad(source - _GAP, ((0, 0), (0, 1))), inputs.prefix_length)

    def propose(self, state: _State, context: Context) -> tuple[Proposal, _State]:
        return _copy(state, context)[0], state


class CopyOr(struct.PyTreeNode):
    """Copies where the match is long, and asks another drafter elsewhere."""

    other: Drafter
    long_match: int = struct.field(pytree_node=False, default=6)

    @property
    def cost(self) -> float:
        return cost_of(self.other)

    @property
    def block_cost(self) -> float:
        return block_cost_of(self.other)

    @property
    def needs_states(self) -> bool:
        return needs_states(self.other)

    @property
    def state_layers(self) -> tuple[int, ...]:
        return state_layers(self.other)

    def init(self, inputs: Inputs, capacity: int) -> tuple[_State, PyTree]:
        return CopyDrafter().init(inputs, capacity), self.other.init(inputs, capacity)

    def propose(self, state: tuple[_State, PyTree], context: Context) -> tuple[Proposal, PyTree]:
        own_state, other_state = state
        copied, matched = _copy(own_state, context)
        copies = (matched >= self.long_match) & (copied.count > 0)
        elsewhere = dataclasses.replace(context, limit=jnp.where(copies, 0, context.limit))
        asked, other_state = self.other.propose(other_state, elsewhere)

        cache = asked.target_cache
        asked = asked.replace(target_cache=None)
        merged = rows.select(copies, _shaped_like(asked, copied, context.vocab_size), asked)
        return merged.replace(target_cache=cache), (own_state, other_state)


def _shaped_like(other: Proposal, chain: Proposal, vocab: int) -> Proposal:
    """The chain, with the other's width and optional fields."""
    width = other.tokens.shape[1]
    origin = jnp.zeros_like(chain.count)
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


def _copy(state: _State, context: Context) -> tuple[Proposal, Float[Array, " batch"]]:
    """The copied tokens, and the length of each row's match, doubled where a copy is expected."""
    source_width = state.source.shape[1]
    text = jnp.hstack([state.source + _GAP, _masked(context.tokens, context.length)])
    end = source_width + context.length
    places = jnp.arange(text.shape[1])
    # Ties go to the latest place in the output, then the earliest in the source, whose opening
    # is what summaries quote.
    preference = jnp.where(places < source_width, -places, places)

    def best(scores: Array) -> Array:
        is_best = scores == scores.max(-1, keepdims=True)
        return jnp.where(is_best, preference, -len(places)).argmax(-1)

    matched, earlier = _compare(text, end)
    # Where the last copy would be by now, had its edit neither inserted nor deleted.
    shift = jnp.abs(places - best(earlier)[:, None])
    clarity = (earlier.max(-1, keepdims=True) - _CHANCE_COPY) / (_CLEAR_COPY - _CHANCE_COPY)
    expected = jnp.clip(clarity, 0, 1) * jnp.maximum(0, 1 - shift / _MAX_SHIFT)
    written = jnp.minimum(context.length - state.start, _WINDOW)[:, None]
    is_all_copied = jnp.where(written > 0, matched >= written, (places == 0) & (source_width > 1))
    expected = jnp.where(is_all_copied, 1, expected)

    place = best(jnp.where(text != _GAP, _evidence(matched, expected), 0))
    tokens = rows.read(jnp.pad(text, ((0, 0), (0, 1)), constant_values=_GAP), place, context.gamma)
    matched = rows.take(matched, place)
    expected = rows.take(expected, place)
    return _paying(tokens, matched, expected, context), matched * (1 + expected)


def _compare(
    text: Int[Array, "batch size"], end: Int[Array, " batch"]
) -> tuple[Int[Array, "batch size"], Int[Array, "batch size"]]:
    """Lines the text's last tokens up with those before each place.

    Gives how many match without a break, and how many recent ones match before that break.
    """
    padded = jnp.pad(text, ((0, 0), (_WINDOW, 0)), constant_values=_GAP)
    latest = rows.read(padded, end, _WINDOW)
    latest = jnp.where(latest == _GAP, _GAP - 1, latest)
    equal = jnp.zeros(text.shape, jnp.uint32)  # A bit for each token. The latest is the highest.
    for i in range(_WINDOW):
        equal |= (padded[:, i : i + text.shape[1]] == latest[:, i, None]).astype(jnp.uint32) << i
    matched = jax.lax.clz(~equal).astype(jnp.int32)
    recent = jax.lax.population_count(equal >> (_WINDOW - _RECENT)).astype(jnp.int32)
    return matched, recent - jnp.minimum(matched, _RECENT)


def _evidence(matched: Array, expected: Array) -> Array:
    """The length of a match that would be as convincing where no copy is expected."""
    bonus = jnp.where(matched > 0, (_EXPECTED_WEIGHT - 1) * matched, _UNMATCHED_WEIGHT)
    return matched + expected * bonus


def _paying(tokens: Array, matched: Array, expected: Array, context: Context) -> Proposal:
    """Proposes the tokens that are worth verifying. Each one's confidence supposes that those
    before it were right, and so matched too."""
    evidence = _evidence(matched[:, None] + jnp.arange(context.gamma), expected[:, None])
    confidence = evidence / (evidence + _HALF_SURE_MATCH)
    cumulative = rows.exclusive_cumprod(confidence)
    pays = jax.vmap(context.pays, (0, 1, 1), 1)(jnp.arange(context.gamma), cumulative, confidence)
    count = rows.leading(pays & (tokens != _GAP) & (evidence > 0))
    return Proposal(tokens, jnp.minimum(count, context.limit), None, confidence)


class CopyDraftConfig(DraftConfig):
    name = "copy"

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        return DraftEstimate(costs_against(target, 0.0), coverage=_COVERAGE)

    def build(self, target: LoadedModel, load: Load) -> CopyDrafter:
        return CopyDrafter()


class CopyOrDraftConfig(DraftConfig):
    """The draft `OTHER+copy`."""

    def __init__(self, other: DraftConfig) -> None:
        self.name = f"{other.name}+copy"
        self.other = other
        self.shares_cache = other.shares_cache

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        return self.other.checkpoints

    def fingerprints(self) -> Fingerprints:
        return self.other.fingerprints()

    @property
    def beam_draft(self) -> DraftConfig | None:
        return self.other.beam_draft

    @property
    def proposes_trees(self) -> bool:
        return self.other.proposes_trees

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        return self.other.estimate(target)

    def with_measured_costs(self, drafter: Drafter, target: ModelTiming) -> CopyOr:
        assert isinstance(drafter, CopyOr)
        return drafter.replace(other=self.other.with_measured_costs(drafter.other, target))

    def build(self, target: LoadedModel, load: Load) -> CopyOr:
        return CopyOr(self.other.build(target, load))
