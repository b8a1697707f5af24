"""Whether a pair fits on a TPU slice or a GPU, by compiling the real programs from shapes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax

from speculative.cost_model.passes import ModelTiming
from speculative.decoding.costs import DEFAULT_ALPHA
from speculative.decoding.protocols import block_cost_of, cost_of
from speculative.drafters.registry import Draft, draft_configs
from speculative.engine.request import Prompt
from speculative.errors import is_out_of_memory
from speculative.generator import Generator
from speculative.hardware import gpus, tpus
from speculative.loading import generation_config, placement, sharding
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from speculative.loading.placement import Devices
from speculative.loading.target import Target, as_name
from speculative.models.model import device_bytes
from speculative.options import LoadOptions, Options
from speculative.policy import defaults
from speculative.profiling import estimates, hlo

Report = dict[str, Any]

_DEFAULT_LENGTHS = {"max_input_tokens": 512, "max_new_tokens": 256}


class PlanSettings(NamedTuple):
    target: Checkpoint
    draft: Draft
    loading: LoadOptions
    options: Options

    @classmethod
    def of(cls, load: dict[str, Any], given: dict[str, Any]) -> Self:
        """No tokenizer is opened, since a public T5X checkpoint's would need a connection."""
        target = open_checkpoint(as_name("target", load["target"]), load.get("revision"))
        given = given | {name: given.get(name) or n for name, n in _DEFAULT_LENGTHS.items()}
        options = generation_config.follow(
            given, target.generation_config, target.config.has_encoder
        )
        options = dataclasses.replace(options, batch_size=options.batch_size or 1)
        return cls(target, load.get("draft", "auto"), LoadOptions.among(load), options)

    def abstract(self, devices: Devices) -> tuple[Generator, list[Prompt]]:
        """A generator whose weights are only shapes, and a full batch of the longest inputs."""
        source = Target(self.target, None)
        config = self.target.config
        drafts = named = draft_configs(self.draft, source)
        others = [each.config for draft in named or () for each in draft.checkpoints]
        backend = placement.choose(config, others, devices, self.loading)
        model = self.target.abstract(backend)
        if drafts is None:
            free = devices.memory - sharding.bytes_per_device(config, backend)
            sibling = defaults.open_sibling(source, fetch=False)
            drafts = defaults.default_drafts(ModelTiming.of(model), sibling, free)
        generator = Generator(source, model, drafts, Checkpoint.abstract, is_default=named is None)
        length = generator.input_processor.most_tokens(self.options)
        return generator, [
            Prompt(i, [0] * length, False) for i in range(self.options.batch_size or 1)
        ]


def plan_gpu(card: gpus.Card, work: PlanSettings, alpha: float | None) -> Report:
    report, generator, prompts = _fit(card, gpus.devices(card), work)
    estimate = _estimate(card, generator, prompts, work.options, alpha, report["fits"])
    return {"gpu": card.kind} | report | {"estimate": estimate}


def plan_tpu(tpu: tpus.Slice, work: PlanSettings, alpha: float | None) -> Report:
    report, generator, prompts = _fit(tpu.chip, tpus.devices(tpu), work)
    estimate = _estimate(tpu.chip, generator, prompts, work.options, alpha, report["fits"])
    report = {"tpu": tpu.name} | report | {"estimate": estimate}
    if not report["fits"]:
        any_mesh = work._replace(loading=dataclasses.replace(work.loading, model_parallel=None))
        larger = (s for s in tpus.SLICES if s.family == tpu.family and s.chips >= tpu.chips)
        untried = (s for s in larger if s != tpu or work.loading.model_parallel)
        fitting = (s.name for s in untried if _fit(s.chip, tpus.devices(s), any_mesh)[0]["fits"])
        report["smallest_slice"] = next(fitting, None)
    return report


