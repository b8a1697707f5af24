"""Where unused slots cost as much as others, a draft that does badly gets fewer, or none."""

from typing import Any

import numpy as np

from speculative import theory
from speculative.decoding.loop import UNLIMITED, Decoder

_TRIAL_BLOCKS = 16  # The evidence on which a draft is judged.
_FIRST_REST_BLOCKS = 64  # Before it is tried again. Each further failure doubles the rest.
_LEAST_GAIN = 1.1  # That a narrower block must promise, to be worth compiling.


class Narrowing:
    """Judges a batch's draft by its latest blocks, since the next inputs may suit it better."""

    def __init__(self, decoder: Any) -> None:
        costs = decoder.costs if isinstance(decoder, Decoder) and not decoder.nodes else None
        self._applies = costs is not None and not costs.skips_unused and decoder.gamma > 0
        self.blocks_until_review = _TRIAL_BLOCKS if self._applies else UNLIMITED
        self._rest, self._tokens, self._calls = _FIRST_REST_BLOCKS, 0.0, 0.0

    def review(self, decoder: Any, rows: int, blocks: int, tokens: float, calls: float) -> Any:
        """The decoder to go on with, after so many more blocks. The other two counts are totals."""
        if not self._applies:
            return decoder
        self.blocks_until_review -= blocks
        if self.blocks_until_review > 0:
            return decoder
        tokens_per_call = (tokens - self._tokens) / (calls - self._calls)
        self._tokens, self._calls, self.blocks_until_review = tokens, calls, _TRIAL_BLOCKS
        if not decoder.gamma:
            return decoder.replace(gamma=decoder.costs.widest_gamma(rows))
        gamma = _best_gamma(decoder, rows, tokens_per_call)
        if not gamma:
            self.blocks_until_review, self._rest = self._rest, 2 * self._rest
        return decoder.replace(gamma=gamma)


def _best_gamma(decoder: Decoder, rows: int, tokens_per_call: float) -> int:
    assert decoder.costs is not None
    alphas = np.linspace(0, 1, 101)
    alpha = float(np.interp(tokens_per_call, theory.expected_tokens(alphas, decoder.gamma), alphas))
    gammas = np.array([0, decoder.gamma // 2, decoder.gamma])
    seconds = decoder.costs.seconds_per_token(gammas, rows, alpha)
    is_worth_it = seconds[-1] >= _LEAST_GAIN * seconds.min()
    return int(gammas[seconds.argmin()]) if is_worth_it else decoder.gamma
