"""Attention for a long pass over a prompt, which never holds a score for every query and key."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from speculative.errors import first_line, is_out_of_memory, logger
from speculative.hardware import gpus
from speculative.kernels.operands import Heads, KVCache, Span

QUERIES = 256  # Plain attention takes this many queries at a time.
_FUSED_HEAD_SIZES = (64, 128)  # Every cuDNN 9 takes these, on every card from Ampere on.
_CHECKED_QUERIES = 64
_MAX_RELATIVE_ERROR = 0.05  # bfloat16's rounding gives about a tenth of this.


def in_parts(attend: Callable[[Heads, Span], Heads], queries: Heads, span: Span) -> Heads:
    """`attend`, for `QUERIES` of the queries at a time. Their number is a multiple of that."""
    batch, n, *rest = queries.shape

    def part(queries_and_offset: tuple[Array, Array]) -> Array:
        own, offset = queries_and_offset
        count = jnp.clip(span.count - offset, 0, QUERIES)
        return attend(own, Span(span.position + offset, count))

    parts = queries.reshape(batch, -1, QUERIES, *rest).swapaxes(0, 1)
    return (
        jax.lax.map(part, (parts, jnp.arange(0, n, QUERIES))).swapaxes(0, 1).reshape(queries.shape)
    )


def can_fuse(device: Any, queries: Heads, cache: KVCache) -> bool:
    """Whether `fused` suits this cache, and has been seen to work for such shapes on this card."""
    is_suited = cache.values is None and cache.keys.dtype == jnp.bfloat16
    if not (is_suited and queries.shape[-1] in _FUSED_HEAD_SIZES and _has_cudnn(device)):
        return False
    return _works(queries.shape, cache.keys.shape[1])


def fused(queries: Heads, cache: KVCache, scale: float) -> Heads:
    """For a text's first tokens, which fill the cache. Padding comes last, and so is not seen."""
    keys, values = jnp.split(cache.keys.swapaxes(1, 2), 2, -1)
    return _attention(queries.astype(keys.dtype), keys, values, scale).astype(jnp.float32)


def _attention(queries: Array, keys: Array, values: Array, scale: float) -> Array:
    return jax.nn.dot_product_attention(
        queries, keys, values, scale=scale, is_causal=True, implementation="cudnn"
    )


def _has_cudnn(device: Any) -> bool:
    """JAX asks the card itself while it traces, so a plan's stand-in gets plain attention."""
    return device.platform == "gpu" and device in jax.devices() and not gpus.predates_ampere(device)


@functools.cache
def _works(shape: tuple[int, ...], key_heads: int) -> bool:
    """Compares the last row's first and last queries with NumPy, on random numbers."""
    batch, n, heads, size = shape
    random = np.random.default_rng(0)
    queries, keys, values = (
        random.standard_normal((n, count, size), np.float32).astype(jnp.bfloat16)
        for count in (heads, key_heads, key_heads)
    )
    checked = np.r_[:_CHECKED_QUERIES, n - _CHECKED_QUERIES : n]

    def attend(*row: Array) -> Array:
        q, k, v = (jnp.broadcast_to(array, (batch, *array.shape)) for array in row)
        return _attention(q, k, v, size**-0.5)[-1, checked]

    try:  # A compiled program runs at once, even while another is being traced.
        program = jax.jit(attend).lower(queries, keys, values).compile()
        found = np.asarray(program(queries, keys, values), np.float32)
    except (RuntimeError, ValueError) as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise  # That says nothing about cuDNN.
        logger.info("Prompts are read without cuDNN's attention: %s.", first_line(error))
        return False
    own = queries[checked].astype(np.float32).swapaxes(0, 1)
    keys, values = (
        np.repeat(array.astype(np.float32).swapaxes(0, 1), heads // key_heads, 0)
        for array in (keys, values)
    )
    weights = np.exp(own @ keys.swapaxes(1, 2) * size**-0.5) * (np.arange(n) <= checked[:, None])
    expected = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1)
    errors = np.linalg.norm(found - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))
    if not (is_right := bool((errors <= _MAX_RELATIVE_ERROR).all())):
        logger.warning("Prompts are read without cuDNN's attention, whose results are wrong here.")
    return is_right
