"""Decodes while summing the log-probability of what is generated."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from speculative.decoding import loop
from speculative.decoding.state import State


def run(
    decoder: loop.Decoder, state: State, rescale: Callable[[Array], Array]
) -> tuple[State, Float[Array, " batch"]]:
    """Runs to the end. The probabilities are the softmax of `rescale(logits)`."""

    def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
        before, total = carry
        state, logits = loop.scored_step(decoder, before)
        slots = before.length[:, None] + jnp.arange(logits.shape[1])
        tokens = jnp.take_along_axis(state.tokens, slots, 1, mode="clip")
        log_p = jnp.take_along_axis(jax.nn.log_softmax(rescale(logits)), tokens[..., None], -1)
        return state, total + jnp.where(slots < state.length[:, None], log_p[..., 0], 0).sum(-1)

    first = (state, jnp.zeros(len(state.live), jnp.float32))
    return jax.lax.while_loop(lambda carry: carry[0].live.any(), advance, first)
