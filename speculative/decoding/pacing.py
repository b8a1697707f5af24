"""Adaptive γ: draft another token only while its expected gain exceeds its cost.

The decision never looks at the token that it is about, so the output's distribution is untouched.
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from speculative.decoding import rows
from speculative.decoding.costs import Costs

Pays: TypeAlias = Callable[..., Bool[Array, " batch"]]  # See `Context.pays`.

_PRIOR_TOKENS = 2.0  # The prior acceptance rate counts as this many observed tokens.
_DECAY = 0.95  # Per block. As evidence fades, a drafter that was given up on is tried again.


class AcceptanceStats(NamedTuple):
    """Decaying sums over each row's drafted tokens that the target accepted or rejected."""

    # The tokens tried, those accepted, and their confidences. As one array they take one kernel.
    sums: Float[Array, "batch 3"]

    @classmethod
    def empty(cls, batch: int) -> Self:
        return cls(jnp.zeros((batch, 3), jnp.float32))

    def alpha(self, expected: float) -> Float[Array, " batch"]:
        tried, accepted, _ = self.sums.T
        return (accepted + _PRIOR_TOKENS * expected) / (tried + _PRIOR_TOKENS)

    def calibrated(self, reach: Array | float, tokens: Array | int) -> Float[Array, " batch"]:
        """The chance that so many tokens are accepted, if their confidences multiply to `reach`.

        It calibrates the draft's confidence to the observed acceptance rate: down for each token if
        the draft is overconfident, and up if it doubts more than it is rejected.
        """
        tried, accepted, confidence_sum = self.sums.T
        markdown = (accepted + _PRIOR_TOKENS) / (confidence_sum + _PRIOR_TOKENS)
        doubt = (tried - accepted + 1) / (tried - confidence_sum + 1)
        return reach ** jnp.minimum(doubt, 1) * jnp.minimum(markdown, 1) ** tokens

    def update(self, tried: Array, accepted: Array, confidence: Array | None) -> "AcceptanceStats":
        confidence_sum = accepted
        if confidence is not None:
            verified = rows.first(tried, confidence.shape[1])
            confidence_sum = jnp.where(verified, jnp.nan_to_num(confidence), 0).sum(-1)
        return AcceptanceStats(_DECAY * self.sums + jnp.stack([tried, accepted, confidence_sum], 1))


def payoff_rule(costs: Costs | None, stats: AcceptanceStats, live: Array, gamma: int) -> Pays:
    """`Context.pays` for one block. Without costs γ is fixed, and every token is drafted."""
    if costs is None:
        return lambda i, reach, confidence=None: jnp.ones_like(live)
    alpha = stats.alpha(costs.alpha)
    gammas = jnp.arange(gamma + 1.0)
    times = costs.chain_block(gammas, live.sum() if costs.skips_unused else len(live), gamma)
    tokens = (alpha[:, None] ** gammas).cumsum(-1)
    # Timed passes rise in steps. A token that climbs one shares it with those that may follow.
    followers = np.arange(gamma) - np.arange(gamma)[:, None]
    shared = (times[1:] - times[:-1, None]) / tokens[:, np.maximum(followers, 0)]
    seconds = jnp.where(followers >= 0, shared, jnp.inf).min(-1, initial=jnp.inf)
    # The time that a token takes could have earned tokens at the best steady rate instead.
    prices = seconds * (tokens / times).max(-1, keepdims=True)

    def pays(i: Array | int, reach: Array, confidence: Array | None = None) -> Array:
        if confidence is None:
            chance = stats.calibrated(reach, i) * alpha
        else:
            chance = stats.calibrated(reach * confidence, i + 1)
        return chance >= rows.take(prices, jnp.broadcast_to(i, live.shape))

    return pays


def paying_count(pays: Pays, alpha: Array, gamma: int) -> Int[Array, " batch"]:
    """How many tokens to take from a drafter that reports no confidence."""
    return rows.leading(jax.vmap(lambda i: pays(i, alpha**i), out_axes=1)(jnp.arange(gamma)))
