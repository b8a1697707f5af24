"""Each row's constraint as an automaton on the device, which masks logits and drafts forced text.

A position's state follows from the committed state and the draft's tokens before it, so a
rejection needs no rollback.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from speculative.constraints.automaton import DEAD
from speculative.constraints.tables import NO_TOKEN, TokenTable
from speculative.decoding import rows

# The arrays start at these sizes and grow fourfold, so that most constraints share a program.
_MIN_ENTRIES = 2**20
_MIN_STATES = 2**13

States = Int[Array, " batch"]


class TokenAutomata(struct.PyTreeNode):
    """A batch's distinct tables, concatenated. Each table numbers its states from 0."""

    transitions: Int[Array, " entries"]
    forced: Int[Array, " states"]
    classes: Int[Array, "batch vocab"]
    num_classes: Int[Array, " batch"]
    first_entry: Int[Array, " batch"]
    first_state: Int[Array, " batch"]

    @classmethod
    def of(cls, tables: Sequence[TokenTable], earlier: Self | None = None) -> Self:
        """Takes a table for each row. The arrays are no smaller than the `earlier` ones."""
        numbers = {table: number for number, table in enumerate(dict.fromkeys(tables))}
        table_of_row = [numbers[table] for table in tables]
        sizes = (len(earlier.transitions), len(earlier.forced)) if earlier else (0, 0)
        flat = [table.transitions.ravel() for table in numbers]
        transitions, first_entry = _joined(flat, max(sizes[0], _MIN_ENTRIES))
        forced, first_state = _joined([t.forced for t in numbers], max(sizes[1], _MIN_STATES))
        classes = np.stack([table.classes for table in tables])
        widths = np.array([table.transitions.shape[1] for table in tables], np.int32)
        offsets = first_entry[table_of_row], first_state[table_of_row]
        return cls(transitions, forced, classes, widths, *offsets)  # type: ignore[arg-type]

    def step(self, states: Int[Array, "batch ..."], tokens: Int[Array, "batch ..."]) -> Array:
        return self._look_up(states, rows.take(self.classes, tokens))

    def trace(self, states: States, tokens: Int[Array, "batch n"]) -> Int[Array, "batch n+1"]:
        """The states before each token, and after the last."""

        def read(states: States, classes: Array) -> tuple[States, States]:
            return self._look_up(states, classes), states

        last, before = jax.lax.scan(read, states, rows.take(self.classes, tokens).T)
        return jnp.hstack([before.T, last[:, None]])

    def after(self, states: States, tokens: Int[Array, "batch n"], count: Array | int) -> States:
        return rows.take(self.trace(states, tokens), jnp.broadcast_to(count, states.shape))

    def allowed(self, states: States) -> Bool[Array, "batch vocab"]:
        return self._look_up(states[:, None], self.classes) != DEAD

    def forced_run(self, states: States, width: int) -> tuple[Int[Array, "batch width"], Array]:
        """Tokens of the only text that can follow, and how many there are."""

        def add(states: States, _: None) -> tuple[States, Array]:
            tokens = jnp.take(self.forced, self.first_state + states, mode="clip")
            return jnp.where(tokens == NO_TOKEN, DEAD, self.step(states, tokens)), tokens

        tokens = jax.lax.scan(add, states, length=width)[1].T
        return tokens, rows.leading(tokens != NO_TOKEN)

    def _look_up(self, states: Array, classes: Array) -> Array:
        axes = range(1, classes.ndim)
        first, width = (jnp.expand_dims(a, axes) for a in (self.first_entry, self.num_classes))
        entries = first + states * width + classes
        return jnp.take(self.transitions, entries, mode="clip").astype(jnp.int32)


class Forcing(NamedTuple):
    """A constraint, and each row's state in it after the context's text."""

    automata: TokenAutomata
    states: States
    # Whether the verifier reads q. A token that was drawn at random must then be proposed.
    keeps_draws: bool

    def for_guesses(self, tokens: Int[Array, "batch n"], count: Array) -> "Forcing":
        """The constraint for a cascade's inner drafter, after the first `count` of those tokens."""
        return Forcing(self.automata, self.automata.after(self.states, tokens, count), False)


def _joined(arrays: Sequence[np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates the arrays, and pads to at least `size`. Also gives each one's offset."""
    bounds = np.cumsum([0, *map(len, arrays)])
    while size < bounds[-1]:
        size *= 4
    joined = np.zeros(size, arrays[0].dtype)
    np.concatenate(arrays, out=joined[: bounds[-1]])
    return joined, bounds[:-1].astype(np.int32)
