"""Verifiers: from one row's draft x, p and q, how many tokens stay and what the next is drawn from.

x has γ entries and u as many uniforms; p and q have γ + 1 rows. Past the draft's end x is −1
and q is zero, which reads as a token that is always rejected and leaves p itself to draw from.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.decoding.rows import leading

Verdict: TypeAlias = tuple[Int[Array, ""], Float[Array, " vocab"]]
Verifier: TypeAlias = Callable[..., Verdict]


def _at(distributions: Array, x: Array) -> Array:
    return jnp.where(x >= 0, distributions[jnp.arange(len(x)), x], 0)


def _residual(p: Array, q: Array) -> Array:
    """max(0, p − q), unnormalized; p where rounding has left nothing."""
    residual = jnp.maximum(p - q, 0)
    return jnp.where(residual.sum() > 0, residual, p)


def token(x: Array, p: Array, q: Array, u: Array, lenience: Array | float = 1.0) -> Verdict:
    """Algorithm 1: accept x with probability min(1, p / q), or p / (l q) when lenient (A.5)."""
    n = leading(u * lenience * _at(q, x) < _at(p, x))
    return n, _residual(p[n], q[n])


def block(x: Array, p: Array, q: Array, u: Array) -> Verdict:
    """Block verification (arXiv 2403.10444): keep the longest prefix that passes its own test.

    w_i = min(1, w_{i−1} p(x_i) / q(x_i)), S_i = Σ max(0, w_i p_i − q_i), and a prefix of i tokens
    passes with probability S_i / (S_i + 1 − w_i).
    """
    weights = [jnp.ones((), p.dtype)]
    for p_x, q_x in zip(_at(p, x), _at(q, x), strict=True):
        weights.append(jnp.where(q_x > 0, jnp.minimum(1, weights[-1] * p_x / q_x), 0))
    w = jnp.stack(weights)
    s = jnp.maximum(w[:, None] * p - q, 0).sum(-1)
    h = jnp.where(w == 1, 1, s / (s + 1 - w))
    n = jnp.where(u < h[1:], jnp.arange(1, len(w), dtype=jnp.int32), 0).max(initial=0)
    return n, _residual(w[n] * p[n], q[n])


def rejection(x: Array, p: Array, q: Array, u: Array) -> Verdict:
    """Rejection sampling (A.2): accept with probability p / (M q), for M = max p / q."""
    m = jnp.where(p > 0, p / q, 0).max(-1)[:-1]
    n = leading(u * m * _at(q, x) < _at(p, x))
    return n, p[n]


# `coupled` needs neither p nor q, only the target's own samples: see `verifying.py`.
BY_NAME: dict[str, Verifier | None] = {
    "coupled": None,
    "token": token,
    "block": block,
    "rejection": rejection,
}
