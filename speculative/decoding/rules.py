"""What decides the output: how logits become tokens, and what ends a row."""

import enum
from typing import Literal

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from speculative.decoding.constraint import States, TokenAutomata
from speculative.decoding.phrases import PhraseMatcher
from speculative.decoding.processors import History, Logits, Processor
from speculative.decoding.protocols import Verifier
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import DecodeState

_BANNED = -1e30  # A logit below this stands for −inf, which is legal.


class Fault(enum.IntEnum):
    NONE = 0
    ALL_BANNED = 1
    NOT_FINITE = 2


FAULTS = {
    Fault.NOT_FINITE: (
        "The target's logits are not numbers, so its weights are damaged or overflow, or a "
        "processor is at fault; download them again, or use dtype float32."
    ),
    Fault.ALL_BANNED: (
        "Every token was banned at some point; loosen bad_words, no_repeat_ngram_size, "
        "min_new_tokens, the processors or the constraint."
    ),
}


class Rules(struct.PyTreeNode):
    """The decoding settings. One that is None or empty is left out of the compiled program."""

    sampling: Sampling = struct.field(default_factory=Sampling)
    processors: tuple[Processor, ...] = ()
    stop_strings: PhraseMatcher | None = None
    constraint: TokenAutomata | None = None
    lenience: Array | None = None
    stop_tokens: tuple[int, ...] = struct.field(pytree_node=False, default=())
    # None accepts the tokens that the target itself picks: greedy decoding, or coupled sampling.
    verifier: Verifier | None = struct.field(pytree_node=False, default=None)
    # Log-probabilities are recorded before the sampling settings, or after them.
    logprobs: Literal["raw", "sampled"] | None = struct.field(pytree_node=False, default=None)

    @property
    def eos(self) -> int:
        """The first stop token, or an id that no token has."""
        return self.stop_tokens[0] if self.stop_tokens else -1

    @property
    def changes_logits(self) -> bool:
        return bool(self.processors) or self.constraint is not None

    def process(self, history: History, logits: Logits, states: States | None = None) -> Logits:
        """Applies the processors, and the constraint if given its `states` after the history."""
        if self.constraint is not None and states is not None:
            allowed = self.constraint.allowed(states)
            # Processors see the mask, as in transformers, and cannot undo it.
            processed = self.process(history, jnp.where(allowed, logits, -jnp.inf))
            return jnp.where(allowed, processed, -jnp.inf)
        for processor in self.processors:
            logits = processor(history, logits)
        return logits

    def process_after(
        self, state: DecodeState, drafted: Int[Array, "batch n"], count: Array | int, logits: Logits
    ) -> Logits:
        """Processes the logits that follow the first `count` drafted tokens."""
        states = self.states_after(state, drafted, count)
        return self.process(state.history.extended(drafted, count), logits, states)

    def states_after(
        self, state: DecodeState, tokens: Int[Array, "batch n"], count: Array | int
    ) -> States:
        if self.constraint is None:
            return state.constraint_state
        return self.constraint.after(state.constraint_state, tokens, count)

    def is_stop_token(self, tokens: Int[Array, "..."]) -> Bool[Array, "..."]:
        return (tokens[..., None] == jnp.array(self.stop_tokens, jnp.int32)).any(-1)

    def fault(self, raw: Array, processed: Array) -> Int[Array, "..."]:
        """Why no token can be picked from these logits, over their last axis."""
        fault = Fault.NOT_FINITE * ~_are_finite(raw)
        if self.changes_logits:
            fault = jnp.maximum(fault, Fault.NOT_FINITE * ~_are_finite(processed))
            fault = jnp.maximum(fault, Fault.ALL_BANNED * (processed.max(-1) < _BANNED))
        return fault.astype(jnp.int32)


def _are_finite(logits: Array) -> Bool[Array, "..."]:
    """Uses a sum, because a maximum may skip a NaN."""
    return jnp.isfinite(jnp.where(logits < _BANNED, 0, logits).sum(-1))
