"""Checks and times decoding on this machine's TPU or GPU, and writes one JSON file.

It downloads nothing: the models have real shapes and random weights. On a CPU they are small.
It exits with 1 if speculative and plain tokens differ in float32.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from speculative import Error
from speculative.decoding import loop
from speculative.drafters.recipe import Workshop
from speculative.drafters.registry import open_draft
from speculative.engine import placement
from speculative.engine.batching import Batch, Prompt
from speculative.evaluation import provenance
from speculative.hardware.profiles.tpu import CHIPS
from speculative.kernels import Backend
from speculative.models import sizes
from speculative.models.loaded import LoadedModel
from speculative.models.opening import open_model
from speculative.models.stored import StoredModel
from speculative.options import Options
from speculative.pipeline import Pipeline
from speculative.profiling import estimates, timing
from speculative.profiling.measures import measure_costs
from speculative.target import Target

SMALL = "t5_1_1_small"
_LARGEST_FIRST = ("t5_1_1_xxl", "t5_1_1_xl", "t5_1_1_large", SMALL)
_BYTES_FOR_A_WEIGHT = 2.7  # Two in bfloat16, and room to work.
_GAMMA, _REPEATS = 7, 3
_CHECKS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 1.0},
    "tree": {"draft_nodes": 15},
}


def random_model(stored: StoredModel, backend: Backend, bits: int | None = None) -> LoadedModel:
    outline = stored.abstract(backend)
    params = {
        name: _filler(like.shape, like.dtype, like.sharding)(seed)  # type: ignore[union-attr]
        for seed, (name, like) in enumerate(outline.params.items())
    }
    return dataclasses.replace(outline, params=params)


@functools.cache
def _filler(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Any:
    def fill(seed: int) -> jax.Array:
        if len(shape) == 1:
            return jnp.ones(shape, dtype)
        return jax.random.normal(jax.random.key(seed), shape, dtype) * min(shape) ** -0.5 / 2

    return jax.jit(fill, out_shardings=sharding)


def random_pipeline(target: str, draft: str, dtype: str | None) -> Pipeline:
    stored, recipe = open_model(target), open_draft(draft, "", None)
    drafts, devices = [model.config for model in recipe.models], placement.Devices.of_this_job()
    backend = placement.choose(stored.config, drafts, devices, "xla", dtype)
    return Pipeline(
        Target(stored, None), Workshop(random_model(stored, backend), random_model), [recipe]
    )


def random_batch(pipeline: Pipeline, rows: int, length: int) -> Batch:
    tokens = np.random.default_rng(0).integers(3, 32_000, (rows, length)).tolist()
    prompts = [Prompt(index, row, False) for index, row in enumerate(tokens)]
    return next(pipeline.engine.batches(prompts, rows))


def compare(pipeline: Pipeline, batch: Batch, options: Options) -> dict[str, float]:
    drafted = pipeline.decode(batch, options)
    plain = pipeline.decode(batch, dataclasses.replace(options, gamma=0, draft_nodes=0))
    return {
        "inputs": len(plain),
        "equal": sum(a.tokens == b.tokens for a, b in zip(drafted, plain, strict=True)),
        "accepted": sum(result.accepted for result in drafted),
    }


def measured_seconds(pipeline: Pipeline, batch: Batch, options: Options) -> dict[str, float]:
    """A step and a block are timed in the loop. Calls of the two parts alone split the block."""
    engine = pipeline.engine
    ways = {g: (engine, dataclasses.replace(options, gamma=g)) for g in (0, _GAMMA)}
    runs = timing.time_in_turn(ways, batch, _REPEATS)
    step, block = ((run.seconds - run.prefill_seconds) / run.calls for run in runs.values())
    costs = measure_costs(pipeline, batch, options, [_GAMMA])
    draft_share = _GAMMA * costs.c / (_GAMMA * costs.c + costs.v[_GAMMA])

    started = engine.batch_decoder(batch, options)
    decoder, state, no_blocks = started.decoder, started.start(), (np.int32(0), np.int32(1))
    program, entries = engine.programs.get(loop.run, decoder, state, *no_blocks, donate=(1,)), []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        _, state = jax.block_until_ready(program(decoder, state, *no_blocks))
        entries.append(time.perf_counter() - began)
    return {
        "prefill": runs[_GAMMA].prefill_seconds,
        "plain_step": step,
        "draft_step": block * draft_share / _GAMMA,
        "target_pass": block * (1 - draft_share),
        "loop_entry": statistics.median(entries),
    }


def estimated_seconds(pipeline: Pipeline, batch: Batch, options: Options) -> dict[str, Any]:
    engine, kind = pipeline.engine, jax.devices()[0].device_kind
    if chip := next((chip for chip in CHIPS.values() if kind in chip.kinds), None):
        drafted, plain = (
            estimates.of_programs(engine, batch, dataclasses.replace(options, gamma=gamma), chip)
            for gamma in (_GAMMA, 0)
        )
        return {"basis": "the TPU compiler"} | estimates.by_name(drafted, plain, engine, chip)
    expected = engine.drafts[0].estimate
    return {
        "basis": "the device's profile",
        "prefill": (pipeline.workshop.timing.prefill + expected.prefill) * batch.width,
        "plain_step": expected.costs.target(1),
        "draft_step": expected.costs.draft(1),
        "target_pass": expected.costs.target(_GAMMA + 1),
        "bandwidth_step": expected.costs.target.reading,
    }


def largest_that_fits() -> str:
    devices = placement.Devices.of_this_job()
    room = devices.memory * len(devices.all) / _BYTES_FOR_A_WEIGHT
    return next(name for name in _LARGEST_FIRST if sizes.of(open_model(name).config).total < room)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--target", help="default: the largest T5 1.1 that fits")
    arguments, on_cpu = parser.parse_args(), jax.default_backend() == "cpu"
    target = arguments.target or (SMALL if on_cpu else largest_that_fits())
    options = Options(gamma=_GAMMA, max_new_tokens=16 if on_cpu else 128)
    report: dict[str, Any] = {"device": provenance.device_name(), "versions": provenance.versions()}

    def record(name: str, value: object) -> None:
        """At once, so that a later fault loses nothing."""
        report[name] = value
        arguments.output.write_text(json.dumps(report, indent=1) + "\n", "utf-8")
        print(f"{name}: {json.dumps(value)}", flush=True)

    # Only a copy of a random model agrees with it often enough to try the accepting path.
    pipeline = random_pipeline(SMALL, "self", "float32")
    batch = random_batch(pipeline, rows=2, length=24)
    checks = {
        name: compare(pipeline, batch, dataclasses.replace(options, **settings))
        for name, settings in _CHECKS.items()
    }
    record("float32", checks)

    pipeline = random_pipeline(target, SMALL, None)
    batch = random_batch(pipeline, rows=1, length=32 if on_cpu else 512)
    record("pair", {"target": target, "draft": SMALL, **provenance.hardware(pipeline)})
    record("pair_tokens", compare(pipeline, batch, options))
    record("measured_seconds", measured_seconds(pipeline, batch, options))
    record("estimated_seconds", estimated_seconds(pipeline, batch, options))
    print(f"Wrote {arguments.output}.", file=sys.stderr)
    return int(any(check["equal"] < check["inputs"] for check in checks.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
