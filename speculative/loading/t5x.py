"""A model that T5X saved, read without T5X or TensorFlow, or a running T5X's parameters."""

import dataclasses
import functools
import json
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array

from speculative.errors import Error
from speculative.formats.tensors import in_memory
from speculative.formats.training_run import T5X_STEPS, gin_setting
from speculative.io.storage import Folder
from speculative.kernels import Backend
from speculative.loading import t5x_params
from speculative.loading.checkpoint import Checkpoint, Weights
from speculative.loading.sharding import float_dtype
from speculative.models.config import ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.t5 import T5X_CHECKPOINTS, T5Config
from speculative.text import SentencePiece, Tokenizer, read_tokenizer


class T5xCheckpoint(Checkpoint):
    """A `checkpoint_N` folder, its parent, or a public checkpoint's short name."""

    has_hub_siblings = False
    beam_search = "t5x"

    def __init__(self, name: str) -> None:
        self.name = name
        self.generation_config = {}
        self._public = T5X_CHECKPOINTS.get(name)

    @functools.cached_property
    def config(self) -> ModelConfig:
        """A public checkpoint's config is known without a connection."""
        return self._public.config if self._public else self.weights.config

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """A checkpoint does not hold its vocabulary, so only the public checkpoints have one."""
        if self._public is None or self._public.vocabulary is None:
            return None
        return read_tokenizer(self._public.vocabulary)

    @functools.cached_property
    def _step(self) -> Folder:
        return T5X_STEPS.latest(Folder(self._public.location if self._public else self.name))

    @functools.cached_property
    def weights(self) -> Weights:
        from speculative.formats.t5x_arrays import as_tensor, open_arrays

        step = self._step
        arrays = open_arrays(self._step)
        activations = None if self._public else gin_setting(step, *t5x_params.ACTIVATION_BINDINGS)
        distance = None if self._public else gin_setting(step, t5x_params.DISTANCE_BINDING)
        try:
            config, views = t5x_params.from_t5x(arrays, activations)
            config = t5x_params.with_max_distance(config, distance)
        except ValueError as error:
            raise Error(f"Cannot run {step}: {error}; use a whole T5 checkpoint.") from error
        tensors = {
            name: in_memory(view)
            if isinstance(view, np.ndarray)
            else as_tensor(view, config.parameters[name].shape, f"{name} in {step}")
            for name, view in views.items()
        }
        return Weights(config, tensors)

    def transformers_files(self) -> dict[str, bytes]:
        assert isinstance(self.config, T5Config)
        distance = {"relative_attention_max_distance": self.config.max_distance}
        stored = self.config.to_huggingface() | distance
        files = {"config.json": json.dumps(stored, indent=1).encode()}
        if isinstance(self.tokenizer, SentencePiece):
            files["spiece.model"] = self.tokenizer.content
        return files

    def stored_names(self) -> dict[str, str]:
        return {name: p.stored[0] for name, p in self.config.parameters.items() if not p.tied}

    def _fingerprint(self) -> str:
        from speculative.formats.t5x_arrays import fingerprint

        assert isinstance(self.config, T5Config)
        # Stored runs hold fingerprints that leave the usual distance out.
        distance = self.config.max_distance
        unusual = "" if distance == T5Config.max_distance else f" {distance}"
        return f"{self.config.activation} {fingerprint(self._step)}{unusual}"


def from_t5x_params(params: Mapping[str, Array], backend: Backend, eos: int) -> LoadedModel:
    """Wraps T5X's own arrays or tracers, named by paths such as `decoder/decoder_norm/scale`."""
    try:
        config, views = t5x_params.from_t5x(params)
    except ValueError as error:
        raise Error(f"Cannot run this model: {error}; use one of T5X's T5 networks.") from error
    arrays = {
        name: views[name].reshape(parameter.shape).astype(float_dtype(parameter, backend))
        for name, parameter in config.parameters.items()
    }
    config = dataclasses.replace(config, special=config.special._replace(stop=(eos,)))
    # The barrier keeps XLA from moving a transpose into the loop.
    return LoadedModel(jax.lax.optimization_barrier(arrays), config, backend)
