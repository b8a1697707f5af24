"""Compiles the loop for a GPU from each set of flags, and prints what is in the program."""

import json
import math
import re
import sys

from speculative.cli import flags, plan, settings
from speculative.hardware import gpus, tpus

tpus.compile_only()

from speculative.kernels.cuda import chain  # noqa: E402
from speculative.loading.placement import Devices  # noqa: E402
from speculative.profiling.hlo import HloModule, gpu_host_waits, gpu_launches  # noqa: E402
from speculative.profiling.planning import PlanSettings  # noqa: E402

for case in map(json.loads, sys.argv[1:]):
    arguments = flags.parse(case, plan.FLAGS, "")
    card, calls = gpus.find(arguments.flags["gpu"]), settings.read(arguments)
    work = PlanSettings.of(calls["load"], calls["generate"])
    generator, prompts = work.abstract(Devices(gpus.devices(card), card.memory, False))
    batch = generator.first_batch(prompts, work.options)
    text = batch.compile()[1].as_text()
    loop = HloModule(text)
    # A scatter, and a chain of our kernels, give the caches that they update in place.
    kernels = [
        k for k in filter(gpu_launches, loop.walk(loop.entry)) if not k.find("(scatter|kernel_ids)")
    ]
    written = {
        math.prod(map(int, dims.split(",")))
        for kernel in kernels
        for dims in re.findall(r"\[([\d,]+)\]", kernel.shape)
    }
    facts = {
        "largest_written": max(written),
        "chains": text.count("kernel_ids"),
        "shared_bytes": max((k.shared_bytes for k in chain.kernels_in(text)), default=0),
        "launches": loop.loop_costs(gpu_launches, 1)[:2],
        "waiting_loops": sum(map(gpu_host_waits, loop.walk(loop.entry))),
    }
    print(json.dumps(facts), flush=True)
