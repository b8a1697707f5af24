"""The operations that models are made of: XLA everywhere, and native code on a CPU.

The operands choose the back end. `PackedMatrix` weights and native caches go to csrc/.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from speculative.errors import Error, logger
from speculative.kernels import native, packing, xla
from speculative.kernels.layout import Layout
from speculative.kernels.matrices import (
    first_columns,
    matrix_bits,
    matrix_bytes,
    matrix_shape,
    quantize,
)
from speculative.kernels.operands import (
    Activation,
    Cache,
    Matrix,
    Norm,
    PackedMatrix,
    QuantizedMatrix,
    Span,
)

__all__ = [
    "Activation", "Backend", "Cache", "Layout", "Matrix", "Norm", "PackedMatrix", "QuantizedMatrix",
    "Span", "attend", "choose_backend", "default_dtype", "first_columns", "keep", "linear",
    "matrix_bits", "matrix_bytes", "matrix_shape", "pin", "quantize", "rotate", "write",
]  # fmt: skip

_Arrays = TypeVar("_Arrays")


@dataclasses.dataclass(frozen=True)
class Backend:
    """Which kernels run a model, the precision of its matrices, and its mesh if it has one."""

    native: bool = False
    dtype: str = "float32"
    layout: Layout | None = None

    @property
    def platform(self) -> str:
        return self.layout.mesh.devices.flat[0].platform if self.layout else jax.default_backend()

    @property
    def float_dtype(self) -> str:
        """The type of what an int8 model does not round, and of all of any other model."""
        return default_dtype(self.platform) if self.integer_bits else self.dtype

    @property
    def cache_dtype(self) -> str:
        """Of keys and values. The native kernels round them only where products are in integers."""
        if self.native:
            return "bfloat16" if self.integer_bits else "float32"
        return self.float_dtype

    @property
    def integer_bits(self) -> int | None:
        """Of the matrices, if the dtype rounds them to integers."""
        return 8 if self.dtype == "int8" else None

    @property
    def replicas(self) -> int:
        """Copies of the model, between which a batch is shared."""
        return self.layout.mesh.shape["data"] if self.layout else 1

    def by_rows(self, activations: Array, *axes: str) -> Array:
        """Splits them by the batch, and by the logical `axes` that follow it."""
        return self.layout.constrain(activations, "batch", *axes) if self.layout else activations

    def empty_caches(
        self, layers: int, batch: int, capacity: int, heads: int, size: int
    ) -> list[Cache]:
        shape = (batch, capacity, heads, size)
        if self.native:
            return native.empty_caches(layers, shape, self.cache_dtype)
        return [xla.empty_cache(shape, self.cache_dtype, self.platform, self.layout)] * layers

    def fill_cache(
        self,
        keys: Float[Array, "batch n heads size"],
        values: Float[Array, "batch n heads size"],
        count: Int[Array, " batch"],
    ) -> Cache:
        """A cache of capacity n that holds each row's first `count` keys and values."""
        if self.native:
            return native.fill_cache(keys, values, count, self.cache_dtype)
        return xla.filled_cache(keys, values, self.cache_dtype, self.platform, self.layout)

    def matrix_store(self, bits: int | None = None) -> Callable[[np.ndarray], Matrix]:
        """Copies [in, out] matrices to one device, in `float_dtype` or quantized to `bits`.

        It may be called from several threads.
        """
        if self.native:
            bits = bits or (16 if self.dtype == "bfloat16" else None)
            return functools.partial(packing.pack, bits=bits)

        def store(matrix: np.ndarray) -> Matrix:
            array = jax.device_put(np.array(matrix, jnp.dtype(self.float_dtype), order="C"))
            return jax.block_until_ready(quantize(array, bits) if bits else array)

        return store


