"""The target's log-probabilities of given outputs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from speculative.decoding import rows
from speculative.decoding.protocols import Inputs, Model
from speculative.decoding.sampling import argmax

CHUNK = 128  # This many tokens are scored at once, which bounds the memory for their logits.


def logprobs(
    model: Model,
    cache: PyTree,
    inputs: Inputs,
    input_of: Int[Array, " rows"],
    outputs: Int[Array, "rows width endings"],
    lengths: Int[Array, " rows"],
    *,
    skips_padding: bool,
) -> tuple[Float[Array, "rows width endings"], Bool[Array, "rows width endings"]]:
    """Each token's log-probability, and whether greedy decoding would choose it.

    One prefill serves all of an input's rows. A row's outputs differ only in their last tokens, so
    one pass serves them all. A width over `CHUNK` is a multiple of it.
    """
    width = outputs.shape[1]
    cache, inputs = jax.tree.map(lambda array: array[input_of], (cache, inputs))
    position = inputs.prefix_length - 1
    size = min(width, CHUNK)
    read = jnp.hstack([rows.read(inputs.prefix, position, 1), outputs[:, :-1, 0]])

    def score_chunk(cache: PyTree, first: Array) -> tuple[PyTree, tuple[Array, Array]]:
        tokens, wanted = (jax.lax.dynamic_slice_in_dim(a, first, size, 1) for a in (read, outputs))
        count = jnp.clip(lengths - first, 0, size)
        logits, cache = model.score(cache, tokens, position + first, count)
        totals, best = _summary_of_used(logits, count) if skips_padding else _summary(logits)
        chosen = jnp.take_along_axis(logits, wanted, -1)
        return cache, (chosen - totals[..., None], best[..., None] == wanted)

    _, pieces = jax.lax.scan(score_chunk, cache, jnp.arange(0, width, size))
    return jax.tree.map(lambda piece: piece.swapaxes(0, 1).reshape(outputs.shape), pieces)


def _summary(logits: Float[Array, "... vocab"]) -> tuple[Array, Array]:
    """The logarithm of softmax's denominator, and the likeliest token."""
    return jax.nn.logsumexp(logits, -1), argmax(logits)


def _summary_of_used(
    logits: Float[Array, "rows n vocab"], count: Int[Array, " rows"]
) -> tuple[Array, Array]:
    """`_summary` of each row's first `count` tokens, one at a time."""
    ends = count.cumsum()

    def add(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        row = (ends <= number).sum()
        place = row, number - ends[row] + count[row]
        return jax.tree.map(lambda a, new: a.at[place].set(new), found, _summary(logits[place]))

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(_summary, logits))
    return jax.lax.fori_loop(0, ends[-1], add, empty)
