"""A checkpoint's own generation config at batch size 1: with its beams, and with one."""

import argparse
import itertools
import sys
from typing import Any

from bench.contenders import started, tokenize
from bench.race import (
    CTRANSLATE2,
    CTRANSLATE2_INT8,
    INT8,
    INT8_CONTENDER,
    OURS,
    OURS_CONTENDER,
    PLAIN,
)
from bench.report import Report, Tally, table
from bench.samples import is_entered
from speculative.loading.target import Target

_FOLLOWED = (
    "num_beams", "beam_search", "length_penalty", "early_stopping", "min_new_tokens",
    "no_repeat_ngram_size",
)  # fmt: skip
# Each row's worker, and its further options.
_ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    OURS: (OURS, {}),
    PLAIN: (OURS, {"gamma": 0}),
    CTRANSLATE2.name: (CTRANSLATE2.name, {}),
    INT8: (INT8, {}),
    CTRANSLATE2_INT8.name: (CTRANSLATE2_INT8.name, {}),
}


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    inputs = tokenize(arguments.target, [*itertools.chain(*tasks.values())])
    saved = Target.open(arguments.target).options({})
    followed = {name: getattr(saved, name) for name in _FOLLOWED}
    followed["limit"] = saved.max_new_tokens or 256
    contenders = [OURS_CONTENDER, CTRANSLATE2, INT8_CONTENDER, CTRANSLATE2_INT8]
    data = {}
    tables = []
    with started(contenders, arguments, is_timed=False) as workers:
        rows = [
            (n, *row) for n, row in _ROWS.items() if row[0] in workers and is_entered(n, arguments)
        ]
        for beams in arguments.beams or dict.fromkeys([1, saved.num_beams]):
            tallies = {name: Tally() for name, *_ in rows}
            for number, ids in enumerate(inputs):
                print(f"Input {number + 1} of {len(inputs)}.", file=sys.stderr)
                for name, worker, options in rows[:: -1 if number % 2 else 1]:
                    request = followed | options | {"inputs": [ids], "num_beams": beams}
                    tallies[name].add(**workers[worker].ask("decode", **request))
            data[beams] = {n: t.summary(tallies.get(PLAIN, t)) for n, t in tallies.items()}
            tables.append(_table(beams, data[beams]))
        about = {name: worker.ask("about") for name, worker in workers.items()}
    return Report("\n\n".join(tables), {"beams": data, "contenders": about})


def _table(beams: int, rows: dict[str, dict[str, Any]]) -> str:
    """An int8 contender is compared with our int8."""
    lines = []
    for name, row in rows.items():
        ours = rows.get(INT8 if "int8" in name else OURS, row)
        speed = row["tokens_per_second"]
        equal = f"{row['equal']} of {row['inputs']}"
        ratio = ours["tokens_per_second"] / speed
        lines.append(
            [name, f"{row['seconds'] / row['inputs']:.2f}", f"{speed:.1f}", f"{ratio:.2f}×", equal]
        )
    title = "Greedy" if beams == 1 else f"{beams} beams"
    return table([title, "Seconds an input", "Tokens/s", "Ours over it", "Equal"], lines)
