"""The two kinds of student: how each starts, what it predicts, and how it is saved."""

import abc
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from speculative.decoding.protocols import Tree
from speculative.distillation.batches import TrainingBatch
from speculative.distillation.examples import Example
from speculative.drafters.head import Head
from speculative.drafters.model import ModelDraftConfig
from speculative.errors import Error
from speculative.formats.tensors import Tensor, in_memory
from speculative.kernels import Backend
from speculative.loading import export
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.distilled import WEIGHTS, head_config
from speculative.loading.target import Target
from speculative.models.config import ModelCache, ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import (
    EMBEDDING,
    FUSION,
    FUSION_NORM,
    OUTPUT,
    OUTPUT_BIAS,
    Params,
    Table,
)
from speculative.policy.defaults import open_sibling

Arrays = Mapping[str, np.ndarray]
Reduction = Callable[[Float[Array, "batch text columns"]], PyTree]

# `auto` trains a head if the sibling's decoder layers have over this share of the target's weights.
_CHEAP_SIBLING = 0.25
_TWO_LAYERS_FROM = 6  # A head has two layers if the target's decoder has at least this many.
_LEAST_SCALE = 1e-3  # With this floor, a tensor of zeros is trained too.


class Student(abc.ABC):
    kind: ClassVar[Literal["sibling", "head"]]
    learning_rate: ClassVar[float]  # As a share of each tensor's scale.
    trained_depth: ClassVar[int]  # How many drafted tokens in a row a training step unrolls.
    coverage: ClassVar[float]  # The share of the target's tokens that its vocabulary is to hold.

    name: str
    checkpoint: Checkpoint  # Its initial weights.
    config: ModelConfig
    vocab_size: int  # The ids that mean the same to the student as to its target.
    layers: tuple[int, ...] = ()
    state_layers: tuple[int, ...] | None = None

    @property
    def parameters(self) -> Table:
        return self.config.parameters

    def is_trained(self, name: str) -> bool:
        """Embeddings and the output matrix are frozen, so those that are tied stay tied."""
        is_embedding = self.parameters[name].kind == "embedding" or "_embedder/" in name
        return not is_embedding and name not in (OUTPUT, OUTPUT_BIAS)

    def scales(self, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """The size of each trained tensor's entries, which its steps are in proportion to."""
        trained = filter(self.is_trained, self.parameters)
        return {name: max(_rms(tensors[name].read()), _LEAST_SCALE) for name in trained}

    @abc.abstractmethod
    def initial(self, sample: Sequence[Example]) -> dict[str, Tensor]:
        """A tensor for each of `parameters`."""

    @abc.abstractmethod
    def predict(
        self, params: Params, backend: Backend, batch: TrainingBatch, depth: int, keep: Reduction
    ) -> PyTree:
        """`keep(logits)` with each position as a block's draft 0, 1 and so on, stacked.

        The stack has one entry if the depth makes no difference.
        """

    @abc.abstractmethod
    def files(self, arrays: Arrays) -> dict[str, bytes]:
        """The folder's files, with these values of `parameters`."""


class SiblingStudent(Student):
    kind = "sibling"
    learning_rate = 0.002
    trained_depth = 1
    coverage = 0.995  # It copies rare words from the input, as the target does.

    def __init__(self, draft: ModelDraftConfig, target: ModelConfig) -> None:
        self.name = draft.name
        self.checkpoint = draft.checkpoint
        self.config = draft.checkpoint.config
        if self.config.has_encoder != target.has_encoder:
            raise Error(
                f"Only one of the student {self.name} and the target has an encoder; choose a "
                "student of the target's family, or head."
            )
        shared = draft.num_shared_ids or target.vocab_size
        self.vocab_size = min(self.config.vocab_size, shared)

    def initial(self, sample: Sequence[Example]) -> dict[str, Tensor]:
        self.config, tensors = self.checkpoint.weights
        return tensors

    def predict(
        self, params: Params, backend: Backend, batch: TrainingBatch, depth: int, keep: Reduction
    ) -> PyTree:
        model = LoadedModel({}, self.config, backend).with_unchecked_params(params)
        return jax.tree.map(lambda kept: kept[None], keep(model.forward(batch.inputs)[0]))

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        trained = {name: array for name, array in arrays.items() if self.is_trained(name)}
        weights = export.transformers_weights(self.checkpoint, trained)
        return self.checkpoint.transformers_files() | {WEIGHTS: weights}


class HeadStudent(Student):
    kind = "head"
    learning_rate = 0.02
    trained_depth = 2
    coverage = 0.96
    name = "head"
    state_layers: tuple[int, ...]

    def __init__(self, target: Checkpoint) -> None:
        depth = target.config.decoder_layers
        self.layers = (0, depth - 1) if depth >= _TWO_LAYERS_FROM else (depth - 1,)
        self.state_layers = (depth // 2,)
        self.checkpoint = target
        self._follow(target.config)

    def _follow(self, target: ModelConfig) -> None:
        self._target = target
        self.vocab_size = target.vocab_size
        self.config = head_config(target, self.layers, self.state_layers)

    @property
    def parameters(self) -> Table:
        """The head's parameters and the target's embedding, which the folder will not hold."""
        borrowed = self._target.parameters.items()
        return self.config.parameters | {n: p for n, p in borrowed if n.startswith("token_embed")}

    def scales(self, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """The fusion matrix starts at zero, and its product is to be as large as an embedding."""
        size = _rms(tensors[EMBEDDING].read()) * self.config.embedding_scale
        return super().scales(tensors) | {FUSION: size / tensors[FUSION].shape[0] ** 0.5}

    def initial(self, sample: Sequence[Example]) -> dict[str, Tensor]:
        target, tensors = self.checkpoint.weights
        self._follow(target)
        # A few features of a state are far larger than the rest, so each is brought to one size.
        squares = np.vstack([example.states for example in sample]).astype(np.float32) ** 2
        shares = (squares / (squares.mean(-1, keepdims=True) + target.epsilon)).mean(0)
        new = {
            FUSION: in_memory(np.zeros(self.parameters[FUSION].shape, np.float32)),
            FUSION_NORM: in_memory((shares + _LEAST_SCALE) ** -0.5),
        }

        def in_target(name: str) -> str:
            return re.sub(r"(?<=layers_)\d+", lambda i: str(self.layers[int(i[0])]), name)

        return {name: new.get(name) or tensors[in_target(name)] for name in self.parameters}

    def predict(
        self, params: Params, backend: Backend, batch: TrainingBatch, depth: int, keep: Reduction
    ) -> PyTree:
        own = {name: array for name, array in params.items() if name in self.config.parameters}
        decoder = LoadedModel({}, self.config, backend).with_unchecked_params(own).keeping_states()
        tokens = batch.inputs.prefix
        length = batch.inputs.prefix_length
        n = batch.ids.shape[1]
        states = list(batch.states.astype(jnp.float32).transpose(2, 0, 1, 3))

        def draft(cache: ModelCache, d: Array) -> tuple[ModelCache, PyTree]:
            """The whole text once more, in slots of its own. Only draft 0 has the true states."""
            known = jnp.where(d == 0, n, 0)[None]
            head = Head(decoder, lambda ids: self.config.embed_tokens(params, ids), states, known)
            tree = _unrolled(d, n, depth)
            logits, cache = head.score(cache, tokens, d[None] * n, length, tree=tree)
            return cache, keep(logits)

        empty = decoder.begin(batch.inputs, depth * n, batch.encoded.astype(jnp.float32))
        return jax.lax.scan(draft, empty, jnp.arange(depth), unroll=depth <= self.trained_depth)[1]

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        return {WEIGHTS: export.to_safetensors({n: arrays[n] for n in self.config.parameters})}


def _unrolled(d: Array, n: int, depth: int) -> Tree:
    """As draft d, position i sees the committed text up to i − d, and the d drafts from there."""
    draft, position = jnp.divmod(jnp.arange(depth * n), n)
    root = jnp.arange(n)[:, None] - d
    sees = jnp.where(draft == 0, position <= root, (draft <= d) & (position == root + draft))
    return Tree(sees[None], position[None])


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float32).mean()))


def choose_student(name: str | os.PathLike[str], target: Target) -> Student:
    """`auto` is the public sibling if its layers cost little beside the target's, else a head."""
    name = os.fspath(name)
    config = target.checkpoint.config
    if name == "head":
        return HeadStudent(target.checkpoint)
    if name not in ("auto", "sibling"):
        return SiblingStudent(ModelDraftConfig.parse(name, target), config)
    sibling = open_sibling(target, fetch=False)
    if name == "auto" and not (sibling and _is_cheap(sibling.checkpoints[0].config, config)):
        return HeadStudent(target.checkpoint)
    if not isinstance(sibling, ModelDraftConfig):
        raise Error(
            f"{target.checkpoint.name} has no small sibling that can be had; set student to head, "
            "or to a small model with the same vocabulary."
        )
    return SiblingStudent(sibling, config)


def _is_cheap(sibling: ModelConfig, target: ModelConfig) -> bool:
    own, other = (config.sizes.step - config.sizes.output for config in (sibling, target))
    return own <= _CHEAP_SIBLING * other
