"""Adaptive γ: draft another token only while its expected gain exceeds its cost.

Costs come from a model of the hardware and not from a clock, so runs repeat. The decision
never looks at the token that it is about, so the output's distribution is untouched.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from speculative import theory
from speculative.decoding.verifiers import leading

_PRIOR_ACCEPTED, _PRIOR_TRIED = 1.5, 2.0  # What is believed of a drafter before any evidence.
_MEMORY = 0.95  # Per block. As evidence fades, a drafter that was given up on is tried again.
_ROW_COST = 0.09  # Attention and sampling for `free_rows` more tokens, in target steps.
_WIDEST = 9
_DEEPEST_TREE = 4
_TREE_MARGIN = 1.05  # By default, a tree must promise this much over plain beam search.


@dataclasses.dataclass(frozen=True)
class Costs:
    """Times, in steps of the target on one token."""

    draft: float  # The paper's c.
    free_rows: float  # Tokens in one pass at which arithmetic takes as long as reading weights.
    skips_unused: bool  # Whether the kernels spend nothing on tokens that are not in use.

    def _pass(self, rows: Any) -> Any:
        load = rows / self.free_rows
        return (1 + load**4) ** 0.25 + _ROW_COST * load

    def block(self, gamma: Any, batch: Any, scored: Any) -> Any:
        """Drafting γ tokens for `batch` rows, then scoring `scored` tokens in all."""
        return gamma * self.draft * self._pass(2 * batch) + self._pass(scored)

    def widest_gamma(self, batch: int) -> int:
        """The block width to compile: 0 where even a good drafter would lose."""
        gammas = np.arange(_WIDEST + 1)
        # Unused width is free when it is skipped, so there is room for a run of easy tokens.
        alpha = 0.97 if self.skips_unused else 0.8
        times = self.block(gammas, batch, batch * (gammas + 1))
        return int(np.argmax(theory.expected_tokens(alpha, gammas) / times))

    def best_tree(
        self, batch: int, beams: int, width: int | None, gamma: int | None
    ) -> tuple[int, int]:
        """The draft's width U and γ for beam search, where the user has not fixed them."""

        def rate(tree: tuple[int, int]) -> float:
            u, depth = tree
            # The chance that a step stays inside the tree, fitted to T5-small against T5-large.
            stays = 1 - 0.55 * (beams / u) ** 1.2
            drafting = (depth + 0.5) * self.draft * self._pass(2 * batch * u) if depth else 0
            time = drafting + self._pass(batch * (beams + u * depth))
            return float(theory.expected_tokens(stays, depth)) / time / _TREE_MARGIN ** (depth > 0)

        widths = [width] if width else [beams * halves // 2 for halves in (2, 3, 4, 6, 8)]
        # Naming a width asks for a tree.
        depths = [gamma] if gamma is not None else range(bool(width), _DEEPEST_TREE + 1)
        return max(itertools.product(widths, depths), key=rate)


class Record(NamedTuple):
    """Fading sums over the drafted tokens of each row that the target has ruled on."""

    tried: Float[Array, " batch"]
    accepted: Float[Array, " batch"]
    promised: Float[Array, " batch"]  # The drafter's confidence in them.

    @classmethod
    def empty(cls, batch: int) -> "Record":
        return cls(*(jnp.zeros(batch, jnp.float32) for _ in cls._fields))

    @property
    def alpha(self) -> Array:
        return (self.accepted + _PRIOR_ACCEPTED) / (self.tried + _PRIOR_TRIED)

    @property
    def trust(self) -> Array:
        """The factor by which the drafter's confidence has to be marked down."""
        return jnp.minimum(1, (self.accepted + _PRIOR_ACCEPTED) / (self.promised + _PRIOR_ACCEPTED))

    def update(self, count: Array, accepted: Array, confidence: Array | None) -> "Record":
        tried = jnp.minimum(count, accepted + 1)
        promised = accepted
        if confidence is not None:
            ruled_on = jnp.arange(confidence.shape[1]) < tried[:, None]
            promised = jnp.where(ruled_on, confidence, 0).sum(-1)
        news = (tried, accepted, promised)
        return Record(*(_MEMORY * old + new for old, new in zip(self, news, strict=True)))


def payoff_rule(costs: Costs | None, record: Record, live: Array, gamma: int) -> Callable:
    """`Context.pays` for one block. Without costs γ is fixed, and every token is drafted."""
    if costs is None:
        return lambda i, reach, confidence=None: jnp.ones_like(live)
    alpha, trust = record.alpha, record.trust
    gammas = jnp.arange(gamma + 1.0)
    if costs.skips_unused:
        times = costs.block(gammas, live.sum(), live.sum() * (gammas + 1))
    else:
        times = costs.block(gammas, len(live), len(live) * (gamma + 1))
    tokens = (1 - alpha[:, None] ** (gammas + 1)) / (1 - alpha[:, None])
    # The time that a token takes could have earned tokens at the best steady rate instead.
    price = jnp.diff(times) * (tokens / times).max(-1, keepdims=True)

    def pays(i: Array | int, reach: Array, confidence: Array | None = None) -> Array:
        chance = alpha if confidence is None else confidence * trust
        return reach * trust**i * chance >= price[:, jnp.minimum(i, gamma - 1)]

    return pays


def paying_count(pays: Callable, record: Record, gamma: int) -> Array:
    """How many tokens to take from a drafter that reports no confidence."""
    return leading(jnp.stack([pays(i, record.alpha**i) for i in range(gamma)], -1))
