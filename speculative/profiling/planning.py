"""Whether a pair fits on a TPU slice, by compiling the real programs for it from shapes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax

from speculative import generation_config, policy, theory
from speculative.decoding.costs import USUAL_ALPHA
from speculative.decoding.protocols import cost_of
from speculative.drafters.registry import Draft, draft_configs
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.hardware import tpus
from speculative.loading import placement, sharding
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from speculative.loading.placement import Devices
from speculative.loading.target import Target, as_name
from speculative.models.model import device_bytes
from speculative.options import Options, placement_of
from speculative.profiling import estimates
from speculative.timing import ModelTiming

Report = dict[str, Any]

_USUAL_LENGTHS = {"max_input_tokens": 512, "max_new_tokens": 256}


class Workload(NamedTuple):
    target: Checkpoint
    draft: Draft
    placement: dict[str, Any]
    options: Options

    @classmethod
    def of(cls, load: dict[str, Any], given: dict[str, Any]) -> Self:
        """No tokenizer is opened, since a public T5X checkpoint's would need a connection."""
        stored = open_checkpoint(as_name("target", load["target"]), load.get("revision"))
        lengths = {name: given.get(name) or usual for name, usual in _USUAL_LENGTHS.items()}
        own = stored.generation_config
        options = generation_config.follow(given | lengths, own, stored.has_encoder)
        options = dataclasses.replace(options, batch_size=options.batch_size or 1)
        return cls(stored, load.get("draft", "auto"), placement_of(load), options)

    def abstract(self, devices: Devices) -> tuple[Generator, list[Prompt]]:
        """A generator with shapes for weights, and a full batch of the longest inputs."""
        source, config = Target(self.target, None), self.target.config
        drafts = named = draft_configs(self.draft, source)
        others = [each.config for draft in named or () for each in draft.checkpoints]
        backend = placement.choose(config, others, devices, **self.placement)
        model = self.target.abstract(backend)
        if drafts is None:
            free = devices.memory - sharding.bytes_per_device(config, backend)
            sibling = policy.open_sibling(source, fetch=False)
            drafts = policy.default_drafts(ModelTiming.of(model), sibling, free)
        generator = Generator(source, model, drafts, Checkpoint.abstract, is_default=named is None)
        length = generator.input_processor.most_tokens(self.options)
        return generator, [
            Prompt(i, [0] * length, False) for i in range(self.options.batch_size or 1)
        ]


def plan(tpu: tpus.Slice, work: Workload, alpha: float | None = None) -> Report:
    report, generator, prompts = _fit(tpu, work)
    alpha = USUAL_ALPHA if alpha is None else alpha
    report["estimate"] = _estimate(tpu, generator, prompts, work.options, alpha, report["fits"])
    if not report["fits"]:
        free = work._replace(placement=work.placement | {"model_parallel": None})
        larger = (s for s in tpus.SLICES if s.family == tpu.family and s.chips >= tpu.chips)
        untried = (s for s in larger if s != tpu or work.placement.get("model_parallel"))
        fitting = (s.name for s in untried if _fit(s, free)[0]["fits"])
        report["smallest_slice"] = next(fitting, None)
    return report


def _fit(tpu: tpus.Slice, work: Workload) -> tuple[Report, Generator, list[Prompt]]:
    chip, options = tpu.chip, work.options
    devices = Devices(tpus.devices(tpu), chip.memory // chip.devices, present=False)
    generator, prompts = work.abstract(devices)
    target, batch = generator.target, generator.scheduler().batch_for(prompts, options)
    assert target.backend.layout is not None
    held = {id(array): array for array in jax.tree.leaves((target, generator.drafter))}
    weights = device_bytes(list(held.values())) * chip.devices
    working = _working_bytes(generator, prompts, options) if weights < chip.memory else None
    used = weights + (working or 0) * chip.devices
    report = {
        "tpu": tpu.name,
        "chips": tpu.chips,
        "fits": working is not None and used <= chip.memory,
        "compiled": working is not None,
        "bytes_per_chip": used,
        "weight_bytes_per_chip": weights,
        "memory_per_chip": chip.memory,
        "mesh": dict(target.backend.layout.mesh.shape),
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
    """The most that a device holds beside the weights; None if the compiler runs out of memory."""
    try:
        programs = generator.scheduler().batch_for(prompts, options).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return None
        raise
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    # The loop's state is its argument and its output at once.
    return max(
        m.output_size_in_bytes + m.temp_size_in_bytes + m.generated_code_size_in_bytes
        for m in analyses
    )


def _estimate(
    tpu: tpus.Slice,
    generator: Generator,
    prompts: Sequence[Prompt],
    options: Options,
    alpha: float,
    fits: bool,
) -> Report:
    """A tree is credited only with its best chain, so it should do better than this."""
    gamma = generator.scheduler().batch_for(prompts, options).decoder.gamma
    tokens = float(theory.expected_tokens(alpha, gamma))
    step = estimates.bandwidth_step(generator, tpu.chip)
    block = step * (1 + gamma * cost_of(generator.drafter))
    found: Report = {"basis": "memory bandwidth alone, for each input; not measured"}
    found |= {"compiler_seconds": None, "speedup": None, "output_tokens": options.max_new_tokens}
    if fits:
        own = estimates.of_programs(generator, prompts, options, tpu.chip)
        plain = estimates.of_programs(
            generator, prompts, dataclasses.replace(options, gamma=0), tpu.chip
        )
        step, block = plain.target_pass, own.target_pass + gamma * own.draft_step
        count = prompts[0].limit(options)
        found |= {
            "basis": "the TPU compiler's cycles, for each input; not measured",
            "compiler_seconds": estimates.by_name(own, plain, generator, tpu.chip),
            "speedup": (plain.prefill + count * step) / (own.prefill + count * block / tokens),
        }
    speeds = {"plain_tokens_per_second": 1 / step, "tokens_per_second": tokens / block}
    return found | speeds | {"assumed_alpha": alpha}
