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

    def calibrated(
        self, cumulative_confidence: Array | float, tokens: Array | int
    ) -> Float[Array, " batch"]:
        """The chance that a run of `tokens` drafted tokens is accepted.

        `cumulative_confidence`, the product of their confidences, is calibrated to the observed
        acceptance rate. It is scaled down once per token if the draft is overconfident, and raised
        if the draft is rejected less often than it expects.
        """
        tried, accepted, confidence_sum = self.sums.T
        overconfidence_scale = (accepted + _PRIOR_TOKENS) / (confidence_sum + _PRIOR_TOKENS)
        underconfidence_exponent = (tried - accepted + 1) / (tried - confidence_sum + 1)
        return (
            cumulative_confidence ** jnp.minimum(underconfidence_exponent, 1)
            * jnp.minimum(overconfidence_scale, 1) ** tokens
        )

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
    # A pass's time rises in steps as it gets more tokens. The token that causes a step shares that
    # cost with the tokens that may follow it.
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
