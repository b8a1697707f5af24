"""Checks and times decoding on this machine's TPU or GPU, and writes one JSON file.

It downloads nothing: the models have real shapes and random weights. On a CPU they are small.
It exits with 1 if speculative and plain tokens differ in float32.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from speculative import Error
from speculative.decoding import trees
from speculative.decoding.protocols import Inputs
from speculative.drafters.registry import parse_draft
from speculative.engine import loop_program, shapes
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.hardware.tpus import CHIPS
from speculative.kernels import Backend
from speculative.kernels.partitioning import to_host
from speculative.loading import placement, random_weights
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from speculative.loading.target import Target
from speculative.models.config import ModelCache
from speculative.models.model import LoadedModel
from speculative.options import LoadOptions, Options
from speculative.policy import defaults
from speculative.profiling import benchmark, estimates
from speculative.runs import provenance

SMALL = "t5_1_1_small"
_LARGEST_FIRST = ("t5_1_1_xxl", "t5_1_1_xl", "t5_1_1_large", SMALL)
_BYTES_FOR_A_WEIGHT = 2.7  # Two in bfloat16, and room to work.
_GAMMA, _TREE_NODES, _REPEATS = 7, 15, 3
_BATCH = 4
_CHECKS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 1.0},
    "tree": {"draft_nodes": _TREE_NODES},
}


def random_model(checkpoint: Checkpoint, backend: Backend, bits: int | None = None) -> LoadedModel:
    return random_weights.random_model(checkpoint.config, backend, bits)


def random_generator(
    target: str, draft: str, dtype: str | None, kernels: str = "auto"
) -> Generator:
    source = Target(open_checkpoint(target), None)
    config = parse_draft(draft, source)
    devices = placement.Devices.of_this_job()
    others = [checkpoint.config for checkpoint in config.checkpoints]
    if jax.default_backend() == "cpu":
        kernels = "xla"  # The native kernels have no random weights, and no accelerator.
    backend = placement.choose(
        source.checkpoint.config, others, devices, LoadOptions(kernels=kernels, dtype=dtype)
    )
    return Generator(source, random_model(source.checkpoint, backend), [config], random_model)


def with_default_draft(generator: Generator) -> Generator:
    sibling = defaults.open_sibling(generator.source, fetch=False)
    free = placement.free_bytes()
    drafts = defaults.default_drafts(generator.policy.planner.timing, sibling, free)
    return Generator(generator.source, generator.target, drafts, random_model, is_default=True)


def random_prompts(rows: int, length: int) -> list[Prompt]:
    tokens = np.random.default_rng(0).integers(3, 32_000, (rows, length)).tolist()
    return [Prompt(index, row, False) for index, row in enumerate(tokens)]


def compare(generator: Generator, prompts: Sequence[Prompt], options: Options) -> dict[str, float]:
    drafted, plain = (
        [results[0] for _, results in generator.results(prompts, settings)]
        for settings in (options, dataclasses.replace(options, gamma=0, draft_nodes=0))
    )
    return {
        "inputs": len(plain),
        "equal": sum(a.tokens == b.tokens for a, b in zip(drafted, plain, strict=True)),
        "accepted": sum(result.accepted for result in drafted),
    }


def prefilled(
    generator: Generator, model: LoadedModel, prompts: Sequence[Prompt]
) -> tuple[ModelCache, Inputs]:
    inputs = shapes.to_inputs(prompts, generator.target.backend.replicas, generator.target)
    capacity = inputs.prefix.shape[1] + model.backend.profile.first_capacity
    return generator.programs.run(LoadedModel.prefill, model, inputs, capacity=capacity), inputs


def repeated_passes(
    model: LoadedModel, cache: ModelCache, inputs: Inputs, passes: jax.Array, *, tokens: int
) -> tuple[ModelCache, jax.Array]:
    """Each pass reads the last one's choices, so that the compiler can leave none out."""
    count = jnp.full_like(inputs.prefix_length, tokens)

    def one_pass(_: int, carry: tuple[ModelCache, jax.Array]) -> tuple[ModelCache, jax.Array]:
        logits, cache = model.score(*carry, inputs.prefix_length - 1, count)
        return cache, logits.argmax(-1)

    return jax.lax.fori_loop(
        0, passes, one_pass, (cache, jnp.ones((len(count), tokens), jnp.int32))
    )