def _fit(
    chip: tpus.Chip | gpus.Card, devices: Sequence[jax.Device], work: PlanSettings
) -> tuple[Report, Generator, list[Prompt]]:
    options = work.options
    generator, prompts = work.abstract(Devices(devices, chip.memory // chip.devices, present=False))
    target = generator.target
    batch = generator.first_batch(prompts, options)
    assert target.backend.partitioner is not None
    held = {id(array): array for array in jax.tree.leaves((target, generator.drafter))}
    weights = device_bytes(list(held.values())) * chip.devices
    working = _working_bytes(generator, prompts, options) if weights < chip.memory else None
    used = weights + (working or 0) * chip.devices
    report = {
        "chips": len(devices) // chip.devices,
        "fits": working is not None and used <= chip.memory,
        "compiled": working is not None,
        "bytes_per_chip": used,
        "weight_bytes_per_chip": weights,
        "memory_per_chip": chip.memory,
        "mesh": dict(target.backend.partitioner.mesh.shape),
        "kernels": target.backend.name,
        "dtype": target.backend.dtype,
        "batch_size": options.batch_size or 1,
        "max_input_tokens": len(prompts[0].tokens),
        "max_new_tokens": options.max_new_tokens,
        "draft": batch.draft,
        "gamma": batch.decoder.gamma,
        "draft_nodes": getattr(batch.decoder, "nodes", 0),
    }
    return report, generator, prompts


def _working_bytes(generator: Generator, prompts: Sequence[Prompt], options: Options) -> int | None:
    """A device's peak memory without the weights. None if the compiler finds too little memory."""
    try:
        programs = generator.first_batch(prompts, options).compile()
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    # Arguments are not counted: the loop's state is donated, and is counted as output.
    return max(
        m.output_size_in_bytes + m.temp_size_in_bytes + m.generated_code_size_in_bytes
        for m in analyses
    )


def _estimate(
    chip: tpus.Chip | gpus.Card,
    generator: Generator,
    prompts: Sequence[Prompt],
    options: Options,
    alpha: float | None,
    fits: bool,
) -> Report:
    alpha = DEFAULT_ALPHA if alpha is None else alpha
    strategy = estimates.first_strategy(generator, prompts, options)
    gamma = strategy.gamma
    tokens = float(strategy.tokens_per_block(alpha, options.num_beams))
    step = estimates.bandwidth_step(generator, chip)
    drafter = generator.drafter
    block = step * (1 + gamma * cost_of(drafter) + (gamma > 0) * block_cost_of(drafter))
    found: Report = {"basis": "memory bandwidth alone, for each input; not measured"}
    found |= dict.fromkeys(("seconds", "compiler_seconds", "speedup"))
    found["output_tokens"] = options.max_new_tokens
    if isinstance(chip, gpus.Card):
        for name, cost in {"launches": hlo.gpu_launches, "host_waits": hlo.gpu_host_waits}.items():
            found[name] = estimates.by_part(cost, generator, prompts, options) if fits else None
        seconds_of = functools.partial(estimates.gpu_seconds, generator, prompts)
        basis = "an H100's timings and this card's data sheet"
    else:
        seconds_of = functools.partial(estimates.tpu_seconds, generator, prompts, chip=chip)
        basis = "the TPU compiler's cycles"
    if fits:
        seconds = seconds_of(options)
        plain_prefill = seconds_of(dataclasses.replace(options, gamma=0))["prefill"]
        step = seconds["plain_step"]
        block = seconds["target_pass"] + gamma * seconds["draft_step"]
        count = prompts[0].limit(options)
        total = seconds["prefill"] + count * block / tokens
        found |= {
            "basis": f"{basis}, for each input; not measured",
            "seconds": seconds,
            "compiler_seconds": None if isinstance(chip, gpus.Card) else seconds,
            "speedup": (plain_prefill + count * step) / total,
        }
    speeds = {"plain_tokens_per_second": 1 / step, "tokens_per_second": tokens / block}
    return found | speeds | {"assumed_alpha": alpha}
