"""A table of tokens does what its automaton does with their bytes."""

import random
import re
import string

import numpy as np
import pytest

from speculative import Error
from speculative.constraints import automaton, tables
from speculative.constraints.automaton import DEAD, START
from speculative.constraints.tables import NO_TOKEN, Framing
from speculative.options import Options

EOS = 0
BYTES = [bytes([byte]) for byte in range(256)]
RECORD = {
    "properties": {"name": {"type": "string", "maxLength": 40}, "год": {"type": "integer"}},
    "required": ["name", "год"],
}


class Pieces:
    """A tokenizer that takes the longest piece first."""

    unknown = None

    def __init__(self, pieces):
        self.pieces = [b"", *pieces]
        self._ids = {piece: token for token, piece in enumerate(self.pieces)}

    def token_bytes(self):
        return self.pieces

    def encode_continuation(self, text):
        rest = text.encode()
        tokens = []
        while rest:
            starts = (rest[:length] for length in range(len(rest), 0, -1))
            piece = next((start for start in starts if start in self._ids), rest)
            tokens.append(self._ids.get(piece, EOS))
            rest = rest[len(piece) :]
        return tokens


def table_for(tokenizer, framing=None, **constraint):
    size = len(tokenizer.pieces)
    constraint = Options(**constraint).constraint
    return tables.table_of(constraint, tokenizer, size, framing or Framing((EOS,)))


def outputs(table, state=START, tokens=()):
    """Every sequence of tokens that a finite constraint allows."""
    for token in np.flatnonzero(table.transitions[state, table.classes] != DEAD).tolist():
        after = table.transitions[state, table.classes[token]]
        yield from [tokens] if token == EOS else outputs(table, after, (*tokens, token))


def test_a_large_vocabulary_has_a_small_table_that_agrees_with_the_bytes():
    rng = random.Random(0)
    letters = string.ascii_lowercase + string.digits + ' "\\,:{}год'
    words = {"".join(rng.choices(letters, k=rng.randint(2, 9))).encode() for _ in range(180_000)}
    tokenizer = Pieces([*BYTES, *sorted(words)[:150_000]])
    table = table_for(tokenizer, json_schema=RECORD)
    assert len(table.classes) > 150_000
    assert table.transitions.nbytes + table.classes.nbytes < 2 * 2**20

    machine = automaton.automaton_of(Options(json_schema=RECORD).constraint)
    some = [*range(1, 257), *rng.sample(range(257, 150_000), 2000)]
    for text in ("", '{"name": "', '{"name": "' + "é" * 36, '{"name": "", "год": 1'):
        state = START
        for byte in text.encode():
            state = table.transitions[state, table.classes[1 + byte]]
        allowed = table.transitions[state, table.classes[some]] != DEAD
        pieces = (text.encode() + tokenizer.pieces[token] for token in some)
        assert allowed.tolist() == [machine.after(piece) != DEAD for piece in pieces]


def test_forced_text_is_split_as_the_tokenizer_splits_it():
    tokenizer = Pieces([*BYTES, b'{"', b"name", b'":', b' "'])
    table = table_for(tokenizer, json_schema=RECORD)
    state = START
    run = []
    while (token := table.forced[state]) != NO_TOKEN:
        run.append(tokenizer.pieces[token])
        state = table.transitions[state, table.classes[token]]
    assert run == [b'{"', b"name", b'":', b' "']


def test_no_token_leads_to_text_that_cannot_be_finished():
    table = table_for(Pieces([b"a", b"ab", b"c"]), regex="abc|ax")
    assert list(outputs(table)) == [(2, 3)]


def test_a_first_token_and_a_first_space_are_no_text():
    tokenizer = Pieces([b"<s>", b" a", b"a", b" "])
    table = table_for(tokenizer, Framing((EOS,), first_token=1, strips_space=True), regex="a")
    assert set(outputs(table)) == {(1, 2), (1, 3), (1, 4, 3)}
    assert {table.text(tokens) for tokens in outputs(table)} == {"a"}
    assert table.longest == 4


@pytest.mark.parametrize(
    ("constraint", "lacking"),
    [({"json_schema": {"properties": {}}}, "{}"), ({"choices": ["a", "aé"]}, "é")],
)
def test_text_that_the_vocabulary_cannot_spell_is_refused(constraint, lacking):
    with pytest.raises(Error, match=f"cannot spell '{re.escape(lacking)}'"):
        table_for(Pieces([b"a"]), **constraint)


def test_a_large_table_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ENTRIES", 1000)
    with pytest.raises(Error, match="json_schema needs an automaton past the limit"):
        table_for(Pieces(BYTES), json_schema=RECORD)
