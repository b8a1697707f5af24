"""Throughput at several batch sizes, and on a whole file."""

import argparse
import itertools
import sys

from bench import race, samples
from bench.contenders import Contender, started, tokenize
from bench.race import OURS, PLAIN
from bench.report import Report, Tally, table

SIZES = (1, 4, 16, 32, 64)
_SHORTEST_TURN = 4  # Inputs.
_CONTENDERS = (
    race.OURS_CONTENDER, race.PLAIN_CONTENDER, race.INT8_CONTENDER, race.CTRANSLATE2,
    race.CTRANSLATE2_INT8,
)  # fmt: skip


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    # Sorted here, so that taking turns batch by batch gives the batches that each would make.
    inputs = sorted(tokenize(arguments.target, [*itertools.chain(*tasks.values())]), key=len)
    limit = max(map(samples.limit_of, tasks))
    tallies: dict[int, dict[str, Tally]] = {}
    with started(_CONTENDERS, arguments) as workers:
        for size in arguments.sizes:
            print(f"Batch size {size}.", file=sys.stderr)
            tallies[size], turn = {name: Tally() for name in workers}, max(size, _SHORTEST_TURN)
            for number, first in enumerate(range(0, len(inputs), turn)):
                request = {"inputs": inputs[first : first + turn], "batch_size": size}
                for name in list(workers)[:: -1 if number % 2 else 1]:
                    tallies[size][name].add(**workers[name].ask("decode", limit=limit, **request))
            for name, tally in tallies[size].items():  # The whole suite can take an hour.
                print(f"  {name}: {tally.speed:.1f} tokens/s", file=sys.stderr)
        about = {name: worker.ask("about") for name, worker in workers.items()}

    first_size = tallies[arguments.sizes[0]]
    reference = first_size.get(PLAIN) or first_size[OURS]
    data = {
        size: {name: tally.summary(reference) for name, tally in row.items()}
        for size, row in tallies.items()
    }
    rows = (
        [size, *(f"{one['tokens_per_second']:.1f} ({one['equal']})" for one in row.values())]
        for size, row in data.items()
    )
    caption = f"Tokens a second, and in brackets the equal outputs among {len(inputs)}."
    text = f"{caption}\n\n{table(['Batch', *about], rows)}"
    return Report(text, {"batches": data, "contenders": about})


def against_release(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    """One call with default settings, so that each forms its own batches."""
    inputs = tokenize(arguments.target, [*itertools.chain(*tasks.values())])
    contenders = [race.OURS_CONTENDER]
    limit = max(map(samples.limit_of, tasks))
    if arguments.release:
        contenders.append(Contender("the release", "release", {"checkout": arguments.release}))
    with started(contenders, arguments, is_timed=False) as workers:
        tallies = {name: Tally() for name in workers}
        for name, worker in workers.items():
            tallies[name].add(**worker.ask("decode", inputs=inputs, limit=limit))
    first = next(iter(tallies.values()))
    data = {name: tally.summary(first) for name, tally in tallies.items()}
    rows = (
        [
            name,
            f"{row['tokens_per_second']:.1f}",
            f"{first.speed / row['tokens_per_second']:.2f}×",
            f"{row['equal']} of {row['inputs']}",
        ]
        for name, row in data.items()
    )
    return Report(table(["", "Tokens/s", "The first over it", "Equal"], rows), {"contenders": data})
