"""What a block is expected to cost and to yield, from which its shape is chosen."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from speculative import theory

Number: TypeAlias = Any  # A Python number, or an array of NumPy's or of JAX's.

DEFAULT_ALPHA = 0.75  # The paper measured this for translation with T5-small.
# `auto` chooses among these chain lengths. They are few, since each needs its own program.
GAMMAS = (1, 2, 3, 4, 5, 7, 11, 15, 23, 31, 47, 64)
# Where unused slots are nearly free, a chain has room for `_SPARE_FACTOR` times its best length,
# and for more while the padding costs under `_PADDING_SHARE` of a block.
_SPARE_FACTOR, _PADDING_SHARE = 1.5, 0.01
_PASS_TOKENS = np.float32(2) ** np.arange(21, dtype=np.float32)


class PassTime(struct.PyTreeNode):
    """The seconds of a forward pass, interpolated between those for 1, 2, 4, … tokens."""

    seconds: Number

    @classmethod
    def of(cls, seconds: Callable[[Number], Number]) -> Self:
        return cls(np.asarray(seconds(_PASS_TOKENS.astype(float)), np.float32))

    def __call__(self, tokens: Number) -> Number:
        is_traced = isinstance(tokens, jax.Array) or isinstance(self.seconds, jax.Array)
        return (jnp if is_traced else np).interp(tokens, _PASS_TOKENS, self.seconds)


class Costs(struct.PyTreeNode):
    """The times of passes. The loop takes them as an argument, so new ones compile nothing."""

    target: PassTime
    draft: PassTime  # The time to draft one token in each row, by the number of rows.
    # The seconds for a draft slot that the kernels skip. None if it costs as much as a used one.
    padding: Number | None = None
    alpha: float = struct.field(pytree_node=False, default=DEFAULT_ALPHA)  # The prior.
    # The time of any work that the drafter does once per block, by the number of rows.
    draft_block: PassTime | None = None
    # The most tokens that the drafter can give in a block.
    max_gamma: int = struct.field(pytree_node=False, default=GAMMAS[-1])

    @property
    def c(self) -> float:
        return float(self.draft(1) / self.target(1))

    @property
    def block_cost(self) -> float:
        return 0.0 if self.draft_block is None else float(self.draft_block(1) / self.target(1))

    @property
    def gammas(self) -> tuple[int, ...]:
        """The lengths of chain that are worth a program."""
        return (*(gamma for gamma in GAMMAS if gamma < self.max_gamma), self.max_gamma)

    @property
    def skips_unused(self) -> bool:
        return self.padding is not None

    def block(self, gamma: Number, batch: Number, scored: Number, branches: int = 1) -> Number:
        """Seconds to draft γ tokens on each branch of `batch` rows, and score `scored` tokens."""
        once = 0 if self.draft_block is None else (gamma > 0) * self.draft_block(batch)
        return once + gamma * self.draft(batch * branches) + self.target(scored)

    def chain_block(self, drafted: Number, batch: Number, gamma: Number) -> Number:
        """Seconds for a block that uses `drafted` of its γ slots in each row."""
        if self.padding is None:
            return self.block(drafted, batch, batch * (gamma + 1))
        unused = batch * (gamma - drafted)
        return self.block(drafted, batch, batch * (drafted + 1)) + self.padding * unused

    def seconds_per_token(self, gamma: int, batch: Number, coverage: float = 1.0) -> Number:
        """Seconds for one token in each row, when drafts stop at the best length up to γ.

        Only the share `coverage` of the output has a draft.
        """
        drafted = np.arange(min(gamma, self.max_gamma) + 1)
        tokens = theory.expected_tokens(self.alpha, drafted)
        seconds = self.chain_block(drafted, np.expand_dims(batch, -1), gamma) / tokens
        return coverage * seconds.min(-1) + (1 - coverage) * seconds[..., 0]

    def first_gamma(self, batch: int) -> int:
        """The length of chain to start with. It has spare slots if unused slots are cheap."""
        gammas = np.array(self.gammas)
        tokens = theory.expected_tokens(self.alpha, gammas)
        best = gammas[np.argmin(self.chain_block(gammas, batch, gammas) / tokens)]
        if self.padding is None:
            return int(best)
        block = self.chain_block(best, batch, best)
        is_cheap = (gammas - best) * batch * self.padding <= _PADDING_SHARE * block
        return int(gammas[is_cheap | (gammas <= np.ceil(_SPARE_FACTOR * best))].max())
