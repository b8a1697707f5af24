"""The loop that is shared by drafters that predict one token at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from speculative.decoding.protocols import Context, Proposal

# (state, i, previous token[batch], active[batch]) -> (logits for token i, state)
Predict = Callable[[Any, Array, Array, Array], tuple[Array, Any]]

STEP_OVERHEAD = 0.01  # A step's sampling and bookkeeping, in target steps.


def tokens_at(context: Context, position: Array, width: int = 1) -> Array:
    """`width` committed tokens of each row, from its `position` on."""
    slots = position[:, None] + jnp.arange(width)
    return jnp.take_along_axis(context.tokens, slots, 1, mode="clip")


def wants_first(context: Context) -> Array:
    """The rows that will draft at least one token."""
    return (context.limit > 0) & context.pays(0, 1.0)


def draft_stepwise(context: Context, predict: Predict, state: Any) -> tuple[Proposal, Any]:
    """Draws tokens until each row meets its limit, an EOS, or a token that would not pay."""
    batch, gamma = len(context.length), context.gamma

    def draw_next(carry: tuple) -> tuple:
        i, previous, active, reach, draft, state = carry
        logits, state = predict(state, i, previous, active)
        token, q, confidence = context.draw(logits, i)
        draft = Proposal(
            draft.tokens.at[:, i].set(token),
            draft.count + active,
            draft.q.at[:, i].set(q),
            draft.confidence.at[:, i].set(confidence),
        )
        reach *= confidence
        active &= (i + 1 < context.limit) & (token != context.eos) & context.pays(i + 1, reach)
        return i + 1, token, active, reach, draft, state

    empty = Proposal(
        jnp.zeros((batch, gamma), jnp.int32),
        jnp.zeros(batch, jnp.int32),
        jnp.zeros((batch, gamma, context.vocab_size), jnp.float32),
        jnp.zeros((batch, gamma), jnp.float32),
    )
    last = tokens_at(context, context.length - 1)[:, 0]
    first = (jnp.int32(0), last, wants_first(context), jnp.ones(batch, jnp.float32), empty, state)
    *_, draft, state = jax.lax.while_loop(lambda carry: carry[2].any(), draw_next, first)
    return draft, state
