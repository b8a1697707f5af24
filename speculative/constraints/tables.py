"""A constraint as a table over tokens (Willard and Louf, arXiv 2307.09702).

Tokens that lead from every state to the same state form a class, and share a column. There are
usually a few hundred, whatever the vocabulary, since most words act alike inside a string.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from speculative.constraints import automaton as automata
from speculative.constraints.automaton import DEAD, START, ByteAutomaton
from speculative.constraints.compiler import BYTES
from speculative.constraints.spec import Constraint
from speculative.errors import Error, excerpt

MAX_ENTRIES = 2**25  # Each entry takes two bytes.
NO_TOKEN = -1

# Tokens that are not text read as these symbols, which follow the bytes.
_STOP, _FIRST, _NEVER = range(BYTES, BYTES + 3)
_LOOKAHEAD = 256  # Bytes of forced text that are tokenized at once.


class Tokenizer(Hashable, Protocol):
    unknown: int | None

    def token_bytes(self) -> list[bytes]: ...

    def encode_continuation(self, text: str) -> list[int]: ...


class Framing(NamedTuple):
    """What surrounds the constrained tokens of an output."""

    stop_tokens: tuple[int, ...]
    first_token: int | None = None  # A forced first token without text, such as BART's BOS.
    prefix: str = ""  # The start of the text, which is given.
    strips_space: bool = False  # Whether the first token loses its leading space.


@dataclasses.dataclass(frozen=True, eq=False)
class TokenTable:
    """An output begins at `START`, and may take any token that does not lead to `DEAD`."""

    classes: np.ndarray  # [vocab]
    transitions: np.ndarray  # [states, classes]
    forced: np.ndarray  # [states]: the likely token where only one text can follow, or NO_TOKEN.
    longest: int  # No output has more tokens, unless the constraint lets something repeat.
    pieces: Sequence[bytes]  # Each token's text.
    framing: Framing

    def text(self, tokens: Sequence[int]) -> str:
        """The text as the automaton read it. After a tokenizer's clean-up it might not match."""
        joined = b"".join(self.pieces[token] for token in tokens)
        joined = joined.removeprefix(b" ") if self.framing.strips_space else joined
        return self.framing.prefix + joined.decode(errors="ignore")  # A character may be cut.


class _Vocabulary:
    """Each token as a run of symbols."""

    def __init__(self, pieces: Sequence[bytes], symbols_of_special: dict[int, int]) -> None:
        self.pieces = [b"" if i in symbols_of_special else p for i, p in enumerate(pieces)]
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self.has_every_byte = all(bytes([byte]) in self.ids for byte in range(BYTES))
        self.lengths = np.array([len(piece) or 1 for piece in self.pieces])
        self.offsets = self.lengths.cumsum() - self.lengths
        joined = b"".join(piece or b"\0" for piece in self.pieces)
        self.symbols = np.frombuffer(joined, np.uint8).astype(np.int16)
        for token in (token for token, piece in enumerate(self.pieces) if not piece):
            self.symbols[self.offsets[token]] = symbols_of_special.get(token, _NEVER)

    def lacking(self, text: str) -> str:
        """The characters that no token has."""
        if self.has_every_byte:
            return ""
        return "".join(letter for letter in dict.fromkeys(text) if not self._has(letter.encode()))

    def _has(self, letter: bytes) -> bool:
        return all(bytes([byte]) in self.ids for byte in letter) or letter in self._all_text

    @functools.cached_property
    def _all_text(self) -> bytes:
        return b"".join(self.pieces)


@functools.lru_cache(4)
def _vocabulary(
    tokenizer: Tokenizer, size: int, stop_tokens: tuple[int, ...], first_token: int | None
) -> _Vocabulary:
    special = {tokenizer.unknown: _NEVER, first_token: _FIRST} | dict.fromkeys(stop_tokens, _STOP)
    pieces = (tokenizer.token_bytes() + [b""] * size)[:size]
    return _Vocabulary(pieces, {k: symbol for k, symbol in special.items() if k is not None})


@functools.lru_cache(32)
def table_of(
    constraint: Constraint, tokenizer: Tokenizer, vocab_size: int, framing: Framing
) -> TokenTable:
    kind = constraint.kind
    automaton = automata.automaton_of(constraint)
    if not framing.stop_tokens:
        raise Error(f"The target has no EOS token to end an output with; leave {kind} out.")
    if (start := automaton.after(framing.prefix.encode())) == DEAD:
        raise Error(f"No text that matches {kind} begins with output_prefix; leave one out.")
    vocabulary = _vocabulary(tokenizer, vocab_size, framing.stop_tokens, framing.first_token)
    by_symbol = _framed(automaton, start, framing)
    classes, transitions = _by_token(by_symbol, vocabulary, kind)

    lacking = vocabulary.lacking("".join(constraint.literals))
    if not vocabulary.has_every_byte:
        can_end = automata.can_reach(transitions, by_symbol[:, _STOP] != DEAD)
        can_end[-1] = True
        transitions = np.where(can_end[transitions], transitions, np.int16(DEAD))
        if not can_end[START]:
            example = automaton.example().decode()
            lacking = vocabulary.lacking(example) or example
    if lacking:
        raise Error(
            f"The target's vocabulary cannot spell {excerpt(lacking)}, which {kind} needs; use "
            "another model, or a constraint without that."
        )
    forced = _forced_tokens(by_symbol, vocabulary, tokenizer, framing)
    is_allowed = transitions[np.arange(len(forced)), classes[forced]] != DEAD
    forced = np.where(is_allowed, forced, NO_TOKEN).astype(np.int32)
    longest = _longest_path(by_symbol)
    return TokenTable(classes, transitions, forced, longest, vocabulary.pieces, framing)


