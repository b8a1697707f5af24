"""Whether a pair fits on a TPU slice, by compiling the real programs for it from shapes."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax

from speculative import generation_config, loading, theory
from speculative.decoding.costs import USUAL_ALPHA
from speculative.decoding.protocols import cost_of
from speculative.engine.batching import Batch, Prompt
from speculative.engine.engine import Engine
from speculative.engine.placement import Devices
from speculative.engine.prompts import Prompter
from speculative.hardware import tpus
from speculative.models.loaded import device_bytes
from speculative.models.opening import open_model
from speculative.models.stored import StoredModel
from speculative.options import Options, placement_of
from speculative.profiling import estimates
from speculative.target import as_name

Report = dict[str, Any]

_USUAL_LENGTHS = {"max_input_tokens": 512, "max_new_tokens": 256}


class Workload(NamedTuple):
    target: StoredModel
    draft: loading.DraftChoice
    placement: dict[str, Any]
    options: Options

    @classmethod
    def of(cls, load: dict[str, Any], given: dict[str, Any]) -> Self:
        """No tokenizer is opened, since a public T5X checkpoint's would need a connection."""
        stored = open_model(as_name("target", load["target"]), load.get("revision"))
        lengths = {name: given.get(name) or usual for name, usual in _USUAL_LENGTHS.items()}
        own = stored.generation_config
        options = generation_config.follow(given | lengths, own, stored.has_encoder)
        placement = placement_of(load)
        return cls(stored, load.get("draft", "auto"), placement, options)

    def outline(self, devices: Devices) -> tuple[Engine, Batch]:
        """An engine without weights, and a full batch of the longest inputs."""
        engine = loading.outline(devices, self.target, self.draft, **self.placement)
        length = Prompter(self.target.config, None).most_tokens(self.options)
        prompts = [Prompt(i, [0] * length, False) for i in range(self.options.batch_size or 1)]
        (batch,) = engine.batches(prompts, len(prompts))
        return engine, batch


def plan(tpu: tpus.Slice, work: Workload, alpha: float | None = None) -> Report:
    report, engine, batch = _fit(tpu, work)
    alpha = USUAL_ALPHA if alpha is None else alpha
    report["estimate"] = _estimate(tpu, engine, batch, work.options, alpha, report["fits"])
    if not report["fits"]:
        free = work._replace(placement=work.placement | {"model_parallel": None})
        larger = (s for s in tpus.SLICES if s.family == tpu.family and s.chips >= tpu.chips)
        untried = (s for s in larger if s != tpu or work.placement.get("model_parallel"))
        fitting = (s.name for s in untried if _fit(s, free)[0]["fits"])
        report["smallest_slice"] = next(fitting, None)
    return report


def _fit(tpu: tpus.Slice, work: Workload) -> tuple[Report, Engine, Batch]:
    chip, options = tpu.chip, work.options
    devices = Devices(tpus.devices(tpu), chip.memory // chip.devices, present=False)
    engine, batch = work.outline(devices)
    target, choice = engine.target, engine.choose(batch, options)
    assert target.backend.layout is not None
    held = {id(array): array for array in jax.tree.leaves((target, engine.drafter))}
    weights = device_bytes(list(held.values())) * chip.devices
    working = _working_bytes(engine, batch, options) if weights < chip.memory else None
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
        "max_input_tokens": len(batch.prompts[0].tokens),
        "max_new_tokens": options.max_new_tokens,
        "draft": choice.draft,
        "gamma": choice.decoder.gamma,
        "draft_nodes": getattr(choice.decoder, "nodes", 0),
    }
    return report, engine, batch


def _working_bytes(engine: Engine, batch: Batch, options: Options) -> int | None:
    """The most that a device holds beside the weights; None if the compiler runs out of memory."""
    try:
        programs = engine.batch_decoder(batch, options).compile()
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
    tpu: tpus.Slice, engine: Engine, batch: Batch, options: Options, alpha: float, fits: bool
) -> Report:
    """A tree is credited only with its best chain, so it should do better than this."""
    gamma = engine.choose(batch, options).decoder.gamma
    tokens = float(theory.expected_tokens(alpha, gamma))
    step = estimates.bandwidth_step(engine, tpu.chip)
    block = step * (1 + gamma * cost_of(engine.drafter))
    found: Report = {"basis": "memory bandwidth alone, for each input; not measured"}
    found |= {"compiler_seconds": None, "speedup": None, "output_tokens": options.max_new_tokens}
    if fits:
        own = estimates.of_programs(engine, batch, options, tpu.chip)
        plain = estimates.of_programs(
            engine, batch, dataclasses.replace(options, gamma=0), tpu.chip
        )
        step, block = plain.target_pass, own.target_pass + gamma * own.draft_step
        count = batch.prompts[0].limit(options)
        found |= {
            "basis": "the TPU compiler's cycles, for each input; not measured",
            "compiler_seconds": estimates.by_name(own, plain, engine, tpu.chip),
            "speedup": (plain.prefill + count * step) / (own.prefill + count * block / tokens),
        }
    speeds = {"plain_tokens_per_second": 1 / step, "tokens_per_second": tokens / block}
    return found | speeds | {"assumed_alpha": alpha}
