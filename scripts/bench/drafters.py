"""Tokens per call and speed-up for each drafter, verifier and γ, at batch size 1."""

import argparse
import random
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bench import samples
from bench.report import Report, Tally, table
from speculative.drafters.ngram_table import NgramTable
from speculative.generator import Generator, load_generators
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor

TEMPERATURES = (0, 1)
_CONTROLS = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3}
_NGRAMS = ("unigram", "bigram")


class Row(NamedTuple):
    draft: str  # "model" stands for --draft.
    options: dict[str, Any] = {}
    temperatures: tuple[int, ...] = TEMPERATURES

    @property
    def name(self) -> str:
        if self.options == _CONTROLS:
            return f"{self.draft}, controls"
        return ", ".join([self.draft, *(f"{name} {value}" for name, value in self.options.items())])

    @property
    def baseline(self) -> "Row":
        return Row("none", _CONTROLS if self.options == _CONTROLS else {})


ROWS = [
    *map(Row, ("none", "auto", "self", "copy,self", "model,self", "model+copy", "model", "copy")),
    *map(Row, (*_NGRAMS, "random")),
    *(Row(draft, _CONTROLS, (0,)) for draft in ("none", "auto")),
    # Greedy decoding has one verifier: the draft's token must be the target's.
    *(Row("model", {"verifier": name}, (1,)) for name in ("token", "block", "rejection")),
    Row("model", {"lenience": 0.5}),
    *(Row("model", {"gamma": gamma}, (0,)) for gamma in range(3, 9)),
    Row("model", {"draft_nodes": 63}, (0,)),
]


def _count_table(arguments: argparse.Namespace, task: str, name: str, folder: str) -> str:
    """From the reference outputs of the rows after those that are decoded."""
    path, field, used = {
        "translation": (arguments.wmt, "de", arguments.sentences),
        "summarization": (arguments.cnn, "highlights", arguments.articles),
    }[task]
    target = Target.open(arguments.target)
    output = Path(folder, f"{name}.npz")
    config = target.checkpoint.config
    tokenizer = target.tokenizer
    order = _NGRAMS.index(name) + 1
    assert tokenizer is not None
    texts = samples.shuffled(path, field)[arguments.skip + used :]
    ids = [InputProcessor.of(target).tokens(text, field) for text in texts]
    start = config.special.start
    NgramTable.count(ids, order, config.vocab_size, tokenizer.fingerprint, [start]).save(output)
    return str(output)


def _load(arguments: argparse.Namespace, task: str, drafts: Iterable[str]) -> dict[str, Generator]:
    with tempfile.TemporaryDirectory() as folder:
        names = {
            draft: _count_table(arguments, task, draft, folder)
            if draft in _NGRAMS
            else draft.replace("model", arguments.draft)
            for draft in drafts
        }
        generators = load_generators(Target.open(arguments.target), [*names.values()])
        return dict(zip(names, generators, strict=True))


def _time(generator: Generator, text: str, options: Options, tally: Tally) -> None:
    scheduler = generator.scheduler()
    (request,) = scheduler.run(generator.prompts([text], options), options)
    (output,) = request.completions
    prefill = scheduler.stats.prefill_seconds
    tally.add([output.tokens], output.seconds, calls=output.calls, prefill_seconds=prefill)


def _run_task(arguments: argparse.Namespace, task: str, texts: list[str]) -> dict[str, Any]:
    rows = [row for row in ROWS if samples.is_entered(row.name, arguments)]
    rows = [row for row in rows if task in samples.TASKS or row.draft not in _NGRAMS]
    rows = list({row.name: row for row in (*(row.baseline for row in rows), *rows)}.values())
    generators = _load(arguments, task, [row.draft for row in rows])
    columns = {}
    if "auto" in generators:
        print(f"auto is {generators['auto'].draft_name}.", file=sys.stderr)
    usual: dict[str, Any] = {
        "max_new_tokens": samples.limit_of(task),
        "chat": task == samples.CHAT,
        "max_input_tokens": samples.INPUT_TOKENS,
    }
    for temperature in arguments.temperatures:
        print(f"{task} at temperature {temperature}.", file=sys.stderr)
        entered = [row for row in rows if temperature in row.temperatures]
        tallies = {row.name: Tally() for row in entered}
        for seed, text in enumerate(texts):
            for row in random.Random(seed).sample(entered, len(entered)):
                options = Options(temperature=temperature, seed=seed, **usual, **row.options)
                _time(generators[row.draft], text, options, tallies[row.name])
        columns[f"{task.capitalize()}, T = {temperature}"] = {
            row.name: _compared(tallies[row.name], tallies[row.baseline.name]) for row in entered
        }
    return columns


def _compared(tally: Tally, plain: Tally) -> dict[str, Any]:
    ours, theirs = (one.tokens / (one.seconds - one.prefill_seconds) for one in (tally, plain))
    return tally.summary(plain) | {"speedup": tally.speed / plain.speed, "decoding": ours / theirs}


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    columns: dict[str, Any] = {}
    for task, texts in tasks.items():
        columns |= _run_task(arguments, task, texts)
    template = "{speedup:.2f}× ({decoding:.2f}×), {tokens_per_call:.2f}, {equal}/{inputs}"
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = (
        [name, *(template.format(**c[name]) if name in c else "" for c in columns.values())]
        for name in names
    )
    caption = "Speed-up (of the decoding alone), tokens for each call, and equal outputs."
    return Report(f"{caption}\n\n{table(['Draft', *columns], rows)}", {"columns": columns})
