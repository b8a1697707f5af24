"""A model that T5X saved, read without T5X or TensorFlow, or one that it holds in memory."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array

from speculative.checkpoints.steps import T5X_STEPS
from speculative.checkpoints.t5x import gin_setting
from speculative.checkpoints.tensors import InMemory, Tensor
from speculative.errors import Error
from speculative.io.storage import Folder
from speculative.kernels import Backend
from speculative.loading import t5x_params
from speculative.loading.checkpoint import Checkpoint, Weights
from speculative.loading.sharding import float_dtype
from speculative.models.config import Config, KnownModel
from speculative.models.model import LoadedModel
from speculative.models.t5 import T5X_CHECKPOINTS, T5Config
from speculative.text import Tokenizer, read_tokenizer


class T5xCheckpoint(Checkpoint):
    """A `checkpoint_N` folder, its parent, or a public one's short name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._public = T5X_CHECKPOINTS.get(name)

    @functools.cached_property
    def config(self) -> Config:
        """A public checkpoint's is known without a connection."""
        return self._public.config if self._public else self.weights.config

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """A checkpoint does not hold its vocabulary, so only a public one's is known."""
        if self._public is None or self._public.vocabulary is None:
            return None
        return read_tokenizer(self._public.vocabulary)

    @functools.cached_property
    def _step(self) -> Folder:
        return T5X_STEPS.latest(Folder(self._public.location if self._public else self.name))

    def _open_weights(self) -> Weights:
        from speculative.checkpoints.t5x_arrays import ChunkedTensor, open_arrays

        step, arrays = self._step, open_arrays(self._step)
        activations = None if self._public else gin_setting(step, *t5x_params.ACTIVATION_BINDINGS)
        try:
            config, views = t5x_params.from_t5x(arrays, activations)
        except ValueError as error:
            raise Error(f"Cannot run {step}: {error}; use a whole T5 checkpoint.") from error
        tensors: dict[str, Tensor] = {
            name: InMemory(view)
            if isinstance(view, np.ndarray)
            else ChunkedTensor(view, config.parameters[name].shape, f"{name} in {step}")
            for name, view in views.items()
        }
        return Weights(config, tensors)

    def _fingerprint(self) -> str:
        from speculative.checkpoints.t5x_arrays import fingerprint

        assert isinstance(self.config, T5Config)
        return f"{self.config.activation} {fingerprint(self._step)}"

    def _is_same_source(self, public: KnownModel) -> bool:
        return public.name in T5X_CHECKPOINTS


def from_t5x_params(
    params: Mapping[str, Array], backend: Backend, eos: int, mlp_activations: object = None
) -> LoadedModel:
    """Over T5X's own arrays, by their paths such as `decoder/decoder_norm/scale`.

    They may be tracers, inside T5X's program.
    """
    try:
        config, views = t5x_params.from_t5x(params, mlp_activations)
    except ValueError as error:
        raise Error(f"Cannot run this model: {error}; use one of T5X's T5 networks.") from error
    arrays = {
        name: views[name].reshape(parameter.shape).astype(float_dtype(parameter, backend))
        for name, parameter in config.parameters.items()
    }
    config = dataclasses.replace(config, special=config.special._replace(stop=(eos,)))
    # The barrier keeps XLA from moving a transpose into the loop.
    return LoadedModel(jax.lax.optimization_barrier(arrays), config, backend)