def pass_seconds(
    generator: Generator,
    model: LoadedModel,
    prompts: Sequence[Prompt],
    tokens: int,
    options: Options,
) -> float:
    """From the difference between a long call and an empty one, after the program's first run."""
    cache, inputs = prefilled(generator, model, prompts)
    passes = np.int32(prompts[0].limit(options))
    arguments = model, cache, inputs, passes
    program = generator.programs.get(repeated_passes, *arguments, donate=(1,), tokens=tokens)

    def seconds(count: np.int32) -> float:
        nonlocal cache
        began = time.perf_counter()
        cache, _ = jax.block_until_ready(program(model, cache, inputs, count))
        return time.perf_counter() - began

    seconds(passes)
    differences = [seconds(passes) - seconds(np.int32(0)) for _ in range(_REPEATS)]
    return statistics.median(differences) / int(passes)


def logits_each_way(model: LoadedModel, cache: ModelCache, inputs: Inputs) -> dict[str, jax.Array]:
    """Of the same tokens: in single steps, in a chain, in a tree's branch and in a batch."""
    n = _GAMMA + 1
    position = inputs.prefix_length - 1
    ones = jnp.ones_like(position)
    tokens = ones[:, None] * (5 + 97 * jnp.arange(n))

    def in_steps(cache: ModelCache, tokens: jax.Array, position: jax.Array) -> jax.Array:
        def step(cache: ModelCache, i: jax.Array) -> tuple[ModelCache, jax.Array]:
            count = jnp.ones_like(position)
            logits, cache = model.score(cache, tokens[:, i, None], position + i, count)
            return cache, logits[:, 0]

        return jax.lax.scan(step, cache, jnp.arange(n))[1].swapaxes(0, 1)

    # Each token after the first has an elder sibling, so its slot is not its position.
    parents = ones[:, None] * (jnp.arange(2 * _GAMMA) // 2 * 2 - 1)
    nodes = jnp.repeat(tokens, 2, axis=1)[:, 1:].at[:, 1::2].add(1)
    capacity = inputs.prefix.shape[1] + model.backend.profile.first_capacity
    tree = trees.of_block(parents, position, capacity)
    batch = jax.tree.map(lambda a: jnp.repeat(a, _BATCH, 0), (cache, tokens, position))
    return {
        "steps": in_steps(cache, tokens, position),
        "chain": model.score(cache, tokens, position, n * ones)[0],
        "tree": model.score(cache, nodes, position, (2 * n - 1) * ones, tree=tree)[0][:, ::2],
        "batch": in_steps(*batch)[::_BATCH],
    }


def logit_bits(generator: Generator, prompts: Sequence[Prompt]) -> dict[str, dict[str, Any]]:
    """Against single steps. Rounding that varies shows here long before it flips a token."""
    model = generator.target
    found = to_host(
        generator.programs.run(logits_each_way, model, *prefilled(generator, model, prompts))
    )
    steps = found.pop("steps")[0]
    return {
        way: {
            "equal": np.array_equal(logits[0], steps),
            "equal_share": float(np.mean(logits[0] == steps)),
            "relative_error": float(np.linalg.norm(logits[0] - steps) / np.linalg.norm(steps)),
        }
        for way, logits in found.items()
    }


def measured_seconds(
    generator: Generator, prompts: Sequence[Prompt], options: Options
) -> dict[str, float]:
    """A step and a block are timed in the real loop, and each model's pass in a loop of its own."""
    ways = {g: (generator, dataclasses.replace(options, gamma=g)) for g in (0, _GAMMA)}
    runs = benchmark.time_interleaved(ways, prompts, _REPEATS)
    step, block = ((run.seconds - run.prefill_seconds) / run.calls for run in runs.values())
    draft = generator.drafter.model  # type: ignore[union-attr]

    started = generator.first_batch(prompts, options)
    decoder = started.decoder
    state = started.start()
    program, _ = loop_program.get(generator.programs, decoder, state)
    decoder = generator.programs.place(decoder)
    entries = []
    for _ in range(1 + _REPEATS):
        began = time.perf_counter()
        state = program(decoder, state, 0, 1).state
        entries.append(time.perf_counter() - began)
    return {
        "prefill": runs[_GAMMA].prefill_seconds,
        "plain_step": step,
        "block": block,
        "draft_step": pass_seconds(generator, draft, prompts, 1, options),
        "target_pass": pass_seconds(generator, generator.target, prompts, _GAMMA + 1, options),
        "loop_entry": statistics.median(entries[1:]),
    }


def block_seconds(generator: Generator, prompts: Sequence[Prompt], options: Options) -> float:
    (run,) = benchmark.time_interleaved({0: (generator, options)}, prompts, _REPEATS).values()
    return (run.seconds - run.prefill_seconds) / run.calls


def bandwidth_share(model: Any, seconds: float) -> float:
    """Of the device's published bandwidth, for a pass that reads the model's weights once."""
    return model.step_bytes() / seconds / model.backend.profile.bandwidth


def estimated_seconds(
    generator: Generator, prompts: Sequence[Prompt], options: Options
) -> dict[str, Any]:
    kind = jax.devices()[0].device_kind
    if chip := next((chip for chip in CHIPS.values() if kind in chip.kinds), None):
        seconds = estimates.tpu_seconds(generator, prompts, options, chip)
        return {"basis": "the TPU compiler"} | seconds
    target = generator.policy.planner.timing
    expected = generator.policy.drafts[0].estimate(target)
    return {
        "basis": "the device's profile",
        "prefill": (target.prefill + expected.prefill) * len(prompts[0].tokens),
        "plain_step": float(expected.costs.target(1)),
        "draft_step": float(expected.costs.draft(1)),
        "target_pass": float(expected.costs.target(_GAMMA + 1)),
        "bandwidth_step": target.step_bytes / target.backend.profile.bandwidth,
    }


def largest_that_fits() -> str:
    devices = placement.Devices.of_this_job()
    room = devices.memory * len(devices.all) / _BYTES_FOR_A_WEIGHT
    return next(name for name in _LARGEST_FIRST if open_checkpoint(name).config.sizes.total < room)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--target", help="default: the largest T5 1.1 that fits")
    parser.add_argument("--kernels", default="auto", choices=["auto", "cuda", "xla"])
    arguments = parser.parse_args()
    on_cpu = jax.default_backend() == "cpu"
    target = arguments.target or (SMALL if on_cpu else largest_that_fits())
    options = Options(gamma=_GAMMA, max_new_tokens=16 if on_cpu else 128)
    report: dict[str, Any] = {"device": provenance.device_name(), "versions": provenance.versions()}

    def record(name: str, value: object) -> None:
        """At once, so that a later fault loses nothing."""
        report[name] = value
        arguments.output.write_text(json.dumps(report, indent=1) + "\n", "utf-8")
        print(f"{name}: {json.dumps(value)}", flush=True)

    # Only a copy of a random model agrees with it often enough to try the accepting path.
    generator = random_generator(SMALL, "self", "float32")
    prompts = random_prompts(rows=2, length=24)
    checks = {
        name: compare(generator, prompts, dataclasses.replace(options, **settings))
        for name, settings in _CHECKS.items()
    }
    record("float32", checks)

    generator = random_generator(target, SMALL, None, arguments.kernels)
    prompts = random_prompts(rows=1, length=32 if on_cpu else 512)
    record("pair", {"target": target, "draft": SMALL, **provenance.hardware(generator)})
    record("pair_tokens", compare(generator, prompts, options))
    record("logit_bits", logit_bits(generator, prompts))
    record("measured_seconds", seconds := measured_seconds(generator, prompts, options))
    record("estimated_seconds", estimated_seconds(generator, prompts, options))
    models = dict.fromkeys(("plain_step", "target_pass"), generator.target)
    models["draft_step"] = generator.drafter.model  # type: ignore[union-attr]
    shares = {part: bandwidth_share(model, seconds[part]) for part, model in models.items()}
    record("bandwidth_share", shares)

    ways = {
        "tree": (generator, dataclasses.replace(options, draft_nodes=_TREE_NODES)),
        "default": (with_default_draft(generator), dataclasses.replace(options, gamma="auto")),
    }
    for name, (drafting, settings) in ways.items():
        timed = {"block_seconds": block_seconds(drafting, prompts, settings)}
        record(name, {"draft": drafting.draft_name} | compare(drafting, prompts, settings) | timed)

    del generator, drafting, ways, models  # The int8 target needs their memory.
    generator = random_generator(target, SMALL, "int8")
    step = block_seconds(generator, prompts, dataclasses.replace(options, gamma=0))
    speed = {"plain_step": step, "bandwidth_share": bandwidth_share(generator.target, step)}
    record("int8", compare(generator, prompts, options) | speed)
    print(f"Wrote {arguments.output}.", file=sys.stderr)
    return int(any(check["equal"] < check["inputs"] for check in checks.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
