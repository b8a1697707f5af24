"""How long the TPU compiler expects each part of decoding to take."""

from collections.abc import Sequence
from typing import NamedTuple

from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.hardware.profiles.tpu import Chip
from speculative.models.model import PREFILL_CHUNK
from speculative.options import Options
from speculative.profiling import cycles


class Parts(NamedTuple):
    """In seconds."""

    prefill: float
    draft_step: float
    target_pass: float
    loop_entry: float


def bandwidth_step(generator: Generator, chip: Chip) -> float:
    """The time to read a step's weights."""
    return generator.target.step_bytes() / (chip.bandwidth / chip.devices)


def of_programs(
    generator: Generator, prompts: Sequence[Prompt], options: Options, chip: Chip
) -> Parts:
    """The compiler leaves out asynchronous copies, so a pass takes no less than its reading."""
    batch = generator.scheduler().batch_for(prompts, options)
    prefill, loop = (cycles.Program(program.as_text() or "") for program in batch.compile())
    gamma = batch.decoder.gamma
    pieces = 1 if generator.target.has_encoder else -(-batch.width // PREFILL_CHUNK)
    block = cycles.of_block(loop, gamma)
    return Parts(
        prefill=sum(cycles.of_prefill(prefill, pieces)) / chip.clock,
        draft_step=block.draft / max(gamma, 1) / chip.clock,
        target_pass=max(block.target / chip.clock, bandwidth_step(generator, chip)),
        loop_entry=cycles.of_loop_entry(loop) / chip.clock,
    )


def by_name(drafted: Parts, plain: Parts, generator: Generator, chip: Chip) -> dict[str, float]:
    """As `plan` reports them."""
    steps = {"plain_step": plain.target_pass, "bandwidth_step": bandwidth_step(generator, chip)}
    return drafted._asdict() | steps