def pin(tree: _Arrays, layout: Layout) -> _Arrays:
    """Gives a program's outputs the one sharding that the next program is compiled for."""

    def pinned(node: Array | Cache) -> Array | Cache:
        if isinstance(node, Cache):
            axes = ("batch", "slots", "heads") if node.slots_first else ("batch", "heads")
            return (node.layout or layout).constrain(node, *axes)
        return layout.constrain(node, *["batch"][: node.ndim])

    return jax.tree.map(pinned, tree, is_leaf=lambda node: isinstance(node, Cache))


def default_dtype(platform: str | None = None) -> str:
    return "float32" if (platform or jax.default_backend()) == "cpu" else "bfloat16"


def choose_backend(kernels: str, dtype: str | None, platform: str) -> Backend:
    """Resolves the `kernels` and `dtype` options for devices of `platform`."""
    dtype = dtype or default_dtype(platform)
    if kernels == "native":
        if platform != "cpu":
            raise Error(f"kernels=native runs on a CPU, not on a {platform}; use auto or xla.")
        try:
            native.library()
        except Error as error:
            raise Error(f"The native kernels are unavailable: {error}.") from error
        return Backend(True, dtype)
    return Backend(kernels == "auto" and platform == "cpu" and _native_or_warn(), dtype)


@functools.cache
def _native_or_warn() -> bool:
    try:
        native.library()
    except Error as error:
        logger.warning("Using XLA, which is slower on a CPU than the native kernels: %s.", error)
        return False
    return True


def linear(
    x: Float[Array, "batch n depth"],
    weights: Sequence[Matrix],
    count: Int[Array, " batch"],
    *,
    norm: Norm | None = None,
    biases: Sequence[Float[Array, " columns"] | None] | None = None,
    activation: Activation = "none",
    gated: bool = False,
    residual: Float[Array, "batch n columns"] | None = None,
) -> Sequence[Float[Array, "batch n columns"]]:
    """residual + activation(norm(x) @ W + bias), for the first `count` tokens of each row.

    Several [in, out] matrices share one pass and give an output each; they then take no residual.
    If `gated`, two give one output: activation(x @ first) * (x @ second).
    """
    biases = biases or [None] * len(weights)
    if isinstance(weights[0], PackedMatrix):
        packed = cast(Sequence[PackedMatrix], weights)
        return native.linear(x, packed, count, norm, biases, activation, gated, residual)
    arrays = cast(Sequence[Array | QuantizedMatrix], weights)
    return xla.linear(x, arrays, norm, biases, activation, gated, residual)


def rotate(
    x: Float[Array, "batch n heads size"],
    cos: Float[Array, "#batch n half_size"],
    sin: Float[Array, "#batch n half_size"],
    cache: Cache,
) -> Float[Array, "batch n heads size"]:
    """Rotary positions: entries i and i + size / 2 of each head are turned by the angle i.

    `cache` is the one that x is meant for, and tells the back end.
    """
    return (native if cache.native else xla).rotate(x, cos, sin)


def write(
    cache: Cache,
    keys: Float[Array, "batch n heads size"],
    values: Float[Array, "batch n heads size"],
    span: Span,
) -> Cache:
    """Stores a block's keys and values, in place. What falls past the end is dropped."""
    return (native if cache.native else xla).write(cache, keys, values, span)


def keep(cache: Cache, slots: Int[Array, "batch n"], span: Span) -> Cache:
    """Moves the entries at `slots` to the span, in place."""
    return (native if cache.native else xla).keep(cache, slots, span)


def attend(
    queries: Float[Array, "batch n heads size"],
    cache: Cache,
    span: Span,
    *,
    length: Int[Array, " batch"] | None = None,
    bias: Float[Array, "heads distances"] | None = None,
    scale: float = 1.0,
) -> Float[Array, "batch n heads size"]:
    """Attention to the first `length` keys, or without it to each query's ancestors and itself.

    With fewer heads in the cache, each serves a run of neighbouring query heads. `bias` is indexed
    by key position minus query position, with 0 in the middle; its ends hold for all greater
    distances.
    """
    return (native if cache.native else xla).attend(queries, cache, span, length, bias, scale)
