"""Eight threads on one generator, with mixed settings, against the same calls in a row."""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import speculative
from bench.engines import timed
from bench.report import Report, Tally, table

_THREADS = 8
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"max_new_tokens": 128},
    {"max_new_tokens": 64, "temperature": 0.7},
    {"max_new_tokens": 128, "temperature": 1.0, "top_k": 40},
    {"max_new_tokens": 96, "temperature": 0.8, "top_p": 0.9},
)


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    generator = speculative.load(arguments.target, "none")
    texts = [*itertools.chain(*tasks.values())]
    generator.prefix_cache_bytes = 0

    def call(number: int) -> list[int]:
        settings = _SETTINGS[number % len(_SETTINGS)]
        return generator.generate([texts[number]], seed=number, **settings)[0].tokens

    def tally(threads: int, calls: int) -> Tally:
        """On the wall clock, less compilation."""
        compiled = generator.programs.seconds
        with ThreadPoolExecutor(threads) as pool:
            outputs, seconds = timed(lambda: list(pool.map(call, range(calls))))
        return Tally(outputs, seconds - (generator.programs.seconds - compiled))

    tally(_THREADS, min(_THREADS, len(texts)))  # A warm-up.
    serial, together = (tally(threads, len(texts)) for threads in (1, _THREADS))
    data = {"serial": serial.summary(serial), f"{_THREADS} threads": together.summary(serial)}
    rows = (
        [
            name,
            f"{row['tokens_per_second']:.1f}",
            f"{row['tokens_per_second'] / serial.speed:.2f}×",
            f"{row['equal']} of {row['inputs']}",
        ]
        for name, row in data.items()
    )
    return Report(table(["", "Tokens/s", "Over serial", "Equal"], rows), {"calls": data})
