"""usage: speculative plan --target MODEL --tpu SLICE [flags]

Compiles the decode loop for a TPU slice from shapes alone, on any machine, and says
whether the pair fits and how fast the compiler expects it to be. It exits with 1 if
it does not fit. Batch size 1 by default. For example:

  speculative plan --target t5_1_1_xxl --draft t5_1_1_small --tpu v5e-8 --json
"""

import json
from typing import Any

from speculative.cli import flags, settings
from speculative.errors import Error, one_line, require_extra
from speculative.hardware import tpus
from speculative.validation import require

FLAGS = (
    *flags.without(flags.TARGET, "vocabulary"),
    *flags.DRAFT,
    flags.text("tpu", "A slice such as v4-8, v5e-8, v5p-8 or v6e-16. One v4 chip is v4-2."),
    flags.switch("json", "Print the report as JSON."),
    flags.number("alpha", "The acceptance rate to predict a speed-up for. Default 0.75."),
    *flags.of_options("sampling"),
    flags.whole("max_new_tokens", "The length of each output. Default 256."),
    flags.whole("max_input_tokens", "The length of each input. Default 512."),
    flags.whole("batch_size", "Inputs decoded together. Default 1."),
    *flags.of_options("config", "beams"),
    *flags.without(flags.HARDWARE, "kernels"),
    *flags.GIN,
)


def run(arguments: flags.Arguments) -> None:
    flags.refuse_texts(arguments)
    calls = settings.read(arguments)
    tpu = tpus.find(arguments.flags.get("tpu"))
    alpha = arguments.flags.get("alpha")
    require("alpha", alpha, alpha is None or 0 <= alpha <= 1, "0 to 1")
    require_extra("tpu", "plan", "libtpu")
    tpus.compile_only()

    from speculative.profiling.planning import Workload, plan

    report = plan(tpu, Workload.of(calls["load"], calls["generate"]), alpha)
    print(json.dumps(report) if arguments.flags.get("json") else _describe(report), flush=True)
    if not report["fits"]:
        smallest = report["smallest_slice"]
        remedy = (
            f"the smallest slice that fits is {smallest}" if smallest else "use a smaller batch"
        )
        raise Error(f"The pair does not fit on {tpu.name}; {remedy}.")


def _describe(report: dict[str, Any]) -> str:
    used, has, weights = (
        f"{report[key] / 2**30:.1f} GiB"
        for key in ("bytes_per_chip", "memory_per_chip", "weight_bytes_per_chip")
    )
    speed, mesh = report["estimate"], report["mesh"]
    verdict = "fits" if report["fits"] else "too small"
    source = "by the TPU compiler" if report["compiled"] else "for the weights alone"
    tree = f", a tree of {report['draft_nodes']}" if report["draft_nodes"] else ""
    lines = [
        f"{report['tpu']}, {report['chips']} chip(s): {verdict}",
        f"Mesh: data {mesh['data']} × model {mesh['model']}, {report['dtype']}, "
        f"batch {report['batch_size']}",
        f"Lengths: {report['max_input_tokens']} tokens in, {report['max_new_tokens']} out",
        f"Draft: {one_line(report['draft'])}, γ {report['gamma']}{tree}",
        f"Memory on a chip: {used} of {has}, {source} (weights {weights})",
        f"Estimate from {speed['basis']}: {speed['plain_tokens_per_second']:.0f} tokens a second "
        f"plainly, and {speed['tokens_per_second']:.0f} with the draft if α is "
        f"{speed['assumed_alpha']}",
    ]
    if seconds := speed["compiler_seconds"]:
        parts = (f"{name.replace('_', ' ')} {1000 * value:.2f}" for name, value in seconds.items())
        lines += [
            f"Estimated milliseconds: {', '.join(parts)}",
            f"Estimated speed-up with the encoders, for {speed['output_tokens']} new tokens: "
            f"{speed['speedup']:.2f}×",
        ]
    return "\n".join(lines)
