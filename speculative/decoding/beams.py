"""Beam search, one step at a time, by T5X's rules or by transformers'."""

import abc
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from speculative.decoding.processors import History
from speculative.decoding.rows import select, take
from speculative.decoding.rules import Rules
from speculative.decoding.sampling import top_k

NO_SCORE = -1e7  # T5X's score for a beam that does not exist.
# A search goes on while a beam could still win by growing to the length limit. Under a huge limit
# any beam could, so it is credited with at most this length, or twice its own.
_HORIZON = 512


class Beams(NamedTuple):
    """A row's beams, sorted worst first as in T5X, because the order decides ties."""

    tokens: Int[Array, "batch width capacity"]  # The prefix, then the output.
    scores: Float[Array, "batch width"]
    lengths: Int[Array, "batch width"]  # These count the output's tokens only.
    stopped: Bool[Array, "batch width"]  # Whether it met a stop token or a stop string.


class BeamSearch(NamedTuple):
    live: Beams  # Scored by their log-probability.
    finished: Beams  # Scored with the length penalty. An unfilled entry has length 0.

    @classmethod
    def begin(cls, tokens: Int[Array, "batch capacity"], width: int, length: Array) -> Self:
        shape = (len(tokens), width)
        nothing = Beams(
            jnp.repeat(tokens[:, None], width, 1),
            jnp.full(shape, NO_SCORE, jnp.float32),
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(shape, bool),
        )
        scores = nothing.scores.at[:, 0].set(0)
        lengths = nothing.lengths + length[:, None]
        return cls(nothing._replace(scores=scores, lengths=lengths), nothing)

    def best(self) -> Beams:
        """The finished beams, or the live ones in a row where none has finished."""
        return select(self.finished.lengths.any(-1), self.finished, self.live)


class Scorer(struct.PyTreeNode, abc.ABC):
    """Which beams finish, what they score, and when the search is over."""

    length_penalty: Array

    @abc.abstractmethod
    def divisor(self, length: Array) -> Array:
        """The length penalty, by which a finished beam's log-probability is divided."""

    @abc.abstractmethod
    def ends(self, stopped: Array, at_limit: Array, width: int) -> tuple[Array, Array]:
        """Which of a step's candidates (best first) cannot go on, and which count as finished."""

    @abc.abstractmethod
    def could_improve(
        self, search: BeamSearch, length: Array, limit: Array
    ) -> Bool[Array, " batch"]:
        """Whether the search goes on although it has a full set of finished beams."""

    def is_settled(self, search: BeamSearch, length: Array, limit: Array) -> Bool[Array, " batch"]:
        limit = jnp.minimum(limit, jnp.maximum(_HORIZON, 2 * length))
        is_full = search.finished.lengths.all(-1)
        is_exhausted = search.live.scores[:, -1] < NO_SCORE
        return is_exhausted | (is_full & ~self.could_improve(search, length, limit))

    def live_beam_leads(self, search: BeamSearch, length: Array) -> Bool[Array, " batch"]:
        return search.live.scores[:, -1] / self.divisor(length) > search.finished.scores[:, -1]


class T5xScorer(Scorer):
    def divisor(self, length: Array) -> Array:
        return ((5.0 + length) / 6.0) ** self.length_penalty

    def ends(self, stopped: Array, at_limit: Array, width: int) -> tuple[Array, Array]:
        return stopped, stopped

    def could_improve(self, search: BeamSearch, length: Array, limit: Array) -> Array:
        best_possible = search.live.scores[:, -1] / self.divisor(limit + 1)
        return best_possible >= search.finished.scores.min(-1)


class TransformersScorer(Scorer):
    early_stopping: bool | str = struct.field(pytree_node=False, default=False)

    def divisor(self, length: Array) -> Array:
        return length.astype(jnp.float32) ** self.length_penalty

    def ends(self, stopped: Array, at_limit: Array, width: int) -> tuple[Array, Array]:
        ends = stopped | at_limit[:, None]
        return ends, ends & (jnp.arange(ends.shape[1]) < width)

    def could_improve(self, search: BeamSearch, length: Array, limit: Array) -> Array:
        if self.early_stopping is True:
            return jnp.zeros(len(length), bool)
        if self.early_stopping == "never":
            length = jnp.where(self.length_penalty > 0, limit, length)
        return search.live.scores[:, -1] / self.divisor(length) > search.finished.scores.min(-1)


def extend(
    search: BeamSearch,
    log_p: Float[Array, "batch width vocab"],
    history: History,
    rules: Rules,
    scorer: Scorer,
) -> tuple[BeamSearch, Int[Array, "batch width"], Int[Array, "batch width"]]:
    """Adds a token to the beams, whose lengths are `history`'s. Also gives each new live beam's
    parent and token."""
    batch, width, vocab = log_p.shape
    # With this many candidates, `width` beams go on even if every beam's best tokens are the stop
    # tokens.
    candidates = min(width * max(2, 1 + len(rules.stop_tokens)), width * vocab)
    scores, choices = top_k((log_p + search.live.scores[..., None]).reshape(batch, -1), candidates)
    parents, tokens = jnp.divmod(choices, vocab)
    is_new = jnp.arange(search.live.tokens.shape[-1]) == history.length[:, None, None]
    texts = jnp.where(is_new, tokens[..., None], take(search.live.tokens, parents))
    lengths = take(search.live.lengths, parents) + 1
    stopped = rules.is_stop_token(tokens)
    if (phrases := rules.stop_strings) is not None:
        longer = history._replace(length=history.length + 1)
        stopped |= jax.vmap(lambda text: phrases.found(longer._replace(tokens=text)), 1, 1)(texts)

    ends, finishes = scorer.ends(stopped, history.length + 1 == history.end, width)
    if rules.constraint is not None:  # It may allow fewer outputs than there are beams.
        finishes &= scores > NO_SCORE / 2
    live, order = _top(Beams(texts, scores + ends * NO_SCORE, lengths, stopped), width)
    penalised = scores / scorer.divisor(lengths) + ~finishes * NO_SCORE
    ended = Beams(texts, penalised, lengths * finishes, stopped)
    both = (jnp.concatenate(pair, 1) for pair in zip(search.finished, ended, strict=True))
    return BeamSearch(live, _top(Beams(*both), width)[0]), take(parents, order), take(tokens, order)


def _top(beams: Beams, width: int) -> tuple[Beams, Array]:
    order = jnp.flip(jax.lax.top_k(beams.scores, width)[1], -1)
    return Beams(*(take(array, order) for array in beams)), order
