"""Which of a model's logical axes are split between devices, and what each device then holds."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from speculative.kernels import Backend, XlaBackend
from speculative.models.config import ModelConfig
from speculative.models.parameters import Parameter

# A device reads this much in about the time of a layer's three all-reduces, so a finer split
# gains nothing. It is estimated from published bandwidths and latencies, not measured.
_MIN_SHARD_BYTES = 16 << 20


def split_axes(config: ModelConfig, parts: int) -> frozenset[str]:
    """The axes that divide evenly."""
    lengths = config.splittable_axes()
    return frozenset(axis for axis, length in lengths.items() if length % parts == 0)


def gains_from_split(config: ModelConfig, dtype: str, parts: int) -> bool:
    size = config.sizes
    layer = (size.step - size.output) / config.decoder_layers
    return layer * jnp.dtype(dtype).itemsize / parts >= _MIN_SHARD_BYTES


def draft_backend(config: ModelConfig, backend: Backend) -> Backend:
    """A small draft is replicated, so that its many steps need no collectives."""
    if config.unsupported_by(backend):  # A draft's kernels change only the speed.
        backend = XlaBackend(dtype=backend.dtype, partitioner=backend.partitioner)
    if backend.partitioner is None:
        return backend
    split = split_axes(config, backend.partitioner.mesh.shape["model"])
    if "heads" not in split or not gains_from_split(config, backend.dtype, parts=2):
        split = frozenset()
    return dataclasses.replace(
        backend, partitioner=dataclasses.replace(backend.partitioner, split=split)
    )


def float_dtype(parameter: Parameter, backend: Backend) -> np.dtype:
    """A parameter's type on XLA, before any quantization."""
    return jnp.dtype("float32" if parameter.kind == "vector" else backend.float_dtype)


def bytes_per_device(config: ModelConfig, backend: Backend, bits: int | None = None) -> int:
    """The weights' bytes, with matrices in `bits` if given. Scales are left out."""
    bits = bits or 8 * jnp.dtype(backend.dtype).itemsize
    total = 0
    for parameter in config.parameters.values():
        shape = parameter.shape
        if backend.partitioner is not None:
            shape = backend.partitioner.sharding(*parameter.axes).shard_shape(shape)
        is_matrix = parameter.kind == "matrix"
        element_bits = bits if is_matrix else 8 * float_dtype(parameter, backend).itemsize
        total += math.prod(shape) * element_bits // 8
    return total
