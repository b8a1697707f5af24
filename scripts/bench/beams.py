"""Four beams at batch size 1. All engines score and stop by the same rule."""

import argparse
import itertools
import sys
from typing import Any

from bench.contenders import Contender, started, tokenize
from bench.race import CTRANSLATE2, OURS, PLAIN
from bench.report import Report, Tally, table
from bench.samples import is_entered, limit_of

_TREES = ((4, 2), (6, 1), (8, 1), (8, 2), (8, 3))  # U and γ.
# CTranslate2 has one rule: it stops once four beams have finished, which is `early_stopping`.
_SEARCH = {
    "num_beams": 4,
    "beam_search": "transformers",
    "length_penalty": 1.0,
    "early_stopping": True,
}


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    inputs = tokenize(arguments.target, [*itertools.chain(*tasks.values())])
    peers = [CTRANSLATE2, Contender("transformers", "transformers", {})]
    ours = Contender(OURS, "ours", {})
    with started([ours, *peers], arguments, is_timed=False) as workers:
        rows: dict[str, tuple[str, dict[str, Any]]] = {
            PLAIN: (OURS, {"gamma": 0}),
            "ours, default": (OURS, {}),
            **{f"ours, U {u}, γ {g}": (OURS, {"draft_beams": u, "gamma": g}) for u, g in _TREES},
            **{peer.name: (peer.name, {}) for peer in peers if peer.name in workers},
        }
        rows = {name: row for name, row in rows.items() if is_entered(name, arguments)}
        tallies = {name: Tally() for name in rows}
        limit = max(map(limit_of, tasks))
        for number, ids in enumerate(inputs):
            print(f"Input {number + 1} of {len(inputs)}.", file=sys.stderr)
            for name, (worker, options) in list(rows.items())[:: -1 if number % 2 else 1]:
                answer = workers[worker].ask(
                    "decode", inputs=[ids], limit=limit, **_SEARCH, **options
                )
                tallies[name].add(**answer)
        about = {name: worker.ask("about") for name, worker in workers.items()}

    plain = tallies[PLAIN]
    data: dict[str, dict[str, Any]] = {
        name: tally.summary(plain)
        | {"steps_per_call": 1 + tally.accepted / tally.calls if tally.calls else None}
        for name, tally in tallies.items()
    }
    lines = (
        [
            name,
            f"{row['seconds'] / len(inputs):.2f}",
            row["tokens"],
            f"{plain.seconds / row['seconds']:.2f}×",
            f"{row['steps_per_call']:.2f}" if row["steps_per_call"] else "",
            f"{row['equal']} of {len(inputs)}",
        ]
        for name, row in data.items()
    )
    header = ["4 beams", "Seconds an input", "Tokens", "Over our plain", "Steps a call", "Equal"]
    return Report(table(header, lines), {"beams": data, "contenders": about})
