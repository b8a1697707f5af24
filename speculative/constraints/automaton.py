"""A constraint as a deterministic automaton over bytes."""

import functools
import json
import marshal
import re
import signal
import subprocess
import sys
from typing import NamedTuple

import numpy as np

from speculative.constraints import compiler, schemas
from speculative.constraints.spec import Constraint
from speculative.errors import Error, require_extra, shortened

START, DEAD = 0, 1
MAX_STATES = 30_000  # A state's number must fit in 16 bits.
MAX_SECONDS = 5  # This is CPU time, so that the limit is the same on a busy machine.
MAX_DIGITS = 22  # The longest run of digits in a JSON number. Any 64-bit number fits.
MAX_MEMORY = 2**30  # The bytes that outlines-core may use.

_PLAIN_SYNTAX = "no look-around, back-reference or word boundary"
_NEEDS_ESCAPE = [*range(0x20), *b'"\\']


class ByteAutomaton(NamedTuple):
    """Each state but `DEAD` can reach one that accepts."""

    transitions: np.ndarray  # [states, bytes]
    accepts: np.ndarray  # [states]

    def after(self, text: bytes) -> int:
        return functools.reduce(lambda state, byte: self.transitions[state, byte], text, START)

    def example(self) -> bytes:
        """A shortest text that it accepts."""
        texts = {START: b""}
        states = [START]
        for state in states:
            if self.accepts[state]:
                break
            for byte, after in enumerate(self.transitions[state].tolist()):
                if after not in texts:
                    texts[after] = texts[state] + bytes([byte])
                    states.append(after)
        return texts[state]


@functools.lru_cache(16)
def automaton_of(constraint: Constraint) -> ByteAutomaton:
    kind, source = constraint
    require_extra("constraints", kind, "outlines_core")
    if isinstance(source, tuple):
        spelt = ("".join(rf"\x{{{ord(letter):x}}}" for letter in choice) for choice in source)
        return _compiled(kind, "|".join(spelt), kind)
    if kind == "regex":
        return _compiled(kind, schemas.without_anchors(source), kind)
    schema = schemas.narrowed(source)
    for pattern, place in schema.patterns.items():
        label = f"json_schema's pattern at {shortened(place)}"
        if (_compiled("regex", pattern, label).transitions[:, _NEEDS_ESCAPE] != DEAD).any():
            raise Error(
                f"{label} has a quote, a backslash or a control character, which JSON would "
                "escape; leave it out."
            )
    return _in_one_layout(_compiled(kind, schema.schema, kind))


def too_large(label: str, limit: str) -> Error:
    return Error(
        f"{label} needs an automaton past the limit of {limit}; use fewer alternatives, or lower "
        "or remove its counts, such as maxLength and maxItems."
    )


def successors(transitions: np.ndarray) -> list[set[int]]:
    return [set(row.tolist()) - {DEAD} for row in transitions]


def can_reach(transitions: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Whether each state leads to one of the goals."""
    predecessors: list[list[int]] = [[] for _ in transitions]
    for state, following in enumerate(successors(transitions)):
        for after in following:
            predecessors[after].append(state)
    found = _reachable(predecessors, np.flatnonzero(goals).tolist())
    return np.isin(np.arange(len(transitions)), found)


def _reachable(neighbours: list, roots: list[int]) -> list[int]:
    found = list(roots)
    seen = set(roots)
    for state in found:
        new = sorted(set(neighbours[state]) - seen)
        found += new
        seen.update(new)
    return found


def _compiled(kind: str, source: str, label: str) -> ByteAutomaton:
    request = json.dumps([kind, source, MAX_STATES, MAX_MEMORY, MAX_SECONDS]).encode()
    command = [sys.executable, "-P", compiler.__file__]
    done = subprocess.run(command, input=request, capture_output=True)
    if done.returncode == -signal.SIGXCPU:
        raise too_large(label, f"{MAX_SECONDS} seconds to build")
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode == -signal.SIGABRT or last_line == "MemoryError":
        raise too_large(label, f"{MAX_STATES} states or {MAX_MEMORY >> 30} GB to build")
    if done.returncode:
        raise Error(f"outlines-core failed on {label} ({shortened(last_line)}); install it again.")
    if isinstance(answer := marshal.loads(done.stdout), str):
        if "vocabulary" in answer:  # The library's word for a state that no byte leaves.
            raise Error(f"No text matches {label}, or a part of it; correct it.")
        cause = re.split(r": |\n| '", answer.removeprefix("Failed to build DFA "))[0]
        remedy = f"correct it, and use {_PLAIN_SYNTAX}" if kind == "regex" else "simplify it"
        raise Error(f"{label} cannot be compiled ({shortened(cause)}); {remedy}.")
    transitions = np.frombuffer(answer[0], np.int16).reshape(-1, compiler.BYTES)
    return _trimmed(transitions, np.isin(np.arange(len(transitions)), answer[1]), label)


def _trimmed(transitions: np.ndarray, accepts: np.ndarray, label: str) -> ByteAutomaton:
    """Removes the states that cannot reach acceptance, where decoding would get stuck."""
    is_live = can_reach(transitions, accepts)
    if not is_live[START]:
        raise Error(f"No text matches {label}; correct it.")
    transitions = np.where(is_live[transitions], transitions, DEAD)
    kept = _reachable(successors(transitions), [START, DEAD])
    numbers = np.zeros(len(transitions), np.int16)
    numbers[kept] = np.arange(len(kept))
    return ByteAutomaton(numbers[transitions[kept]], accepts[kept])


def _in_one_layout(automaton: ByteAutomaton) -> ByteAutomaton:
    """Keeps only `json.dumps`' layout: a space after each colon and comma, and no other.

    With no choice of white space, all the text between two values is forced, and so drafted. Runs
    of digits are bounded too, since a sampled model can lose itself in one.
    """
    outside, dead, in_string, in_escape, after_separator, *in_digits = range(5 + MAX_DIGITS)
    size = in_digits[-1] + 1
    layout = np.full((size, compiler.BYTES), dead)
    layout[[outside, in_string, in_escape]] = np.array([[outside], [in_string], [in_string]])
    layout[outside, [*b' :,"']] = dead, after_separator, after_separator, in_string
    layout[in_string, [*b'"\\']] = outside, in_escape
    layout[after_separator, ord(" ")] = outside
    layout[in_digits] = layout[outside]
    layout[[outside, *in_digits], ord("0") : ord("9") + 1] = np.array([*in_digits, dead])[:, None]

    # A pair of states has the code `state * size + place`. The first two codes are START and DEAD.
    codes = [START, DEAD]
    numbers = np.full(size * len(automaton.accepts), -1)
    numbers[codes] = codes
    rows = []
    for code in codes:
        states = automaton.transitions[code // size].astype(int)
        places = layout[code % size]
        following = np.where((states == DEAD) | (places == dead), DEAD, states * size + places)
        new = np.unique(following[numbers[following] < 0])
        numbers[new] = len(codes) + np.arange(len(new))
        codes += new.tolist()
        rows.append(numbers[following])
        if len(codes) > MAX_STATES:
            raise too_large("json_schema", f"{MAX_STATES} states")
    accepts = automaton.accepts[np.array(codes) // size] & (np.array(codes) != DEAD)
    return _trimmed(np.array(rows, np.int16), accepts, "json_schema")
