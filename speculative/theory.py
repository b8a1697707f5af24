"""The paper's formulas (§3), for numbers or NumPy arrays.

α is the acceptance rate, γ the number of drafted tokens, and c the cost of a draft step as a
share of a target step.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "acceptance_rate", "divergence", "expected_tokens", "operations", "optimal_gamma",
    "oracle_tokens", "speedup",
]  # fmt: skip

Numbers = NDArray[np.float64] | np.float64


def acceptance_rate(p: ArrayLike, q: ArrayLike) -> Numbers:
    """α = Σ min(p, q), over the last axis."""
    return np.minimum(p, q).sum(-1, dtype=np.float64)


def divergence(p: ArrayLike, q: ArrayLike) -> Numbers:
    """D_LK = 1 − Σ min(p, q)."""
    return 1 - acceptance_rate(p, q)


def expected_tokens(alpha: ArrayLike, gamma: ArrayLike) -> Numbers:
    """Tokens per block: (1 − α^(γ+1)) / (1 − α), which is γ + 1 at α = 1."""
    rate = np.asarray(alpha, float)
    most = np.add(gamma, 1)
    with np.errstate(invalid="ignore"):
        return np.where(rate == 1, most, (1 - rate**most) / (1 - rate))[()]


def speedup(alpha: ArrayLike, gamma: ArrayLike, c: ArrayLike = 0, v: ArrayLike = 1) -> Numbers:
    """Tokens per block over γc + v. Scoring γ + 1 tokens costs v steps; the paper takes v = 1."""
    return expected_tokens(alpha, gamma) / (np.multiply(gamma, c) + np.asarray(v, float))


def operations(alpha: ArrayLike, gamma: ArrayLike, c_hat: ArrayLike = 0) -> Numbers:
    """The factor by which arithmetic grows: (γĉ + γ + 1) over tokens per block."""
    return (np.multiply(gamma, np.add(c_hat, 1)) + 1) / expected_tokens(alpha, gamma)


def optimal_gamma(
    alpha: ArrayLike, c: ArrayLike, max_gamma: int = 64
) -> NDArray[np.intp] | np.intp:
    """The smallest γ up to `max_gamma` with the greatest speed-up; 0 when drafting loses."""
    gammas = np.arange(max_gamma + 1)
    return speedup(np.expand_dims(alpha, -1), gammas, np.expand_dims(c, -1)).argmax(-1)


def oracle_tokens(alpha: ArrayLike) -> Numbers:
    """Tokens per block when an oracle picks γ: 1 / (1 − α)."""
    with np.errstate(divide="ignore"):
        return 1 / (1 - np.asarray(alpha, float))
