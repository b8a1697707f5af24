"""The loop that is shared by drafters that predict one token at a time."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from speculative.decoding import rows
from speculative.decoding.protocols import Context, Draw, Proposal

S = TypeVar("S")

STEP_OVERHEAD = 0.01  # A step's sampling and bookkeeping, in target steps.


class Chain(NamedTuple):
    """A proposal as it grows."""

    tokens: Int[Array, "batch gamma"]
    count: Int[Array, " batch"]  # type: ignore[assignment]
    q: Float[Array, "batch gamma vocab"]
    confidence: Float[Array, "batch gamma"]
    cumulative_confidence: Float[Array, " batch"]  # The product of the confidences.

    @classmethod
    def empty(cls, context: Context) -> Self:
        batch = len(context.length)
        gamma = context.gamma
        return cls(
            jnp.zeros((batch, gamma), jnp.int32),
            jnp.zeros(batch, jnp.int32),
            jnp.zeros((batch, gamma, context.vocab_size), jnp.float32),
            jnp.zeros((batch, gamma), jnp.float32),
            jnp.ones(batch, jnp.float32),
        )

    def append(self, drawn: Draw, active: Bool[Array, " batch"]) -> "Chain":
        return self.extend(Draw(*(array[:, None] for array in drawn)), active)

    def extend(self, drawn: Draw, count: Int[Array, " batch"]) -> "Chain":
        """Appends the first `count` of several draws, which lie along the second axis."""

        def put(array: Array, values: Array) -> Array:
            return rows.write(array, self.count, values, count)

        is_added = rows.first(count, drawn.token.shape[1])
        return Chain(
            put(self.tokens, drawn.token),
            self.count + count,
            put(self.q, drawn.q),
            put(self.confidence, drawn.confidence),
            self.cumulative_confidence * jnp.where(is_added, drawn.confidence, 1).prod(-1),
        )

    def last(self, context: Context) -> Int[Array, " batch"]:
        """The latest token, drafted or committed."""
        committed = rows.take(context.tokens, context.length - 1)
        return jnp.where(self.count > 0, rows.take(self.tokens, self.count - 1), committed)

    def has_room(self, context: Context) -> Bool[Array, " batch"]:
        has_ended = (self.count > 0) & (self.last(context) == context.eos)
        return (self.count < context.limit) & ~has_ended

    def wants_more(self, context: Context) -> Bool[Array, " batch"]:
        return self.has_room(context) & context.pays(self.count, self.cumulative_confidence)

    def proposal(self) -> Proposal:
        return Proposal(self.tokens, self.count, self.q, self.confidence)


def wants_first(context: Context) -> Bool[Array, " batch"]:
    """The rows that will draft at least one token."""
    return (context.limit > 0) & context.pays(0, 1.0)


def draft_stepwise(
    context: Context,
    predict: Callable[[S, Chain, Array], tuple[Array, S]],
    state: S,
    sharpness: float = 1.0,
    is_cheap: bool = False,
) -> tuple[Proposal, S]:
    """Draws tokens until each row meets its limit, an EOS, or a token that would not pay.

    `predict(state, chain, active)` gives the logits of the token after the chain, and the state.
    If it `is_cheap`, a GPU runs all γ turns, and need not ask the host whether to go on.
    """

    def draw_next(carry: tuple[Chain, Array, S]) -> tuple[Chain, Array, S]:
        chain, active, state = carry
        logits, state = predict(state, chain, active)
        chain = chain.append(context.draw(logits, chain.count, chain.tokens, sharpness), active)
        return chain, active & chain.wants_more(context), state

    first = (Chain.empty(context), wants_first(context), state)
    if is_cheap and context.on_gpu:
        chain, _, state = jax.lax.fori_loop(0, context.gamma, lambda _, c: draw_next(c), first)
    else:
        chain, _, state = jax.lax.while_loop(lambda carry: carry[1].any(), draw_next, first)
    return chain.proposal(), state
