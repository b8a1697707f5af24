"""One of two hosts that find different things. Prints what became of each case."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import jax

import speculative
from speculative.engine import programs
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.huggingface import WeightFiles

address, rank, target, draft, folder = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
jax.config.update("jax_disable_most_optimizations", True)
logging.disable()
os.chdir(folder)  # The same names are other files on each host.
is_second, found = rank == "1", {}


def outcome(*names):
    try:
        return speculative.load(*names).draft_name
    except speculative.Error as error:
        return str(error)


shutil.copytree(target, "run/checkpoint-1")
if is_second:
    shutil.copytree(draft, "run/checkpoint-2")
else:
    shutil.copytree(draft, "small")
found["other step"] = outcome("run", "none")
found["missing draft"] = outcome(target, "./small")

Checkpoint.sibling = "./small"
found["missing sibling"] = outcome(target)
shutil.copytree(draft, "small", dirs_exist_ok=True)
found["sibling"] = outcome(target)

read = WeightFiles.tensors


def broken_download(files):
    if is_second and files.fetch()[0].parent.name == "small":
        raise speculative.Error("No space left.")
    return read(files)


WeightFiles.tensors = broken_download
found["unread sibling"] = outcome(target)
found["unread target"] = outcome("./small", "none")

generator, jit, compiled = speculative.load(target, "none"), jax.jit, []
generator.prefix_cache_bytes = 0  # So that every call runs the same programs.
jax.jit = lambda f, **how: compiled.append(f.__name__) or jit(f, **how)
for case in ("nobody saved", "both saved", "one saved"):
    if case == "one saved" and is_second:
        shutil.rmtree(Path(os.environ["SPECULATIVE_CACHE"], "programs"))
    programs._compiled.clear()
    compiled.clear()
    (score,) = generator.score([[3, 4]], [[5, 6]])
    found[case] = [compiled.count("program"), score.total]
print(json.dumps(found))
