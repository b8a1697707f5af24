"""α as the paper measures it: the mean of Σ min(p, q) along text that the target generates."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from speculative.decoding import loop
from speculative.decoding.protocols import Drafter, Inputs
from speculative.decoding.state import State


class Panel(struct.PyTreeNode):
    """Drafters that are all measured along one decode of the target."""

    members: tuple[Drafter, ...]

    def init(self, inputs: Inputs, capacity: int) -> list[Any]:
        return [member.init(inputs, capacity) for member in self.members]


def overlap(
    decoder: loop.Decoder, state: State, leniences: Float[Array, " leniences"]
) -> tuple[Float[Array, "batch members leniences"], Int[Array, " batch"]]:
    """The sums over positions, and their number. The decoder has a `Panel` and γ = 1."""
    panel: Any = decoder.drafter

    def acceptable(logits: Array) -> Float[Array, "batch leniences vocab"]:
        """How much of a draft's probability of each token would be accepted (A.5)."""
        p, lenience = decoder.sampling.distribution(logits)[:, None], leniences[:, None]
        if not decoder.sampling.greedy:
            return p / lenience
        behind = logits - logits.max(-1, keepdims=True)
        return jnp.where(lenience < 1, behind[:, None] >= jnp.log(lenience), p)

    def advance(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, total, positions = carry
        nothing = loop.no_draft(state)
        logits, target_state = loop.score(decoder, state, nothing)
        most, sums, drafter_states = acceptable(logits[:, 0]), [], []
        for member, own in zip(panel.members, state.drafter, strict=True):
            draft, own = loop.propose(decoder.replace(drafter=member), state.replace(drafter=own))
            sums.append(jnp.minimum(most, loop.draft_distributions(draft, most.shape[-1])).sum(-1))
            drafter_states.append(own)
        # Nothing is drafted for the last position under the length limit.
        counted = state.live & (state.length + 1 < state.end)
        total += jnp.where(counted[:, None, None], jnp.stack(sums, 1), 0)
        n, token = loop.verify(decoder, state, nothing, logits)
        state = state.replace(target=target_state, drafter=drafter_states)
        return loop.commit(state, nothing, n, token, decoder.eos), total, positions + counted

    total = jnp.zeros((len(state.live), len(panel.members), len(leniences)), jnp.float32)
    first = (state, total, jnp.zeros_like(state.length))
    return jax.lax.while_loop(lambda carry: carry[0].live.any(), advance, first)[1:]
