"""How cost grows with the output's length, the length limit and the number of inputs."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import speculative
from bench.report import Report, table
from bench.samples import INPUT_TOKENS

_LONG_OUTPUTS, _SHORT_OUTPUTS = 3, 12  # Inputs timed.


def _ratio(
    generator: speculative.Generator,
    texts: list[str],
    limits: tuple[int, int],
    endless: bool = False,
    **options: Any,
) -> float:
    """Seconds per token under the second length limit, over those under the first."""
    seconds = dict.fromkeys(limits, 0.0)
    tokens = dict.fromkeys(limits, 0)
    for text, limit in itertools.product(texts, limits):
        lengths = {"max_input_tokens": INPUT_TOKENS, "max_new_tokens": limit}
        (result,) = generator.generate([text], min_new_tokens=limit * endless, **lengths | options)
        seconds[limit] += result.seconds
        tokens[limit] += len(result.tokens)
    first, second = (seconds[limit] / tokens[limit] for limit in limits)
    return second / first


def _length_ratios(arguments: argparse.Namespace, texts: list[str]) -> dict[str, float]:
    generator = speculative.load(arguments.target)
    few = texts[:_LONG_OUTPUTS]
    generator.prefix_cache_bytes = 0
    return {
        "Cost per token, 512 tokens over 64, plain": _ratio(
            generator, few, (64, 512), True, gamma=0
        ),
        "Cost per token, 512 tokens over 64, drafted": _ratio(generator, few, (64, 512), True),
        "Cost per token, max_new_tokens 100,000 over 256": _ratio(
            generator, texts[:_SHORT_OUTPUTS], (256, 100_000)
        ),
    }


def _run_file(target: str, texts: list[str]) -> tuple[float, float]:
    """The command's seconds per token, without start-up, and its peak memory."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file, tempfile.TemporaryFile() as out:
        print(*map(json.dumps, texts), sep="\n", file=file, flush=True)
        command = ("-m", "speculative", "generate", "--json", "--target", target,
                   "--input", file.name, f"--max_input_tokens={INPUT_TOKENS}",
                   "--max_new_tokens=256")  # fmt: skip
        process = subprocess.Popen(
            [sys.executable, *command], stdout=out, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise speculative.Error(
                f"`speculative generate --target {target}` failed; run it alone."
            )
        out.seek(0)
        results = list(map(json.loads, out))
    return sum(r["seconds"] for r in results) / sum(
        len(r["tokens"]) for r in results
    ), usage.ru_maxrss


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    texts = [*itertools.chain(*tasks.values())]
    few = len(texts) // 10
    # First, while this process is small: a child's peak memory counts its parent's.
    small, large = (_run_file(arguments.target, texts[:count]) for count in (few, len(texts)))
    ratios = {
        f"Cost per token, {len(texts)} inputs over {few}": large[0] / small[0],
        f"Peak memory, {len(texts)} inputs over {few}": large[1] / small[1],
    } | _length_ratios(arguments, texts)
    return Report(
        table(["", "Ratio"], ([k, f"{v:.2f}"] for k, v in ratios.items())), {"ratios": ratios}
    )
