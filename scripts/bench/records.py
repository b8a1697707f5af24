"""Constrained output: a chat model extracts a record of six fields from each news sentence."""

import argparse
import json
import statistics
from typing import Any

from bench import samples
from bench.contenders import Contender, Worker, started, tokenize
from bench.race import OURS, OURS_CONTENDER, PLAIN, PLAIN_CONTENDER
from bench.report import Report, Tally, table
from speculative import Error

_MAX_LENGTH = 40  # Characters of a text field.
_TEXTS = ("person", "organization", "place", "date")
_LABELS = {
    "topic": ["politics", "business", "sports", "science", "culture", "other"],
    "sentiment": ["positive", "neutral", "negative"],
}
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": _MAX_LENGTH} for name in _TEXTS}
    | {name: {"enum": labels} for name, labels in _LABELS.items()},
    "required": [*_TEXTS, *_LABELS],
    "additionalProperties": False,
}
_INSTRUCTION = f"Extract the {', '.join(SCHEMA['properties'])} of this sentence as JSON."
_LIMIT = 256
_LLAMA_CPP = "llama.cpp"


def _grammar() -> str:
    """The schema in our layout. llama.cpp's own lets the model spend tokens on white space."""
    text = rf'"\"" ([^"\\\x00-\x1F\x7F-\x9F] | "\\" ["\\/bfnrt]){{0,{_MAX_LENGTH}}} "\""'
    values = dict.fromkeys(_TEXTS, text)
    for name, labels in _LABELS.items():
        values[name] = f"({' | '.join(json.dumps(json.dumps(label)) for label in labels)})"
    fields = (f"{json.dumps(json.dumps(name) + ': ')} {value}" for name, value in values.items())
    return 'root ::= "{" ' + ' ", " '.join(fields) + ' "}"'


# Each row's contender, and what constrains it.
_ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    OURS: (OURS, {"json_schema": SCHEMA}),
    PLAIN: (PLAIN, {"json_schema": SCHEMA}),
    "llama.cpp, in our layout": (_LLAMA_CPP, {"grammar": _grammar()}),
    "llama.cpp, from the schema": (_LLAMA_CPP, {"json_schema": SCHEMA}),
}


def _step_cost(worker: Worker, inputs: list[list[int]], outputs: list[list[int]]) -> float:
    """The median time of a plain step under the constraint, over that of one without it."""
    ratios = []
    for number, (ids, output) in enumerate(zip(inputs, outputs, strict=True)):
        seconds = {}
        for schema in (SCHEMA, None)[:: -1 if number % 2 else 1]:
            request = {"inputs": [ids], "limit": len(output), "json_schema": schema}
            seconds[bool(schema)] = worker.ask("step_seconds", **request)
        ratios.append(seconds[True] / seconds[False])
    return statistics.median(ratios)


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    if not arguments.wmt or not arguments.sentences:
        raise Error("records needs sentences; give --wmt FILE.")
    sentences = samples.shuffled(arguments.wmt, "en")[arguments.skip :][: 1 + arguments.sentences]
    texts = [f"{_INSTRUCTION}\n\n{sentence}" for sentence in sentences]
    warm_up, *inputs = tokenize(arguments.target, texts, chat=True)
    contenders = OURS_CONTENDER, PLAIN_CONTENDER, Contender(_LLAMA_CPP, "llama_cpp", {})
    with started(contenders, arguments, is_timed=False) as workers:
        tallies = {name: Tally() for name, (worker, _) in _ROWS.items() if worker in workers}

        def decode(name: str, ids: list[int]) -> dict:
            worker, constraint = _ROWS[name]
            return workers[worker].ask("decode", inputs=[ids], limit=_LIMIT, **constraint)

        for name in tallies:  # This builds the automaton.
            decode(name, warm_up)
        for number, ids in enumerate(inputs):
            for name in list(tallies)[:: -1 if number % 2 else 1]:
                tallies[name].add(**decode(name, ids))
        reference = tallies.get(PLAIN) or next(iter(tallies.values()))
        cost = _step_cost(workers[PLAIN], inputs, reference.outputs) if PLAIN in workers else None

    data = {name: tally.summary(reference) for name, tally in tallies.items()}
    first = next(iter(data.values()))
    rows = (
        [
            name,
            f"{row['seconds'] / row['inputs']:.2f}",
            f"{row['seconds'] / first['seconds']:.2f}×",
            f"{row['tokens'] / row['inputs']:.1f}",
            f"{row['tokens_per_call']:.2f}" if row["tokens_per_call"] else "",
            f"{row['equal']} of {row['inputs']}",
        ]
        for name, row in data.items()
    )
    header = ["", "A record, s", "Ours over it", "Tokens", "Tokens per call", "Equal"]
    text = f"Prompts are included, and no engine caches them.\n\n{table(header, rows)}"
    if cost is not None:
        text += f"\n\nThe constraint changes a plain step's time by {cost - 1:+.1%}."
    return Report(text, {"contenders": data, "constrained_step": cost})
