"""Pieces that the model families share."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array


class Weights(nn.Module):
    """A leaf of the parameter tree, declared once with its shape and its logical axes.

    The parameter comes back as it is stored, which for a matrix may be packed.
    """

    leaf: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    biased: bool = False

    @nn.compact
    def __call__(self) -> Any:
        if self.is_initializing():
            self._declare(self.leaf, self.shape, self.axes)
            if self.biased:
                self._declare("bias", self.shape[-1:], self.axes[-1:])
        return nn.unbox(self.get_variable("params", self.leaf))

    def bias(self) -> Array:
        return nn.unbox(self.get_variable("params", "bias"))

    def _declare(self, name: str, shape: tuple[int, ...], axes: tuple[str, ...]) -> None:
        self.param(name, nn.with_logical_partitioning(nn.initializers.zeros, axes), shape)


def matrix(biased: bool = False, **sizes: int) -> Weights:
    """An [in, out] matrix, as in `matrix(embed=512, mlp=2048)`."""
    return Weights("kernel", tuple(sizes.values()), tuple(sizes), biased)


def embedding(**sizes: int) -> Weights:
    return Weights("embedding", tuple(sizes.values()), tuple(sizes))


def norm_scale(size: int, biased: bool = False) -> Weights:
    return Weights("scale", (size,), ("embed",), biased)


def look_up(table: Array, ids: Array) -> Array:
    """Ids past the table are clipped: a draft may have fewer than its target."""
    return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)


def split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, -1)


def join_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


def keep_last(x: Array, count: Array) -> tuple[Array, Array]:
    """Each row's last token in use, and the new count."""
    last = jnp.maximum(count - 1, 0)[:, None, None]
    return jnp.take_along_axis(x, last, 1, mode="clip"), jnp.minimum(count, 1)
