"""A student's weights on the mesh, the step that trains them, and their acceptance."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from speculative.decoding import rows
from speculative.distillation import scores
from speculative.distillation.batches import TrainingBatch
from speculative.distillation.students import Student
from speculative.formats.tensors import Tensor
from speculative.kernels import Backend, Partitioner, XlaBackend
from speculative.loading import sharding
from speculative.loading.distilled import output_columns, shortlisted
from speculative.models.config import ModelConfig
from speculative.models.parameters import OUTPUT, OUTPUT_BIAS, Params

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.98, eps=1e-12))


class TrainState(NamedTuple):
    params: dict[str, Array]
    moments: optax.OptState


class Frozen(NamedTuple):
    params: dict[str, Array]
    columns: Int[Array, " vocab"]  # For each of the target's ids. See `output_columns`.


def training_backend(student: ModelConfig, target: Backend) -> Backend:
    """Split as a draft is. A student that is not split shares its batch between all devices."""
    backend = sharding.draft_backend(student, XlaBackend.for_training(target))
    if backend.partitioner is None or backend.partitioner.split:
        return backend
    mesh = backend.partitioner.mesh
    mesh = Mesh(mesh.devices.reshape(-1, 1), mesh.axis_names, axis_types=mesh.axis_types)
    return dataclasses.replace(backend, partitioner=Partitioner(mesh))


@dataclasses.dataclass(frozen=True)
class Objective:
    """Pure functions of a student's weights. A temperature of 0 is greedy decoding."""

    student: Student
    backend: Backend
    temperature: float

    def loss(self, params: Params, frozen: Frozen, batch: TrainingBatch) -> Float[Array, ""]:
        """Cross-entropy against the target's distribution, at each position of the output."""
        depth = self.student.trained_depth
        log_q, _ = self._predict(params, frozen, batch, depth)
        drafts = jnp.arange(depth)[:, None, None]
        positions = jnp.arange(batch.ids.shape[1])
        is_drafted = positions - drafts >= batch.start[:, None]
        is_drafted &= rows.first(batch.inputs.prefix_length, len(positions))
        entropies = -(batch.probabilities * jnp.where(log_q == -jnp.inf, 0, log_q)).sum(-1)
        return entropies.mean(where=is_drafted)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(
        self, state: TrainState, frozen: Frozen, batch: TrainingBatch, rates: Mapping[str, Array]
    ) -> tuple[TrainState, Array]:
        loss, gradients = jax.value_and_grad(self.loss)(state.params, frozen, batch)
        updates, moments = _OPTIMIZER.update(gradients, state.moments)
        params = jax.tree.map(lambda w, rate, u: w - rate * u, state.params, rates, updates)
        return self._constrained(TrainState(params, moments)), loss

    @functools.partial(jax.jit, static_argnums=0)
    def acceptance(
        self, params: Params, frozen: Frozen, batch: TrainingBatch
    ) -> Float[Array, "#gamma batch text"]:
        log_q, best = self._predict(params, frozen, batch, scores.GAMMA)
        if self.temperature:
            return jnp.minimum(jnp.exp(log_q), batch.probabilities).sum(-1)
        return (best == frozen.columns[batch.ids[..., 0]]).astype(jnp.float32)

    def _predict(
        self, params: Params, frozen: Frozen, batch: TrainingBatch, depth: int
    ) -> tuple[Array, Array]:
        """The student's log-probabilities of the target's likeliest ids, and its best column."""

        def keep(logits: Array) -> tuple[Array, Array]:
            logits = logits / (self.temperature or 1)
            columns = frozen.columns[batch.ids]
            picked = jnp.take_along_axis(logits, columns, -1, mode="fill", fill_value=-jnp.inf)
            return picked - jax.nn.logsumexp(logits, -1, keepdims=True), logits.argmax(-1)

        return self.student.predict({**frozen.params, **params}, self.backend, batch, depth, keep)

    def begin(self, params: dict[str, Array]) -> TrainState:
        return jax.jit(lambda p: self._constrained(TrainState(p, _OPTIMIZER.init(p))))(params)

    def sharding_of(self, name: str) -> Any:
        if (partitioner := self.backend.partitioner) is None:
            return None
        is_shortened = name in (OUTPUT, OUTPUT_BIAS)
        parameter = self.student.parameters.get(name)
        return partitioner.sharding(*(parameter.axes if parameter and not is_shortened else ()))

    @property
    def batch_sharding(self) -> Any:
        return self.backend.partitioner and self.backend.partitioner.sharding("batch")

    def _constrained(self, state: TrainState) -> TrainState:
        """A parameter's moments are split as the parameter is."""

        def constrain(path: tuple, array: Array) -> Array:
            name = getattr(path[-1], "key", "")
            return jax.lax.with_sharding_constraint(array, self.sharding_of(name))

        return jax.tree.map_with_path(constrain, state) if self.backend.partitioner else state


class Trainer:
    """A student with an output matrix for one vocabulary."""

    def __init__(
        self,
        objective: Objective,
        tensors: Mapping[str, Tensor],
        vocabulary: np.ndarray,
        target_vocab_size: int,
    ) -> None:
        self.objective = objective
        self.vocabulary = vocabulary
        student = objective.student
        self._scales = student.scales(tensors)
        placed = {
            name: jax.device_put(np.array(each.read(), np.float32), objective.sharding_of(name))
            for name, each in shortlisted(tensors, vocabulary).items()
        }
        trained = {name: placed.pop(name) for name in self._scales}
        columns = jax.device_put(
            output_columns(vocabulary, target_vocab_size), objective.sharding_of("")
        )
        self.state = objective.begin(trained)
        self._frozen = Frozen(placed, columns)

    def step(self, batch: TrainingBatch, learning_rate: float) -> Array:
        """Gives the loss, without waiting for it."""
        rates = {name: np.float32(learning_rate * scale) for name, scale in self._scales.items()}
        batch = jax.device_put(batch, self.objective.batch_sharding)
        self.state, loss = self.objective.step(self.state, self._frozen, batch, rates)
        return loss

    def figures(self, batches: Iterable[TrainingBatch]) -> scores.Figures:
        def outputs(batch: TrainingBatch) -> Iterator[np.ndarray]:
            placed = jax.device_put(batch, self.objective.batch_sharding)
            chances = np.asarray(self.objective.acceptance(self.state.params, self._frozen, placed))
            spans = enumerate(zip(batch.start, batch.inputs.prefix_length, strict=True))
            return (chances[:, row, start:end] for row, (start, end) in spans if end)

        return scores.figures(output for batch in batches for output in outputs(batch))

    def arrays(self) -> dict[str, np.ndarray]:
        return jax.device_get(self._frozen.params | self.state.params)

    def state_arrays(self) -> dict[str, np.ndarray]:
        leaves = jax.tree.leaves_with_path(self.state)
        return {jax.tree_util.keystr(path): np.asarray(array) for path, array in leaves}

    def restore(self, stored: Mapping[str, np.ndarray]) -> None:
        def restored(path: tuple, like: Array) -> Array:
            array = stored[jax.tree_util.keystr(path)].reshape(like.shape)
            return jax.device_put(array, self.objective.backend.partitioner and like.sharding)

        self.state = jax.tree.map_with_path(restored, self.state)
