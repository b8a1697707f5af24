"""Which of a model's logical axes are split between devices, and what each device then holds."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from speculative.kernels import Backend
from speculative.models.config import Config
from speculative.models.parameters import Parameter

# A device reads this much in about the time of a layer's three all-reduces, so a finer split
# gains nothing. It is estimated from published bandwidths and latencies, not measured.
_SMALLEST_SHARE = 16 << 20


def split_axes(config: Config, parts: int) -> frozenset[str]:
    """Those that divide evenly. Query heads stay on the device of the keys that they share."""
    lengths = {"mlp": config.mlp, "vocab": config.vocab_size}
    if config.splits_heads:
        lengths |= dict.fromkeys(("heads", "joined_kv"), config.key_value_heads)
    return frozenset(axis for axis, length in lengths.items() if length % parts == 0)


def gains_from_split(config: Config, dtype: str, parts: int) -> bool:
    size = config.sizes
    layer = (size.step - size.output) / config.decoder_layers
    return layer * jnp.dtype(dtype).itemsize / parts >= _SMALLEST_SHARE


def draft_backend(config: Config, backend: Backend) -> Backend:
    """A small draft is replicated, so that its many steps need no collectives."""
    if backend.layout is None:
        return backend
    split = split_axes(config, backend.layout.mesh.shape["model"])
    if "heads" not in split or not gains_from_split(config, backend.dtype, parts=2):
        split = frozenset()
    return dataclasses.replace(backend, layout=dataclasses.replace(backend.layout, split=split))


def float_dtype(parameter: Parameter, backend: Backend) -> np.dtype:
    """Its type on XLA, before any quantization."""
    return jnp.dtype("float32" if parameter.kind == "vector" else backend.float_dtype)


def bytes_per_device(config: Config, backend: Backend, bits: int | None = None) -> int:
    """Of the weights, with matrices in `bits` if those are given. Scales are left out."""
    bits, total = bits or 8 * jnp.dtype(backend.dtype).itemsize, 0
    for parameter in config.parameters.values():
        shape = parameter.shape
        if backend.layout is not None:
            shape = backend.layout.sharding(*parameter.axes).shard_shape(shape)
        is_matrix = parameter.kind == "matrix"
        each = bits if is_matrix else 8 * float_dtype(parameter, backend).itemsize
        total += math.prod(shape) * each // 8
    return total
