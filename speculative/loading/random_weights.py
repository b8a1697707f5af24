"""Models with random weights, made on the devices, for checks that need no checkpoint."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from speculative.kernels import Backend
from speculative.loading.params import as_stored
from speculative.loading.sharding import float_dtype
from speculative.models.config import ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import Parameter

_SMALL = 0.05  # The spread of embeddings and vectors, so that the layers make most of the logits.


def random_model(
    config: ModelConfig, backend: Backend, bits: int | None = None, without: Iterable[str] = ()
) -> LoadedModel:
    """A model for XLA or the CUDA kernels, less the parameters that start with any of `without`."""
    bits = bits or backend.integer_bits
    params = {}
    for seed, (name, parameter) in enumerate(config.parameters.items()):
        if name.startswith(tuple(without)):
            continue
        weights = _random_weights(name, parameter, backend, seed)
        params[name] = as_stored(weights, parameter, backend, bits)
    return LoadedModel(params, config, backend)


def _random_weights(name: str, parameter: Parameter, backend: Backend, seed: int) -> Array:
    spread = parameter.shape[0] ** -0.5 / 2 if parameter.kind == "matrix" else _SMALL
    sharding = backend.partitioner and backend.partitioner.sharding(*parameter.axes)
    draw = _sampler(parameter.shape, float_dtype(parameter, backend), sharding)
    return draw(seed, float(name.endswith("scale")), spread)


@functools.cache
def _sampler(
    shape: tuple[int, ...], dtype: jnp.dtype, sharding: jax.sharding.Sharding | None
) -> jax.stages.Wrapped:
    def draw(seed: Array, mean: Array, spread: Array) -> Array:
        return (mean + spread * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)

    return jax.jit(draw, out_shardings=sharding)
