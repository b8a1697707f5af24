"""Batch 1, greedy: every contender decodes each input in turn."""

import argparse
import sys
from pathlib import Path
from typing import Any

from bench import samples
from bench.contenders import Contender, Worker, started, tokenize
from bench.report import Report, Tally, chart, table
from speculative.hardware import host

OURS, PLAIN, INT8 = "ours", "ours, plain", "ours, int8"
OURS_CONTENDER = Contender(OURS, "ours", {})
PLAIN_CONTENDER = Contender(PLAIN, "ours", {"draft": "none"})
INT8_CONTENDER = Contender(INT8, "ours", {"dtype": "int8"})
CTRANSLATE2 = Contender("CTranslate2 float32", "ctranslate2", {"compute_type": "float32"})
CTRANSLATE2_INT8 = Contender("CTranslate2 int8", "ctranslate2", {"compute_type": "int8"})


def against_plain(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    contenders = [
        OURS_CONTENDER,
        PLAIN_CONTENDER,
        Contender("ours, XLA", "ours", {"kernels": "xla"}),
        Contender("ours, plain XLA", "ours", {"draft": "none", "kernels": "xla"}),
    ]
    return _race(contenders, arguments, tasks)


def against_peers(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    of_t5 = [INT8_CONTENDER, CTRANSLATE2_INT8, CTRANSLATE2, Contender("T5X", "t5x", {})]
    of_llama = [
        Contender("llama.cpp, drafted", "llama_cpp", {"draft": arguments.draft}),
        Contender("llama.cpp", "llama_cpp", {}),
    ]
    contenders = [
        OURS_CONTENDER,
        PLAIN_CONTENDER,
        *(of_llama if samples.CHAT in tasks else of_t5),
        Contender("transformers, assisted", "transformers", {"draft": arguments.draft}),
        Contender("transformers", "transformers", {}),
    ]
    report = _race(contenders, arguments, tasks)
    title = (
        f"{arguments.target}, greedy, batch 1, {host.thread_count()} threads of {host.cpu_name()}"
    )
    chart(report.data["tasks"], title, Path(f"{arguments.output}.png"))
    return report


def _race(
    contenders: list[Contender], arguments: argparse.Namespace, tasks: dict[str, list[str]]
) -> Report:
    if arguments.release:
        contenders.insert(2, Contender("the release", "release", {"checkout": arguments.release}))
    with started(contenders, arguments) as workers:
        results = {
            task: _run_task(workers, task, tokenize(arguments.target, texts, task == samples.CHAT))
            for task, texts in tasks.items()
        }
        about = {
            name: worker.ask("about") | {"startup_seconds": worker.startup_seconds}
            for name, worker in workers.items()
        }
        for name in filter(lambda name: name.startswith(OURS), workers):
            about[name]["compile_seconds"] = workers[name].ask("compile_seconds")
    tables = [_speed_table(task, rows) for task, rows in results.items()]
    return Report(
        "\n\n".join([*tables, _cost_table(about)]), {"tasks": results, "contenders": about}
    )


def _run_task(
    workers: dict[str, Worker], task: str, inputs: list[list[int]]
) -> dict[str, dict[str, Any]]:
    tallies = {name: Tally() for name in workers}
    limit = samples.limit_of(task)
    for number, ids in enumerate(inputs):
        print(f"Input {number + 1} of {len(inputs)}.", file=sys.stderr)
        for name in list(workers)[:: -1 if number % 2 else 1]:
            tallies[name].add(**workers[name].ask("decode", inputs=[ids], limit=limit))
    reference = tallies.get("transformers") or tallies.get(PLAIN) or next(iter(tallies.values()))
    return {
        name: tally.summary(reference)
        | {"first_token_seconds": workers[name].ask("first_token", inputs=inputs[:1])}
        for name, tally in tallies.items()
    }


def _speed_table(task: str, rows: dict[str, dict[str, Any]]) -> str:
    first = next(iter(rows.values()))  # Ours, in the first of its settings that was entered.
    header = [task.capitalize(), "Tokens/s", "Ours over it", "First token, s", "Equal"]
    return table(
        header,
        (
            [
                name,
                f"{row['tokens_per_second']:.1f}",
                f"{first['tokens_per_second'] / row['tokens_per_second']:.2f}×",
                f"{row['first_token_seconds']:.2f}",
                f"{row['equal']} of {row['inputs']}",
            ]
            for name, row in rows.items()
        ),
    )


def _cost_table(about: dict[str, dict[str, Any]]) -> str:
    return table(
        ["", "Start-up, s", "Peak memory, GB", "Compilation, s", "Versions"],
        (
            [
                name,
                f"{row['startup_seconds']:.1f}",
                f"{row['peak_bytes'] / 1e9:.2f}",
                f"{row['compile_seconds']:.1f}" if "compile_seconds" in row else "",
                ", ".join(map(" ".join, row["versions"].items())),
            ]
            for name, row in about.items()
        ),
    )
