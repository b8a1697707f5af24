"""The target's log-probabilities of given outputs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from speculative.decoding import rows
from speculative.decoding.protocols import Inputs, Model
from speculative.decoding.sampling import argmax

CHUNK = 128  # Tokens that are scored at once, which bounds the memory for their logits.


def logprobs(
    model: Model,
    cache: PyTree,
    inputs: Inputs,
    input_of: Int[Array, " candidates"],
    outputs: Int[Array, "candidates width"],
    lengths: Int[Array, " candidates"],
) -> tuple[Float[Array, "candidates width"], Bool[Array, "candidates width"]]:
    """Each token's log-probability, and whether greedy decoding would choose it.

    One prefill serves all of an input's candidates. A width over `CHUNK` is a multiple of it.
    """
    width = outputs.shape[1]
    cache, inputs = jax.tree.map(lambda array: array[input_of], (cache, inputs))
    position = inputs.prefix_length - 1
    size = min(width, CHUNK)
    read = jnp.hstack([rows.read(inputs.prefix, position, 1), outputs[:, :-1]])

    def score_chunk(cache: PyTree, first: Array) -> tuple[PyTree, tuple[Array, Array]]:
        tokens, wanted = (jax.lax.dynamic_slice_in_dim(a, first, size, 1) for a in (read, outputs))
        count = jnp.clip(lengths - first, 0, size)
        logits, cache = model.score(cache, tokens, position + first, count)
        chosen = jnp.take_along_axis(logits, wanted[..., None], -1)[..., 0]
        return cache, (chosen - jax.nn.logsumexp(logits, -1), argmax(logits) == wanted)

    _, pieces = jax.lax.scan(score_chunk, cache, jnp.arange(0, width, size))
    return jax.tree.map(lambda piece: piece.swapaxes(0, 1).reshape(outputs.shape), pieces)
