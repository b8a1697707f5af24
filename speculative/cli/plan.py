"""usage: speculative plan --target MODEL (--tpu SLICE | --gpu CARD) [flags]

Compiles the decode loop for a TPU slice or a GPU from shapes alone, on any machine, and
says whether the pair fits and what it is expected to cost. It exits with 1 if
it does not fit. Batch size 1 by default. For example:

  speculative plan --target t5_1_1_xxl --draft t5_1_1_small --tpu v5e-8 --json
"""

import importlib.util
import json
from typing import Any

from speculative.cli import flags, settings
from speculative.errors import Error, one_line, require_extra
from speculative.hardware import gpus, tpus
from speculative.options.validation import require

FLAGS = (
    *flags.without(flags.TARGET, "vocabulary"),
    *flags.DRAFT,
    flags.text("tpu", "A slice such as v4-8, v5e-8, v5p-8 or v6e-16. One v4 chip is v4-2."),
    flags.text("gpu", f"One of {', '.join(gpus.CARDS)}."),
    flags.text("student", "Also plan distill's training step: auto, sibling, head or a model."),
    flags.switch("json", "Print the report as JSON."),
    flags.number("alpha", "The acceptance rate to predict a speed-up for. Default 0.75."),
    *flags.of_options("sampling"),
    flags.whole("max_new_tokens", "The length of each output. Default 256."),
    flags.whole("max_input_tokens", "The length of each input. Default 512."),
    flags.whole("batch_size", "Inputs decoded together. Default 1."),
    *flags.of_options("config", "beams"),
    *flags.HARDWARE,
    *flags.GIN,
)


def run(arguments: flags.Arguments) -> None:
    flags.refuse_texts(arguments)
    calls = settings.read(arguments)
    tpu, gpu, alpha = map(arguments.flags.get, ("tpu", "gpu", "alpha"))
    if (tpu is None) == (gpu is None):
        raise Error("plan needs either a tpu or a gpu; add --tpu v5e-8, or --gpu h100.")
    hardware = tpus.find(tpu) if tpu is not None else gpus.find(str(gpu))
    require("alpha", alpha, alpha is None or 0 <= alpha <= 1, "0 to 1")
    if tpu:
        require_extra("tpu", "plan", "libtpu")
    elif not importlib.util.find_spec("jax_cuda12_plugin"):
        require_extra("cuda", "plan", "jax_cuda13_plugin")
    if student := arguments.flags.get("student"):
        require_extra("distill", "Planning a student", "optax")
    tpus.compile_only()

    from speculative.profiling import planning

    work = planning.PlanSettings.of(calls["load"], calls["generate"])
    if isinstance(hardware, gpus.Card):
        name = hardware.kind
        report = planning.plan_gpu(hardware, work, alpha)
        remedy = f"use --dtype int8 or a smaller batch, or {gpus.MORE_MEMORY}"
    else:
        name = hardware.name
        report = planning.plan_tpu(hardware, work, alpha)
        smallest = report.get("smallest_slice")
        remedy = (
            f"the smallest slice that fits is {smallest}" if smallest else "use a smaller batch"
        )
    if student:
        from speculative.distillation.planning import plan_training

        if isinstance(hardware, gpus.Card):
            report["training"] = plan_training(student, hardware, gpus.devices(hardware), work)
        else:
            report["training"] = plan_training(student, hardware.chip, tpus.devices(hardware), work)
    print(
        json.dumps(report) if arguments.flags.get("json") else _describe(name, report), flush=True
    )
    if not report["fits"]:
        raise Error(f"The pair does not fit on {name}; {remedy}.")
    if student and not report["training"]["fits"]:
        raise Error(f"Training the student does not fit on {name}; use more devices.")


def _describe(name: str, report: dict[str, Any]) -> str:
    used, available, weights = (
        f"{report[key] / 2**30:.1f} GiB"
        for key in ("bytes_per_chip", "memory_per_chip", "weight_bytes_per_chip")
    )
    speed = report["estimate"]
    mesh = report["mesh"]
    verdict = "fits" if report["fits"] else "too small"
    source = "by the compiler" if report["compiled"] else "for the weights alone"
    tree = f", a tree of {report['draft_nodes']}" if report["draft_nodes"] else ""
    lines = [
        f"{name}, {report['chips']} chip(s): {verdict}",
        f"Mesh: data {mesh['data']} × model {mesh['model']}, {report['dtype']}, "
        f"{report['kernels']} kernels, batch {report['batch_size']}",
        f"Lengths: {report['max_input_tokens']} tokens in, {report['max_new_tokens']} out",
        f"Draft: {one_line(report['draft'])}, γ {report['gamma']}{tree}",
        f"Memory on a chip: {used} of {available}, {source} (weights {weights})",
        f"Estimate from {speed['basis']}: {speed['plain_tokens_per_second']:.0f} tokens a second "
        f"plainly, and {speed['tokens_per_second']:.0f} with the draft if α is "
        f"{speed['assumed_alpha']}",
    ]
    for key, label in (("launches", "Kernel launches"), ("host_waits", "Waits for the host")):
        if counts := speed.get(key):
            parts = (f"{part.replace('_', ' ')} {count:.0f}" for part, count in counts.items())
            lines.append(f"{label}: {', '.join(parts)}")
    if seconds := speed["seconds"]:
        parts = (f"{part.replace('_', ' ')} {1000 * value:.2f}" for part, value in seconds.items())
        lines += [
            f"Estimated milliseconds: {', '.join(parts)}",
            f"Estimated speed-up with the encoders, for {speed['output_tokens']} new tokens: "
            f"{speed['speedup']:.2f}×",
        ]
    if step := report.get("training"):
        needed = step["bytes_per_chip"]
        size = f"{needed / 2**30:.1f} GiB" if needed else "more than all"
        verdict = "fits" if step["fits"] else "too small"
        lines.append(
            f"Training {one_line(step['student'])}, {step['trained_weights'] / 1e6:.0f}M weights, "
            f"batch {step['batch_size']}: {size} of {available}, {verdict}"
        )
    return "\n".join(lines)
