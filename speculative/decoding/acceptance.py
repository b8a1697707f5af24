"""α as the paper measures it: the mean of Σ min(p, q) along text that the target generates."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from speculative.decoding import loop
from speculative.decoding.state import State


def overlap(decoder: loop.Decoder, state: State) -> tuple[Array, Array]:
    """The sum over positions, and their number. The decoder has γ = 1; no draft is ever kept."""

    def advance(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, total, positions = carry
        draft, drafter_state = loop.propose(decoder, state)
        nothing = loop.no_draft(state)
        logits, target_state = loop.score(decoder, state, nothing)
        p = decoder.sampling.distribution(logits[:, 0])
        q = loop.draft_distributions(draft, p.shape[-1])[:, 0]
        # Nothing is drafted for the last position under the length limit.
        counted = state.live & (state.length + 1 < state.end)
        total += jnp.where(counted, jnp.minimum(p, q).sum(-1), 0).sum()
        n, token = loop.verify(decoder, state, nothing, logits)
        state = state.replace(target=target_state, drafter=drafter_state)
        return loop.commit(state, nothing, n, token, decoder.eos), total, positions + counted.sum()

    first = (state, jnp.float32(0), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[0].live.any(), advance, first)[1:]
