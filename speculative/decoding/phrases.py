"""Matches stop strings and bad words across token boundaries, with an automaton over tokens."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from speculative.decoding.automata import AT_START, EMPTY, FOUND, Automaton
from speculative.decoding.processors import History, Logits

_SHAPE_STEP = 16  # States are padded to a multiple of this, so that most phrases share a program.
_SPAN_STEP = 48  # A phrase's span in tokens is padded to a multiple of this, likewise.
_UNROLLED = 16  # A GPU reads this many tokens in one turn of the loop.


class PhraseMatcher(struct.PyTreeNode):
    transitions: Int[Array, "states vocab"]  # The state after each token.
    longest: Int[Array, ""]  # A phrase spans at most this many tokens.
    padded_longest: int = struct.field(pytree_node=False)  # `longest`, rounded up.

    @classmethod
    def build(
        cls, automaton: Automaton, pieces: Sequence[bytes], before: bytes, strips_space: bool
    ) -> Self:
        """A matcher for outputs that begin with the text `before`. `pieces` is the vocabulary.

        With `strips_space` the first token loses its leading space, as in SentencePiece.
        """
        by_byte = automaton.transitions.copy()
        state = EMPTY
        for byte in before:
            state = by_byte[state, byte]
        by_byte[AT_START] = by_byte[state]
        if strips_space:
            by_byte[AT_START, ord(" ")] = EMPTY

        # Every token is read from every state at once, a byte at a time.
        lengths = np.array([len(piece) for piece in pieces])
        text = np.frombuffer(b"".join(pieces), np.uint8)
        offsets = lengths.cumsum() - lengths
        states = np.arange(len(by_byte), dtype=np.int16)
        after_byte = by_byte.T.copy()
        table = np.repeat(states[None], len(pieces), 0)
        for i in range(lengths.max()):
            (longer,) = np.nonzero(lengths > i)
            for byte in np.unique(read := text[offsets[longer] + i]):
                tokens = longer[read == byte]
                table[tokens] = after_byte[byte].take(table[tokens])
        table = np.where(automaton.has_found, np.int16(FOUND), states)[table.T]
        table = np.pad(np.ascontiguousarray(table), ((0, -len(table) % _SHAPE_STEP), (0, 0)))
        padded_longest = automaton.longest + -automaton.longest % _SPAN_STEP
        return cls(table, np.int32(automaton.longest), padded_longest)  # type: ignore[arg-type]

    def found(self, history: History) -> Bool[Array, " batch"]:
        """Whether a phrase lies in the output's latest tokens."""
        return self._state(history) == FOUND

    def ban(self, history: History, logits: Logits) -> Logits:
        """A processor that removes each token which would complete a phrase."""
        return jnp.where(self.transitions[self._state(history)] == FOUND, -jnp.inf, logits)

    def _state(self, history: History) -> Int[Array, " batch"]:
        first = jnp.maximum(history.length - self.longest, history.start)

        def read(i: Array, state: Array) -> Array:
            token = jnp.take_along_axis(history.tokens, (first + i)[:, None], 1, mode="clip")[:, 0]
            return jnp.where(first + i < history.length, self.transitions[state, token], state)

        initial = jnp.where(first == history.start, AT_START, EMPTY).astype(jnp.int16)
        return jax.lax.platform_dependent(
            initial,
            # A GPU waits for the host on each turn of a loop of unknown length.
            cuda=lambda state: jax.lax.fori_loop(
                0, self.padded_longest, read, state, unroll=_UNROLLED
            ),
            default=lambda state: jax.lax.fori_loop(0, self.longest, read, state),
        )


class BannedPhrases(struct.PyTreeNode):
    phrases: PhraseMatcher

    def __call__(self, history: History, logits: Logits) -> Logits:
        return self.phrases.ban(history, logits)
