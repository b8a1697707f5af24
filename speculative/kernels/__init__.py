"""The operations that models are made of: XLA everywhere, and native code on a CPU.

The operands choose the back end. `Packed` weights and native caches go to csrc/.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.errors import Error, logger
from speculative.kernels import native, xla
from speculative.kernels.layout import Layout
from speculative.kernels.operands import Activation, Cache, Norm, Packed, Span

__all__ = [
    "Activation", "Backend", "Cache", "Layout", "Norm", "Packed", "Span",
    "attend", "choose_backend", "default_dtype", "keep", "linear", "pin", "write",
]  # fmt: skip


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
    def replicas(self) -> int:
        """Copies of the model, between which a batch is shared."""
        return self.layout.mesh.shape["data"] if self.layout else 1

    def by_rows(self, activations: Array, *axes: str) -> Array:
        """Splits them by the batch, and by the logical `axes` that follow it."""
        return self.layout.constrain(activations, "batch", *axes) if self.layout else activations

    def empty_caches(
        self, layers: int, batch: int, capacity: int, heads: int, size: int
    ) -> list[Cache]:
        if self.native:
            return native.empty_caches(layers, batch, capacity, heads, size)
        zeros = jnp.zeros((batch, heads, capacity, size), self.dtype)
        return [Cache(zeros, zeros, native=False, layout=self.layout)] * layers


def pin(tree: Any, layout: Layout) -> Any:
    """Gives a program's outputs the one sharding that the next program is compiled for."""

    def pinned(node: Any) -> Any:
        if isinstance(node, Cache) and node.layout is not None:
            return node.layout.constrain(node, "batch", "heads")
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
    weights: Sequence[Any],
    count: Int[Array, " batch"],
    *,
    norm: Norm | None = None,
    bias: Float[Array, " columns"] | None = None,
    activation: Activation = "none",
    residual: Float[Array, "batch n columns"] | None = None,
) -> Sequence[Float[Array, "batch n columns"]]:
    """residual + activation(norm(x) @ W + bias), for the first `count` tokens of each row.

    Several [in, out] matrices share one pass and give an output each; they then take no bias,
    residual or activation, except `gated_gelu`.
    """
    if isinstance(weights[0], Packed):
        return native.linear(x, weights, count, norm, bias, activation, residual)
    return xla.linear(x, weights, norm, bias, activation, residual)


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

    `bias` is indexed by key position minus query position, with 0 in the middle; its ends hold
    for all greater distances.
    """
    return (native if cache.native else xla).attend(queries, cache, span, length, bias, scale)
