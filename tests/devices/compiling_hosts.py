"""One of two hosts with spare cores, of which the second compiles late. Prints what it decoded."""

import json
import sys
import threading
import time

import jax

import speculative
from speculative.engine import programs
from speculative.hardware import spare_cores
from speculative.policy import controller

address, rank, target = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
jax.config.update("jax_disable_most_optimizations", True)
spare_cores.count = lambda platform: 2 + int(rank)
lower, observe, strategies = programs.Call._lower, controller.Timed.observe, []


def late(call):
    if threading.current_thread() is not threading.main_thread():
        time.sleep(int(rank) / 2)
    return lower(call)


def observed(control, call):
    strategies.append(control._choice.strategy)
    observe(control, call._replace(seconds=1.0))


programs.Call._lower, controller.Timed.observe = late, observed
generator, outputs = speculative.load(target, "copy", model_parallel=2), set()
while len(set(strategies)) < 2:
    outputs.add(
        tuple(generator.generate(["a fox"], min_new_tokens=16, max_new_tokens=16)[0].tokens)
    )
print(
    json.dumps({"strategies": strategies, "outputs": [*outputs], "jobs": generator.background.jobs})
)
