"""Runs each contender in a process of its own, which sleeps while another is timed."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.samples import INPUT_TOKENS, is_entered
from speculative import Error
from speculative.hardware import host
from speculative.io import cache
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor

_SCRIPTS = Path(__file__).parents[1]
_FIRST_INPUT = "translate English to German: The house is wonderful."
_FIRST_LIMIT = 8


class Contender(NamedTuple):
    name: str
    engine: str  # A module in engines/.
    settings: dict[str, Any]

    @property
    def python(self) -> str:
        variable = {"ours": "", "release": "", "t5x": "T5X_PYTHON"}.get(self.engine, "PEERS_PYTHON")
        return os.environ.get(variable) or sys.executable

    def is_installed(self) -> bool:
        if self.engine in ("ours", "release", "llama_cpp"):
            return self.engine != "llama_cpp" or "LLAMA_CPP" in os.environ
        probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec({self.engine!r}))"
        return subprocess.run([self.python, "-c", probe]).returncode == 0


def tokenize(target: str, texts: Sequence[str], chat: bool = False) -> list[list[int]]:
    """Every contender gets the same ids, so tokenizers are not part of the race."""
    input_processor = InputProcessor.of(Target.open(target))
    options = Options(chat=chat, max_input_tokens=INPUT_TOKENS)
    return [input_processor.prompt(0, text, options).tokens for text in texts]


class Worker:
    def __init__(self, contender: Contender, target: str) -> None:
        """Start-up is the time from a new process to one short translation."""
        (first_input,) = tokenize(target, [_FIRST_INPUT])
        threads = str(host.thread_count())
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(_SCRIPTS), str(_SCRIPTS.parent)]),
            "PYTHONDONTWRITEBYTECODE": "",  # A warm start has its bytecode.
            "SPECULATIVE_THREADS": threads,
            "OMP_NUM_THREADS": threads,
            "BENCHMARK_CACHE": str(cache.folder("benchmark")),
        }
        settings = json.dumps({"target": target, **contender.settings})
        self._name = contender.name
        began = time.perf_counter()
        self._process = subprocess.Popen(
            [contender.python, "-m", "bench.engines", contender.engine, settings],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment,
        )  # fmt: skip
        self.ask("decode", inputs=[first_input], limit=_FIRST_LIMIT, warm=False)
        self.startup_seconds = time.perf_counter() - began

    def ask(self, method: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise Error(f"{self._name} stopped; mend what it printed, or pass it to --without.")
        return json.loads(answer)

    def close(self) -> None:
        self._process.communicate()


@contextlib.contextmanager
def started(
    contenders: Sequence[Contender], arguments: argparse.Namespace, is_timed: bool = True
) -> Iterator[dict[str, Worker]]:
    """The installed contenders. If start-up `is_timed`, an earlier start fills their caches."""
    workers = {}
    target = arguments.target
    with contextlib.ExitStack() as stack:
        for contender in contenders:
            if not is_entered(contender.name, arguments) or not contender.is_installed():
                print(f"Leaving out {contender.name}.", file=sys.stderr)
                continue
            print(f"Starting {contender.name}.", file=sys.stderr)
            if is_timed:
                Worker(contender, target).close()
            workers[contender.name] = Worker(contender, target)
            stack.callback(workers[contender.name].close)
        yield workers
