"""Drafting by copying: find the text's longest suffix earlier on, and propose what followed."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from speculative.decoding.protocols import Context, Drafter, Inputs, Proposal
from speculative.decoding.verifiers import leading

_LONGEST_MATCH = 16
_GAP = -1  # Not a token: nothing matches it, and a copy ends there.


def _mask(tokens: Array, length: Array) -> Array:
    return jnp.where(jnp.arange(tokens.shape[1]) < length[:, None], tokens, _GAP)


def _confidence(matched: Array) -> Array:
    """The chance that a match of this many tokens goes on for one more."""
    return matched / (matched + 1.5)


def _longest_match(source: Array, context: Context) -> tuple[Array, Array]:
    """For each row, the length of the best match and the γ tokens after it."""
    text = jnp.hstack([source, _mask(context.tokens, context.length)])
    text = jnp.pad(text, ((0, 0), (_LONGEST_MATCH, context.gamma)), constant_values=_GAP)
    size = text.shape[1] - _LONGEST_MATCH - context.gamma

    # Candidate j would continue with text[_LONGEST_MATCH + j].
    backwards = jnp.arange(1, _LONGEST_MATCH + 1)
    candidates = _LONGEST_MATCH + jnp.arange(size)
    suffix_end = _LONGEST_MATCH + source.shape[1] + context.length
    suffix = jnp.take_along_axis(text, suffix_end[:, None] - backwards, 1)[:, None]
    matched = leading((text[:, candidates[:, None] - backwards] == suffix) & (suffix != _GAP))
    matched = jnp.where(text[:, candidates] == _GAP, 0, matched)

    # Ties go to the latest place in the output, then the earliest in the source, whose opening
    # is what summaries quote.
    order = jnp.arange(size)
    best = jnp.argmax(matched * 2 * size + jnp.where(order < source.shape[1], -order, order), -1)
    following = candidates[best][:, None] + jnp.arange(context.gamma)
    return matched.max(-1), jnp.take_along_axis(text, following, 1)


def _copy(source: Array, context: Context) -> tuple[Proposal, Array]:
    matched, tokens = _longest_match(source, context)
    confidence = _confidence(matched[:, None] + jnp.arange(context.gamma, dtype=jnp.float32))
    reach = jnp.pad(confidence.cumprod(-1), ((0, 0), (1, 0)), constant_values=1)
    pays = jax.vmap(context.pays, (0, 1, 1), 1)(
        jnp.arange(context.gamma), reach[:, :-1], confidence
    )
    count = leading(pays & (tokens != _GAP) & (matched[:, None] > 0))
    return Proposal(tokens, count, None, confidence), matched


class CopyDrafter(struct.PyTreeNode):
    def init(self, inputs: Inputs, capacity: int) -> Array:
        source = _mask(inputs.source, inputs.source_length)
        return jnp.pad(source, ((0, 0), (0, 1)), constant_values=_GAP)

    def propose(self, state: Array, context: Context) -> tuple[Proposal, Array]:
        return _copy(state, context)[0], state


class CopyOr(struct.PyTreeNode):
    """Copies where the match is long, and asks another drafter elsewhere."""

    other: Drafter
    long_match: int = struct.field(pytree_node=False, default=6)

    @property
    def cost(self) -> float:
        return getattr(self.other, "cost", 0.0)

    @property
    def tree_model(self) -> Any:
        return getattr(self.other, "tree_model", None)

    def init(self, inputs: Inputs, capacity: int) -> tuple[Array, Any]:
        return CopyDrafter().init(inputs, capacity), self.other.init(inputs, capacity)

    def propose(self, state: tuple[Array, Any], context: Context) -> tuple[Proposal, Any]:
        source, other_state = state
        copied, matched = _copy(source, context)
        copies = (matched >= self.long_match) & (copied.count > 0)
        elsewhere = dataclasses.replace(context, limit=jnp.where(copies, 0, context.limit))
        asked, other_state = self.other.propose(other_state, elsewhere)

        def by_row(copy: Array, other: Array) -> Array:
            return jnp.where(jnp.expand_dims(copies, range(1, copy.ndim)), copy, other)

        q = jax.nn.one_hot(copied.tokens, context.vocab_size, dtype=jnp.float32)
        return jax.tree.map(by_row, copied.replace(q=q), asked), (source, other_state)
