"""What each part of decoding is expected to cost on an accelerator."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from speculative.cost_model.passes import ModelTiming
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.hardware.gpus import Card
from speculative.hardware.tpus import Chip
from speculative.options import Options
from speculative.policy.planner import Planner
from speculative.policy.strategies import PLAIN, Strategy
from speculative.profiling import hlo


def bandwidth_step(generator: Generator, chip: Chip | Card) -> float:
    """The seconds to read the weights of one target step."""
    return generator.target.step_bytes() / (chip.bandwidth / chip.devices)


def first_strategy(generator: Generator, prompts: Sequence[Prompt], options: Options) -> Strategy:
    batch = generator.first_batch(prompts, options)
    decoder: Any = batch.decoder
    if not decoder.gamma:
        return PLAIN
    width = decoder.draft_width if options.num_beams > 1 else decoder.nodes
    return Strategy(batch.draft, decoder.gamma, width)


def by_part(
    cost: hlo.Cost, generator: Generator, prompts: Sequence[Prompt], options: Options
) -> dict[str, float]:
    """Sums `cost` over each part of the compiled programs. docs/tpu.md describes the parts."""
    batch, plain = (
        generator.first_batch(prompts, each)
        for each in (options, dataclasses.replace(options, gamma=0))
    )
    programs = *batch.compile(), plain.compile()[1]
    prefill, loop, plain_loop = (hlo.HloModule(each.as_text() or "") for each in programs)
    longest = generator.target.longest_pass(len(prompts), batch.width)
    chunks = 1 if generator.target.has_encoder else -(-batch.width // longest)
    gamma = batch.decoder.gamma
    target, draft, entry = loop.loop_costs(cost, gamma)
    return {
        "prefill": sum(prefill.costs(cost, prefill.entry, chunks, chunks)),
        "draft_step": draft / max(gamma, 1),
        "target_pass": target,
        "loop_entry": entry,
        "plain_step": plain_loop.loop_costs(cost, 0)[0],
    }


def gpu_seconds(
    generator: Generator, prompts: Sequence[Prompt], options: Options
) -> dict[str, float]:
    """The seconds of each part by the cost model, at the midpoint of the outputs."""
    strategy = first_strategy(generator, prompts, options)
    beams = options.num_beams
    rows = len(prompts) * options.samples
    length = len(prompts[0].tokens)
    cached = rows * beams * (length + prompts[0].limit(options) // 2)
    # A large batch runs its target on a different back end from the generator's.
    decoder: Any = generator.first_batch(prompts, options).decoder
    timing = ModelTiming.of(decoder.target)._replace(cached_tokens=cached)
    planner = Planner(generator.policy.drafts, False, timing, lambda reason: None)
    costs = planner.costs_of(strategy)
    _, scored = strategy.pass_tokens(beams)
    block = strategy.block_seconds(costs, rows, beams)
    target_pass = float(costs.target(rows * scored))
    prefill = timing.prefill + planner.estimates[strategy.draft].prefill
    return {
        "prefill": prefill * len(prompts) * length,
        "draft_step": (block - target_pass) / max(strategy.gamma, 1),
        "target_pass": target_pass,
        "plain_step": float(costs.target(rows * beams)),
    }


def tpu_seconds(
    generator: Generator, prompts: Sequence[Prompt], options: Options, chip: Chip
) -> dict[str, float]:
    """The seconds of each part, from the compiler's cycles.

    Sums of cycles may be too low, so no pass is estimated as faster than reading its weights.
    """
    cycles = by_part(hlo.tpu_cycles, generator, prompts, options)
    seconds = {part: count / chip.clock for part, count in cycles.items()}
    floor = bandwidth_step(generator, chip)
    passes = {part: max(seconds[part], floor) for part in ("plain_step", "target_pass")}
    return seconds | passes | {"bandwidth_step": floor}
