"""An output that mostly repeats its input: a chat model corrects misspelt paragraphs."""

import argparse
import difflib
import random
import re

from bench.contenders import Contender, started, tokenize
from bench.report import Report, Tally, table
from speculative import Error
from speculative.io.inputs import Column, read_rows

_INSTRUCTION = "Correct the spelling mistakes in this text. Reply with the corrected text only."
_PARAGRAPH = 3  # Sentences.
_TYPO_RATE = 0.2  # Of the words with five letters or more.
_LIMIT = 256
_GAMMAS = {"plain": 0, "copy": "auto", "copy, gamma 16": 16}


def _misspelt(text: str, rng: random.Random) -> str:
    def swap(match: re.Match[str]) -> str:
        word = match[0]
        if rng.random() >= _TYPO_RATE:
            return word
        i = rng.randrange(1, len(word) - 2)
        return word[:i] + word[i + 1] + word[i] + word[i + 2 :]

    return re.sub(r"\b[a-z]{5,}\b", swap, text)


def _paragraphs(arguments: argparse.Namespace) -> list[str]:
    if not arguments.wmt or arguments.sentences < _PARAGRAPH:
        raise Error(f"editing needs {_PARAGRAPH} sentences or more; give --wmt FILE.")
    sentences = [str(row.contents[0]) for row in read_rows([Column(arguments.wmt, "en")])]
    rng = random.Random(0)
    starts = list(range(0, len(sentences), _PARAGRAPH))
    rng.shuffle(starts)
    chosen = starts[arguments.skip :][: arguments.sentences // _PARAGRAPH]
    return [_misspelt(" ".join(sentences[i : i + _PARAGRAPH]), rng) for i in chosen]


def _copied(ids: list[int], output: list[int]) -> int:
    """The output's tokens that an alignment with the input leaves unchanged."""
    alignment = difflib.SequenceMatcher(None, ids, output, autojunk=False)
    return sum(block.size for block in alignment.get_matching_blocks())


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    texts = [f"{_INSTRUCTION}\n\n{paragraph}" for paragraph in _paragraphs(arguments)]
    inputs = tokenize(arguments.target, texts, chat=True)
    tallies = {n: Tally() for n in _GAMMAS}
    contender = Contender("ours", "ours", {"draft": "copy"})
    with started([contender], arguments, is_timed=False) as workers:
        for number, ids in enumerate(inputs):
            for name in list(_GAMMAS)[:: -1 if number % 2 else 1]:
                request = {"inputs": [ids], "limit": _LIMIT, "gamma": _GAMMAS[name]}
                tallies[name].add(**workers["ours"].ask("decode", **request))

    plain = tallies["plain"]
    share = sum(map(_copied, inputs, plain.outputs)) / plain.tokens
    data = {name: tally.summary(plain) for name, tally in tallies.items()}
    rows = (
        [
            name,
            f"{row['tokens_per_call']:.2f}",
            f"{row['tokens_per_second'] / plain.speed:.2f}×",
            f"{row['equal']} of {row['inputs']}",
        ]
        for name, row in data.items()
    )
    caption = f"{share:.0%} of the {plain.tokens} output tokens are copied from the input."
    text = table(["Draft", "Tokens per call", "Over plain, prompt included", "Equal"], rows)
    return Report(f"{caption}\n\n{text}", {"copied": share, "drafts": data})
