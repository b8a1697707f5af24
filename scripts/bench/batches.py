"""Throughput at several batch sizes."""

import argparse
import itertools
import sys

from bench.contenders import Contender, started, tokenize
from bench.race import CTRANSLATE2, OURS, PLAIN, PLAIN_CONTENDER
from bench.report import Report, Tally, table

SIZES = (1, 4, 16, 64)
_SHORTEST_TURN = 4  # Inputs.


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    # Sorted here, so that taking turns batch by batch gives the batches that each would make.
    inputs = sorted(tokenize(arguments.target, [*itertools.chain(*tasks.values())]), key=len)
    ours = Contender(OURS, "ours", {"draft": f"{arguments.draft}+copy"})
    tallies: dict[int, dict[str, Tally]] = {}
    with started(
        [ours, PLAIN_CONTENDER, CTRANSLATE2], arguments.target, arguments.without
    ) as workers:
        for size in arguments.sizes:
            print(f"Batch size {size}.", file=sys.stderr)
            tallies[size], turn = {name: Tally() for name in workers}, max(size, _SHORTEST_TURN)
            for number, first in enumerate(range(0, len(inputs), turn)):
                request = {"inputs": inputs[first : first + turn], "batch_size": size}
                for name in list(workers)[:: -1 if number % 2 else 1]:
                    tallies[size][name].add(**workers[name].ask("decode", **request))
            for name, tally in tallies[size].items():  # The whole suite can take an hour.
                print(f"  {name}: {tally.speed:.1f} tokens/s", file=sys.stderr)
        about = {name: worker.ask("about") for name, worker in workers.items()}

    reference = tallies[arguments.sizes[0]][PLAIN]
    data = {
        size: {name: tally.summary(reference) for name, tally in row.items()}
        for size, row in tallies.items()
    }
    others = [name for name in about if name != OURS]
    header = ["Batch", "Ours, tokens/s", *(f"Over {name}" for name in others), "Equal"]
    rows = (
        [
            size,
            f"{row[OURS].speed:.0f}",
            *(f"{row[OURS].speed / row[name].speed:.2f}×" for name in others),
            f"{data[size][OURS]['equal']} of {len(inputs)}",
        ]
        for size, row in tallies.items()
    )
    return Report(table(header, rows), {"batches": data, "contenders": about})
