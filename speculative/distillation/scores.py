"""α and tokens per call, from a student's chance of acceptance at each held-out position."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

GAMMA = 7


class Figures(NamedTuple):
    alpha: float
    tokens_per_call: float  # At `GAMMA`.

    def __str__(self) -> str:
        return f"α {self.alpha:.3f}, {self.tokens_per_call:.2f} tokens per call"


def figures(outputs: Iterable[np.ndarray]) -> Figures:
    """An output's entry [d, i] is the chance that its token i is accepted as a block's draft d."""
    totals = np.sum([(a[0].sum(), a.shape[1], expected_calls(a)) for a in outputs], 0)
    accepted, tokens, calls = totals.tolist()
    return Figures(accepted / tokens, tokens / calls)


def expected_calls(acceptance: np.ndarray) -> float:
    """Works back from the end. A block ends at its first rejection, with the target's own token."""
    length = acceptance.shape[1]
    drafts = np.arange(GAMMA)
    padded = np.pad(np.broadcast_to(acceptance, (GAMMA, length)), ((0, 0), (0, GAMMA)))
    calls = np.zeros(length + GAMMA + 1)  # The expected calls from each token to the end.
    for first in reversed(range(length)):
        survival = np.cumprod([1, *padded[drafts, first + drafts], 0])
        calls[first] = 1 - np.diff(survival) @ calls[first + 1 :][: GAMMA + 1]
    return float(calls[0])
