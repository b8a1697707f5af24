"""Puts a checkpoint's weights where a back end wants them, one tensor at a time."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from speculative import kernels
from speculative.errors import Error
from speculative.formats.tensors import Index, Tensor, in_memory
from speculative.io import progress
from speculative.kernels import Backend, Matrix
from speculative.kernels.native.packing import in_halves, is_bfloat16, new_array
from speculative.loading.sharding import float_dtype
from speculative.models.config import ModelConfig
from speculative.models.parameters import Parameter, Params, quantized_bits

_READERS = 2  # Reading overlaps packing. More threads would only hold more tensors at once.


def read_params(
    label: str,
    config: ModelConfig,
    tensors: Mapping[str, Tensor],
    backend: Backend,
    bits: int | None,
) -> Params:
    """With `bits`, each matrix is quantized as it is read, so not all floats are in memory."""

    def read(name: str) -> Matrix:
        tensor = tensors[name]
        if backend.integer_bits and backend.partitioner is None:
            array = tensor.read()
            # Rounding would turn a NaN into a number, and the output would be wrong without a sign.
            if not np.isfinite(array).all():
                raise Error(
                    f"Some weights of {label} are not numbers, in {name}; "
                    "download or save the model again."
                )
            tensor = in_memory(array)
        return place(name, config.parameters[name], tensor, backend, bits)

    params = {}
    pool = ThreadPoolExecutor(_READERS)
    try:
        with progress.bar(f"Loading {label}", len(config.parameters)) as advance:
            placed = pool.map(read, config.parameters)
            for name, weights in zip(config.parameters, placed, strict=True):
                params[name] = weights
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return params


def place(
    name: str,
    parameter: Parameter,
    tensor: Tensor,
    backend: Backend,
    draft_bits: int | None = None,
    like: Matrix | None = None,
) -> Matrix:
    """A copy of a tensor from the host. With `like`, an embedding is stored as that one is."""
    bits = stored_bits(name, backend, draft_bits)
    if backend.partitioner is not None:
        shards = _place_shards(float_shape(parameter, backend), tensor)
        return jax.block_until_ready(as_stored(shards, parameter, backend, bits))
    array = tensor.read()
    if parameter.kind == "matrix":
        return backend.store_matrix(array, bits)
    dtype = float_dtype(parameter, backend)
    if parameter.kind == "embedding" and backend.platform == "cpu":
        # bfloat16 halves the memory at no loss here. `layers.embed` widens the rows that it takes.
        is_narrow = backend.narrows_weights and (
            is_bfloat16(array) if like is None else cast(jax.Array, like).dtype == np.uint16
        )
        if dtype == jnp.bfloat16 or (is_narrow and draft_bits):
            array = array.astype(jnp.bfloat16, copy=False).view(np.uint16)
            dtype = array.dtype
        elif is_narrow:  # A target's next weights may need all their bits.
            return in_halves(array)
    if backend.platform == "cpu":  # XLA would use the array in place, whatever `may_alias` says.
        copy = new_array(array.shape, dtype.name)
        np.copyto(copy, array, casting="unsafe")
        array = copy
    return jax.block_until_ready(jax.device_put(np.asarray(array, dtype)))


def abstract_params(config: ModelConfig, backend: Backend, bits: int | None) -> Params:
    """Shapes in place of the weights, which is enough to compile for."""
    return {
        name: as_stored(
            float_shape(parameter, backend), parameter, backend, stored_bits(name, backend, bits)
        )
        for name, parameter in config.parameters.items()
    }


def float_shape(parameter: Parameter, backend: Backend) -> jax.ShapeDtypeStruct:
    sharding = backend.partitioner.sharding(*parameter.axes) if backend.partitioner else None
    return jax.ShapeDtypeStruct(parameter.shape, float_dtype(parameter, backend), sharding=sharding)


def stored_bits(name: str, backend: Backend, draft_bits: int | None) -> int | None:
    """The bits that the matrix is quantized to, or None."""
    return draft_bits or (
        backend.integer_bits and quantized_bits(name, backend.integer_bits, backend)
    )


def as_stored(floats: Any, parameter: Parameter, backend: Backend, bits: int | None) -> Matrix:
    """Weights that are on the devices, or their shape, in the back end's layout and bits."""
    if parameter.kind != "matrix":
        return floats
    matrix = backend.lay_out(floats)
    return kernels.quantize(matrix, bits) if bits else matrix


def _place_shards(whole: jax.ShapeDtypeStruct, tensor: Tensor) -> jax.Array:
    """A process reads the box around its own devices' shards in one go, and so no chunk twice."""

    def bounds(index: Index) -> list[tuple[int, int]]:
        return [part.indices(n)[:2] for part, n in zip(index, whole.shape, strict=True)]

    local = whole.sharding.addressable_devices_indices_map(whole.shape).values()
    edges = np.array([bounds(index) for index in local])  # [shards, axes, 2]
    corner = edges[..., 0].min(0)
    box = tensor.read(tuple(map(slice, corner.tolist(), edges[..., 1].max(0).tolist())))

    def shard(index: Index | None) -> np.ndarray:
        within = np.array(bounds(index or ())) - corner[:, None]
        return np.array(box[tuple(slice(*pair) for pair in within)], whole.dtype, order="C")

    return jax.make_array_from_callback(whole.shape, whole.sharding, shard)
