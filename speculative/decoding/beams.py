"""T5X's beam search, one step at a time, over the target's log-probabilities."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from speculative.decoding.sampling import top_k

T = TypeVar("T")
NO_SCORE = -1e7  # T5X's score for a beam that does not exist.


class Beams(NamedTuple):
    """Worst first, as in T5X, whose order decides ties."""

    tokens: Int[Array, "batch width capacity"]  # The prefix, then the output.
    scores: Float[Array, "batch width"]
    lengths: Int[Array, "batch width"]  # Of the outputs.


class Search(NamedTuple):
    live: Beams  # Scored by their log-probability.
    finished: Beams  # Scored with the length penalty. An empty place has length 0.

    @classmethod
    def begin(cls, tokens: Int[Array, "batch capacity"], width: int) -> "Search":
        shape = (len(tokens), width)
        nothing = Beams(
            jnp.repeat(tokens[:, None], width, 1),
            jnp.full(shape, NO_SCORE, jnp.float32),
            jnp.zeros(shape, jnp.int32),
        )
        return cls(nothing._replace(scores=nothing.scores.at[:, 0].set(0)), nothing)

    def best(self) -> Beams:
        """The finished beams, or the live ones in a row where none has finished."""
        return select(self.finished.lengths.any(-1), self.finished, self.live)


def brevity_penalty(length: Array, length_penalty: Array) -> Array:
    return ((5.0 + length) / 6.0) ** length_penalty


def take(array: Array, indices: Int[Array, "batch n"]) -> Array:
    """`array[row, indices[row]]` for each row."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="clip"))(array, indices)


def select(rows: Bool[Array, " batch"], new: T, old: T) -> T:
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(rows, range(1, a.ndim)), a, b), new, old
    )


def _top(beams: Beams, width: int) -> tuple[Beams, Array]:
    order = jnp.flip(jax.lax.top_k(beams.scores, width)[1], -1)
    return Beams(*(take(array, order) for array in beams)), order


def extend(
    search: Search,
    log_p: Float[Array, "batch width vocab"],
    position: Int[Array, " batch"],
    eos: int,
    length_penalty: Array,
) -> tuple[Search, Int[Array, "batch width"], Int[Array, "batch width"]]:
    """Adds a token at `position`. Also gives each new live beam's parent and token."""
    batch, width, vocab = log_p.shape
    # Twice the width, so that enough go on even if every beam's best token is EOS.
    scores, choices = top_k((log_p + search.live.scores[..., None]).reshape(batch, -1), 2 * width)
    parents, tokens = jnp.divmod(choices, vocab)
    is_new = jnp.arange(search.live.tokens.shape[-1]) == position[:, None, None]
    texts = jnp.where(is_new, tokens[..., None], take(search.live.tokens, parents))
    lengths, ends = take(search.live.lengths, parents) + 1, tokens == eos

    live, order = _top(Beams(texts, scores + ends * NO_SCORE, lengths), width)
    penalised = scores / brevity_penalty(lengths, length_penalty) + ~ends * NO_SCORE
    ended = Beams(texts, penalised, lengths * ends)
    both = (jnp.concatenate(pair, 1) for pair in zip(search.finished, ended, strict=True))
    return Search(live, _top(Beams(*both), width)[0]), take(parents, order), take(tokens, order)


def is_settled(search: Search, limit: Array, length_penalty: Array) -> Bool[Array, " batch"]:
    """Whether no live beam could overtake the worst finished one within `limit` tokens."""
    best_live = search.live.scores[:, -1]
    hope = best_live / brevity_penalty(limit + 1, length_penalty)
    is_full = search.finished.lengths.all(-1)
    return (is_full & (search.finished.scores.min(-1) > hope)) | (best_live < NO_SCORE)
