"""Whether a student's training step fits on a TPU slice or a GPU, by compiling it from shapes."""

from collections.abc import Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

from speculative.distillation import batches, vocabulary
from speculative.distillation.examples import Example
from speculative.distillation.students import choose_student
from speculative.distillation.teacher import KEPT_IDS
from speculative.distillation.train_step import Frozen, Objective, training_backend
from speculative.errors import is_out_of_memory
from speculative.hardware import gpus, tpus
from speculative.loading import placement
from speculative.loading.target import Target
from speculative.models.parameters import with_shortlist
from speculative.profiling.planning import PlanSettings, Report


def plan_training(
    name: str, chip: tpus.Chip | gpus.Card, devices: Sequence[jax.Device], work: PlanSettings
) -> Report:
    """Plans for the largest batch and vocabulary. The target is unloaded before training."""
    student = choose_student(name, Target(work.target, None))
    target = work.target.config
    planned = placement.Devices(devices, chip.memory // chip.devices, present=False)
    backend = placement.choose(target, [], planned, work.loading)
    objective = Objective(student, training_backend(student.config, backend), 0.0)

    def abstract(shape: Sequence[int], name: str = "", dtype: Any = np.float32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=objective.sharding_of(name))

    columns = min(vocabulary.MOST_IDS, student.vocab_size)
    table = with_shortlist(student.parameters, columns)
    params = {name: abstract(table[name].shape, name) for name in student.parameters}
    trained = {name: params.pop(name) for name in filter(student.is_trained, student.parameters)}
    frozen = Frozen(params, abstract([target.vocab_size], dtype=np.int32))
    state = jax.tree.map_with_path(
        lambda path, like: abstract(like.shape, getattr(path[-1], "key", ""), like.dtype),
        jax.eval_shape(objective.begin, trained),
    )
    shape, batch = _largest_batch(objective, work)
    used = _bytes(objective, state, frozen, batch, {name: abstract([]) for name in trained})
    return {
        "student": student.name,
        "trained_weights": sum(table[name].size for name in trained),
        "batch_size": shape.rows,
        "bytes_per_chip": used and used * chip.devices,
        "fits": used is not None and used * chip.devices <= chip.memory,
    }


def _largest_batch(objective: Objective, work: PlanSettings) -> tuple[batches.Shape, Any]:
    student = objective.student
    config = work.target.config
    source = work.options.max_input_tokens or 1
    text = work.options.max_new_tokens or 1
    source, text = (source, text) if config.has_encoder else (1, source + text)
    shape = batches.Shape.holding(source, text, batches.MOST_TOKENS, objective.backend.replicas)
    is_head = student.state_layers is not None
    ids = np.zeros((1, KEPT_IDS), np.int32)
    example = Example(
        ids[0, :1], ids[0, :1], ids, ids.astype(np.float32),
        np.zeros((1, student.config.fused_states, is_head * config.embed), ml_dtypes.bfloat16),
        np.zeros((1, is_head * config.has_encoder * config.source_embed), ml_dtypes.bfloat16),
    )  # fmt: skip
    return shape, jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=objective.batch_sharding),
        batches.padded([example], shape),
    )


def _bytes(objective: Objective, *arguments: Any) -> int | None:
    """A device's peak memory in a step. None if the compiler finds too little memory."""
    try:
        memory: Any = Objective.step.lower(objective, *arguments).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes  # The state is donated.
