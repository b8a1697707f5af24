"""An automaton over bytes that finds any of several phrases."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

# Each state after these three stands for a prefix of a phrase. The caller fills in `AT_START`.
AT_START, FOUND, EMPTY = 0, 1, 2
_BYTES = 256
_MAX_SHRINKING = 3  # A clean-up turns at most this many bytes into one.


class Automaton(NamedTuple):
    transitions: np.ndarray  # [states, bytes]
    has_found: np.ndarray  # [states]: whether a text that ends there holds a phrase.
    longest: int  # A phrase spans at most this many bytes.

    @classmethod
    def of(cls, phrases: Sequence[bytes]) -> Self:
        """Builds the Aho-Corasick automaton, in linear time."""
        children: list[dict[int, int]] = [{} for _ in range(EMPTY + 1)]
        for phrase in phrases:
            state = EMPTY
            for byte in phrase[:-1]:
                if byte not in children[state]:
                    children[state][byte] = len(children)
                    children.append({})
                if (state := children[state][byte]) == FOUND:  # It begins with another phrase.
                    break
            else:
                children[state][phrase[-1]] = FOUND

        table = np.full((len(children), _BYTES), EMPTY, np.int16)
        table[FOUND] = FOUND
        # Each state is queued with the state of its longest suffix.
        waiting = collections.deque([(EMPTY, EMPTY)])
        while waiting:
            state, suffix = waiting.popleft()
            table[state] = table[suffix]
            for byte, child in children[state].items():
                if (fallback := table[state, byte]) != FOUND:
                    table[state, byte] = child
                    if child != FOUND:
                        waiting.append((child, fallback))
        return cls(table, np.arange(len(table)) == FOUND, max(map(len, phrases)))

    def after_clean_up(
        self, clean_up: Callable[[str], str], open_ends: Sequence[str]
    ) -> "Automaton":
        """An automaton that reads a text, and finds the phrases in `clean_up(text)`.

        `open_ends` are the suffixes that later bytes may still change, the empty suffix first.
        Each new state pairs an old state with such a suffix, which is still unread.
        """
        count = len(self.transitions)

        def after(text: str) -> np.ndarray:
            states = np.arange(count)
            for byte in text.encode("latin-1"):
                states = self.transitions[states, byte]
            return states

        table = np.empty((len(open_ends), count, _BYTES), np.int32)
        for place, end in enumerate(open_ends):
            for byte in range(_BYTES):
                settled, new_end = _settle(end + chr(byte), clean_up, open_ends)
                table[place, :, byte] = open_ends.index(new_end) * count + after(settled)
        has_found = np.concatenate([after(clean_up(end)) == FOUND for end in open_ends])
        merged = _minimized(table.reshape(-1, _BYTES), has_found)
        return Automaton(*merged, _MAX_SHRINKING * self.longest)


def _settle(text: str, clean_up: Callable[[str], str], open_ends: Sequence[str]) -> tuple[str, str]:
    """The cleaned text before its longest open end, and that end."""
    splits = ((clean_up(text[:i]), text[i:]) for i in range(len(text) + 1))
    return next((a, b) for a, b in splits if b in open_ends and a + clean_up(b) == clean_up(text))


def _minimized(table: np.ndarray, has_found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merges equivalent states, since each costs a row as long as the vocabulary."""
    while True:
        numbers: dict[object, int] = {}
        keys = (
            state if state <= EMPTY else (found, row.tobytes())
            for state, (found, row) in enumerate(zip(has_found, table, strict=True))
        )
        renamed = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        if len(numbers) == len(table):
            return table.astype(np.int16), has_found
        _, kept = np.unique(renamed, return_index=True)
        table = renamed[table[kept]]
        has_found = has_found[kept]
