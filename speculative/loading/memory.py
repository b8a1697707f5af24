"""Weights that come from a user's arrays, for a new model or in place of a loaded one's."""

import dataclasses
import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from speculative.errors import Error
from speculative.formats.tensors import Tensor
from speculative.hardware import host
from speculative.kernels import Backend, Matrix
from speculative.loading import params, state_dict
from speculative.loading.checkpoint import Checkpoint, Weights
from speculative.loading.sharding import float_dtype
from speculative.loading.state_dict import Arrays, GivenArray
from speculative.models.config import ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import EMBEDDING, OUTPUT, Parameter, Params
from speculative.text import Tokenizer

_MAX_THREADS = 8  # Each thread may hold a copy of one array.


class MemoryCheckpoint(Checkpoint):
    """Another checkpoint's config and tokenizer, with all of the weights given."""

    def __init__(self, base: Checkpoint, arrays: Arrays) -> None:
        self.name = base.name
        self.generation_config = base.generation_config
        self._base = base
        self._given = self._completed(state_dict.match(base.config, arrays))
        embedding = self._given[EMBEDDING]
        output = self._given[OUTPUT].flipped()
        self.has_own_output = not (base.ties_output and embedding.equals(output))
        stored: dict[str, Tensor] = {EMBEDDING: embedding}
        stored[OUTPUT] = output if self.has_own_output else embedding
        self._config = base.corrected_config(stored)

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._base.tokenizer

    @property
    def sibling(self) -> str | None:  # type: ignore[override]
        return self._base.sibling

    @functools.cached_property
    def weights(self) -> Weights:
        return Weights(self._config, dict(self._given))

    def load(self, backend: Backend, bits: int | None = None) -> LoadedModel:
        """Releases the user's arrays afterwards, and so can be called only once."""
        given = self._given
        self._given = {}
        vars(self).pop("weights", None)
        placed = _placed(self._config, given, backend, old={})
        return LoadedModel(placed, self._config, backend, beam_search=self._base.beam_search)

    @property
    def beam_search(self) -> str:  # type: ignore[override]
        return self._base.beam_search

    def _completed(self, given: dict[str, GivenArray]) -> dict[str, GivenArray]:
        config = self._base.config
        table = config.parameters
        if table[OUTPUT].tied and OUTPUT in given:
            given.setdefault(EMBEDDING, given[OUTPUT].flipped())
        if lacking := state_dict.missing(table, given):
            raise Error(
                f"params lacks {config.state_dict_name(table[lacking[0]])}; give all the weights, "
                "or load the target and then call update_params."
            )
        given.setdefault(OUTPUT, given[EMBEDDING].flipped())
        for name, parameter in table.items():
            if name not in given and parameter.default:
                given[name] = GivenArray(name, parameter.default(*parameter.shape))
        return {name: given[name] for name in table}

    def _fingerprint(self) -> str:
        """Tells it from every stored checkpoint. No run records weights that are in memory."""
        return f"In memory: {self._config}"


def updated(model: LoadedModel, arrays: Arrays, ties_output: bool) -> LoadedModel:
    """A new model that fits the old one's compiled programs, and shares what was not given."""
    given = state_dict.match(model.config, arrays)
    if ties_output and OUTPUT in given:
        output = given[OUTPUT].flipped()
        state_dict.require_equal(given.setdefault(EMBEDDING, output), output)
    if ties_output and EMBEDDING in given:
        given[OUTPUT] = given[EMBEDDING].flipped()
    placed = _placed(model.config, given, model.backend, model.params)
    for name, new in placed.items():
        # A program is compiled for a matrix's static fields too.
        structure = jax.tree.structure(model.params[name])
        placed[name] = jax.tree.unflatten(structure, jax.tree.leaves(new))
    return dataclasses.replace(model, params={**model.params, **placed})


def _placed(
    config: ModelConfig, given: Mapping[str, GivenArray], backend: Backend, old: Params
) -> dict[str, Matrix]:
    """Copies the arrays to the devices, so that the user may then change or donate them."""
    has_own_devices = backend.partitioner is not None or backend.platform != "cpu"

    def place(name: str) -> Matrix:
        parameter = config.parameters[name]
        given_array = given[name]
        bits = params.stored_bits(name, backend, None)
        is_on_device = has_own_devices and isinstance(given_array.array, jax.Array)
        if parameter.kind == "matrix" and not (is_on_device or backend.partitioner):
            matrix, is_finite = backend.store_and_check(given_array.read(), bits)
            if not is_finite:
                raise given_array.not_finite()
            return matrix
        given_array.require_finite()
        if is_on_device:
            floats = _on_devices(given_array, parameter, backend)
            return jax.block_until_ready(params.as_stored(floats, parameter, backend, bits))
        return params.place(name, parameter, given_array, backend, like=old.get(name))

    if has_own_devices:  # Every host must start the same programs in the same order.
        return {name: place(name) for name in config.parameters if name in given}
    with ThreadPoolExecutor(min(host.thread_count(), _MAX_THREADS)) as pool:
        return dict(zip(given, pool.map(place, given), strict=True))


def _on_devices(given: GivenArray, parameter: Parameter, backend: Backend) -> jax.Array:
    """The floats in the table's layout and sharding, without a visit to the host."""
    array = given.array
    assert isinstance(array, jax.Array)
    partitioner = backend.partitioner
    if partitioner:
        axes = parameter.axes[::-1] if given.transposed else parameter.axes
        array = jax.device_put(array, partitioner.sharding(*axes))
    elif array.devices() != {backend.device}:
        array = jax.device_put(array, backend.device)
    dtype = float_dtype(parameter, backend)
    sharding = partitioner.sharding(*parameter.axes) if partitioner else None
    return _converter(given.transposed, given.offset, dtype, sharding)(array)


@functools.cache
def _converter(
    transposed: bool, offset: float, dtype: np.dtype, sharding: NamedSharding | None
) -> jax.stages.Wrapped:
    def convert(array: jax.Array) -> jax.Array:
        array = array.astype(jnp.float32) + offset if offset else array
        return jnp.array(array.T if transposed else array, dtype, copy=True)

    return jax.jit(convert, out_shardings=sharding)
