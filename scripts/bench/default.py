"""The default against plain decoding and fixed γ, for each back end, dtype and batch size."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import speculative
from bench import samples
from bench.report import Report, Tally, table

SIZES = (1, 2, 4, 8, 16)
_LIMIT = 48  # New tokens. A base model would never end.


def _batches(texts: list[str], size: int) -> Iterator[list[str]]:
    endless = itertools.cycle(texts)
    while True:
        yield [*itertools.islice(endless, size)]


def _race(
    generator: speculative.Generator,
    arguments: argparse.Namespace,
    task: str,
    batches: Iterator[list[str]],
) -> dict[int | str, Tally]:
    """Takes turns on each batch until the default has run for `--seconds`. Trials are counted."""
    gammas: list[int | str] = ["auto", 0, *arguments.gammas]
    tallies = {gamma: Tally() for gamma in gammas}
    usual: dict[str, Any] = {"max_new_tokens": _LIMIT, "max_input_tokens": samples.INPUT_TOKENS}
    usual |= {"temperature": arguments.temperature, "verifier": arguments.verifier}
    for turn, batch in enumerate(batches):
        usual["seed"] = turn if arguments.temperature else None
        for gamma in gammas[:: (-1) ** turn]:
            began = time.perf_counter() - generator.programs.seconds
            results = generator.generate(
                batch, gamma=gamma, batch_size=len(batch), chat=task == samples.CHAT, **usual
            )
            seconds = time.perf_counter() - generator.programs.seconds - began
            calls = sum(result.target_calls for result in results)
            tallies[gamma].add([result.tokens for result in results], seconds, calls=calls)
        if tallies["auto"].seconds >= arguments.seconds:
            break
    return tallies


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    cells: dict[str, dict[int, dict[str, Any]]] = {}
    for kernels, dtype in itertools.product(arguments.kernels, arguments.dtypes):
        generator = speculative.load(arguments.target, kernels=kernels, dtype=dtype)
        generator.prefix_cache_bytes = 0
        _ = generator.policy.measured_planner  # Like compiling, it is done once on a machine.
        for (task, texts), size in itertools.product(tasks.items(), arguments.sizes):
            # A warm-up has the same batches, or whoever met a shape first would pay for its memory.
            for _ in range(arguments.warm_ups + 1):
                tallies = _race(generator, arguments, task, _batches(texts, size))
            auto = tallies.pop("auto")
            plain = tallies[0]
            best = max(tallies, key=lambda gamma: tallies[gamma].speed)
            cell = auto.summary(plain) | {"over_plain": auto.speed / plain.speed, "best": best}
            cell["over_best"] = auto.speed / tallies[best].speed
            cells.setdefault(f"{task}, {kernels}, {dtype}", {})[size] = cell
            print(task, kernels, dtype, size, cell, file=sys.stderr)
    template = "{over_plain:.2f}×" + " ({over_best:.2f}× γ = {best})" * bool(arguments.gammas)
    rows = ([name, *(template.format(**c) for c in row.values())] for name, row in cells.items())
    caption = "The default's speed over plain decoding, and over the best fixed γ, by batch size."
    return Report(f"{caption}\n\n{table(['', *map(str, arguments.sizes)], rows)}", {"cells": cells})