def _framed(automaton: ByteAutomaton, start: int, framing: Framing) -> np.ndarray:
    """Transitions by symbol. The last state is the one after a stop token."""
    count = len(automaton.accepts)
    old_start = count
    opening = count + 1
    ended = count + 2
    table = np.full((count + 3, _NEVER + 1), DEAD, np.int16)
    table[:count, :BYTES] = np.where(automaton.transitions == START, count, automaton.transitions)
    table[:count, _STOP] = np.where(automaton.accepts, ended, DEAD)
    table[old_start] = table[START]

    start = old_start if start == START else start
    first_text = START if framing.first_token is None else opening
    table[START] = DEAD
    table[first_text] = table[start]
    if framing.strips_space:
        table[first_text, ord(" ")] = start
    if framing.first_token is not None:
        table[START, _FIRST] = opening
    return table


def _by_token(by_symbol: np.ndarray, vocabulary: _Vocabulary, label: str) -> tuple:
    """Each token's class, and the transitions by class.

    All tokens are read together, a symbol at a time. A column holds what the symbols so far do to
    each state, and equal columns are stored and extended only once.
    """
    distinct: dict[bytes, int] = {}
    kinds = np.array([distinct.setdefault(c.tobytes(), len(distinct)) for c in by_symbol.T])
    steps = [np.frombuffer(column, np.int16) for column in distinct]
    columns = [np.arange(len(by_symbol), dtype=np.int16).tobytes()]
    numbers = {columns[0]: 0}

    @functools.cache
    def extended(pair: int) -> int:
        before, kind = divmod(pair, len(steps))
        column = steps[kind].take(np.frombuffer(columns[before], np.int16)).tobytes()
        if column not in numbers:
            numbers[column] = len(columns)
            columns.append(column)
            if len(columns) * len(by_symbol) > MAX_ENTRIES:
                raise automata.too_large(label, f"{2 * MAX_ENTRIES >> 20} MB")
        return numbers[column]

    tokens = np.arange(len(vocabulary.lengths))
    reached = np.zeros_like(tokens)  # Each token's column so far.
    for i in range(vocabulary.lengths.max()):
        tokens = tokens[vocabulary.lengths[tokens] > i]
        read = kinds[vocabulary.symbols[vocabulary.offsets[tokens] + i]]
        pairs, which = np.unique(reached[tokens] * len(steps) + read, return_inverse=True)
        reached[tokens] = np.array([*map(extended, pairs.tolist())])[which]
    used, classes = np.unique(reached, return_inverse=True)
    transitions = np.stack([np.frombuffer(columns[number], np.int16) for number in used], 1)
    return classes.astype(np.int32), transitions


def _forced_tokens(
    by_symbol: np.ndarray, vocabulary: _Vocabulary, tokenizer: Tokenizer, framing: Framing
) -> np.ndarray:
    """Splits each run of forced text as the tokenizer would, which is how a model expects it."""
    is_open = by_symbol != DEAD
    only = np.where(is_open.sum(-1) == 1, is_open.argmax(-1), _NEVER)
    if framing.strips_space:  # A text's first token usually has that space.
        opening = START if framing.first_token is None else by_symbol[START, _FIRST]
        is_forced = only[by_symbol[opening, ord(" ")]] < BYTES
        only[opening] = ord(" ") if is_forced else _NEVER
    symbols = only.tolist()
    following = by_symbol[np.arange(len(only)), only].tolist()
    forced = np.where(only == _FIRST, framing.first_token or 0, NO_TOKEN)

    for state in np.flatnonzero(only < BYTES).tolist():
        if forced[state] != NO_TOKEN:
            continue
        path = [state]
        while symbols[path[-1]] < BYTES and len(path) <= _LOOKAHEAD:
            path.append(following[path[-1]])
        text = bytes(symbols[visited] for visited in path[:-1])
        at = 0
        for token in _split(text, vocabulary, tokenizer):
            if forced[path[at]] != NO_TOKEN:
                break
            forced[path[at]] = token
            at += len(vocabulary.pieces[token])
    return forced


def _split(text: bytes, vocabulary: _Vocabulary, tokenizer: Tokenizer) -> list[int]:
    """Tokens that spell the text, or failing that the longest token that begins it."""
    with contextlib.suppress(UnicodeDecodeError, IndexError):
        tokens = tokenizer.encode_continuation(text.decode())
        pieces = [vocabulary.pieces[token] for token in tokens]
        if all(pieces) and b"".join(pieces) == text:
            return tokens
    starts = (text[:length] for length in range(len(text), 0, -1))
    return [vocabulary.ids[start] for start in starts if start in vocabulary.ids][:1]


def _longest_path(transitions: np.ndarray) -> int:
    """The length in symbols of the longest path, by a depth-first search that skips cycles."""
    following = automata.successors(transitions)
    lengths = {START: 0}
    stack = [(START, iter(following[START]))]
    while stack:
        state, children = stack[-1]
        if (
            child := next((successor for successor in children if successor not in lengths), None)
        ) is None:
            lengths[state] = max(
                (lengths[successor] + 1 for successor in following[state]), default=0
            )
            stack.pop()
        else:
            lengths[child] = 0
            stack.append((child, iter(following[child])))
    return lengths[START]
