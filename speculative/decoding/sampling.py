"""Standardised sampling (§2.2): every setting turns logits into a plain distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

_CHUNK = 128  # `top_k` splits the scores into chunks of this size, and ranks them by maximum.


def argmax(scores: Float[Array, "... vocab"]) -> Int[Array, "..."]:
    """The first of the highest scores."""

    def in_two_passes(scores: Array) -> Array:
        """XLA:CPU vectorizes these two reductions, and runs them 5× as fast as its argmax."""
        last = scores.shape[-1] - 1
        ids = jnp.arange(last + 1, dtype=jnp.float32)
        highest = scores == scores.max(-1, keepdims=True)
        return jnp.where(highest, ids, last).min(-1).astype(jnp.int32)

    def in_one_pass(scores: Array) -> Array:
        return scores.argmax(-1).astype(jnp.int32)

    return jax.lax.platform_dependent(scores, cpu=in_two_passes, default=in_one_pass)


def top_k(scores: Float[Array, "batch size"], k: int) -> tuple[Array, Int[Array, "batch k"]]:
    """`lax.top_k`, ties included, searching only the k chunks with the highest peaks."""
    batch, size = scores.shape
    if size <= k * _CHUNK:
        return tuple(jax.lax.top_k(scores, k))  # type: ignore[return-value]
    padded = jnp.pad(scores, ((0, 0), (0, -size % _CHUNK)), constant_values=-jnp.inf)
    chunks = padded.reshape(batch, -1, _CHUNK)
    chosen = jnp.sort(jax.lax.top_k(chunks.max(-1), k)[1], -1)
    candidates = jnp.take_along_axis(chunks, chosen[..., None], 1)
    values, at = jax.lax.top_k(candidates.reshape(batch, -1), k)
    return values, jnp.take_along_axis(chosen, at // _CHUNK, 1) * _CHUNK + at % _CHUNK


def gumbel(keys: PRNGKeyArray, size: int) -> Float[Array, "... size"]:
    """A vector of Gumbel noise for each key. argmax(log p + noise) is a sample of p."""
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (size,), jnp.float32))(keys.reshape(-1))
    return noise.reshape(*keys.shape, size)


def _keep_top(scores: Array, weights: Array | float, mass: Array) -> Array:
    """Masks all but the fewest top scores whose weights reach `mass`. Ties stay together.

    Scores are at most 0, so the bits of their magnitudes sort as integers, and the cut is found
    a few bits at a time with no sort.
    """
    magnitudes = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.uint32)

    def is_short(cut: Array) -> Array:
        """Whether the scores above that cut fall short of the mass."""
        return jnp.where(magnitudes < cut, weights, 0).sum(-1, keepdims=True) < mass

    def by_bits(cut: Array) -> Array:
        def settle_bit(i: Array, cut: Array) -> Array:
            deeper = cut | jnp.uint32(1 << 30) >> i.astype(jnp.uint32)
            return jnp.where(is_short(deeper), deeper, cut)

        return jax.lax.fori_loop(0, 31, settle_bit, cut)

    def by_digits(cut: Array) -> Array:
        """A GPU tries all values of four bits at once, in a sixth of the kernels."""
        for shift in range(28, -1, -4):
            digits = jnp.arange(1, 16, dtype=jnp.uint32).reshape(-1, *[1] * cut.ndim)
            deeper = cut | digits << shift
            cut = jnp.where(is_short(deeper), deeper, cut).max(0)
        return cut

    top = jnp.zeros_like(magnitudes[..., :1])
    cut = jax.lax.platform_dependent(top, cuda=by_digits, default=by_bits)
    return jnp.where(magnitudes <= cut, scores, -jnp.inf)


class Sampling(struct.PyTreeNode):
    """Each setting is a scalar, or an array with an entry for each row.

    With no temperature at all, decoding is greedy and no sampling is compiled. Otherwise a row's
    temperature of 0 makes that row greedy, and a filter runs only if some row has it on.
    """

    temperature: Array | float | None = None
    top_k: Array | float = 0.0
    top_p: Array | float = 1.0
    min_p: Array | float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature is None

    def scores(self, logits: Float[Array, "... vocab"]) -> Float[Array, "... vocab"]:
        """Log-probabilities up to a constant, after temperature, top-k, top-p and min-p in turn."""
        if self.temperature is None:
            return logits
        settings = self.temperature, self.top_k, self.top_p, self.min_p
        temperature, k, p, min_p = (_by_row(setting, logits) for setting in settings)
        divisor = jnp.where(temperature > 0, jnp.clip(temperature, 1e-30, 1e30), 1)
        # Subtracting first keeps a tiny temperature from overflowing.
        scores = (logits - logits.max(-1, keepdims=True)) / divisor

        def filtered(scores: Array) -> Array:
            scores = _where_on(k > 0, lambda s: _keep_top(s, 1.0, k), scores)
            scores = _where_on(p < 1, lambda s: _keep_top(s, jax.nn.softmax(s), p), scores)
            return jnp.where(scores >= jnp.log(min_p), scores, -jnp.inf)

        return _where_on((k > 0) | (p < 1) | (min_p > 0), filtered, scores)

    def distribution(self, logits: Float[Array, "... vocab"]) -> Float[Array, "... vocab"]:
        def certain(_: object) -> Array:
            return jax.nn.one_hot(argmax(logits), logits.shape[-1], dtype=jnp.float32)

        if self.temperature is None:
            return certain(None)
        is_greedy = _by_row(self.temperature, logits) == 0
        return _where_on(is_greedy, certain, jax.nn.softmax(self.scores(logits)))

    def perturbed(self, logits: Float[Array, "batch vocab"], keys: PRNGKeyArray) -> Array:
        """Scores whose argmax is a sample."""
        if self.temperature is None:
            return logits
        noisy = self.scores(logits) + gumbel(keys, logits.shape[-1])
        return jnp.where(_by_row(self.temperature, logits) > 0, noisy, logits)

    def confidence(self, perturbed: Float[Array, "batch vocab"], sharpness: float) -> Array:
        """How likely the target is to pick the same token, judged by the winner's lead.

        The closer a model is to the target, the smaller the lead that it needs to be sure.
        """
        gap_to_best = perturbed - perturbed.max(-1, keepdims=True)
        share = 1 / jnp.exp(sharpness * gap_to_best).sum(-1)
        # Two greedy models agree more often than the winner's probability says: on translation,
        # 76% of the time at 0.57. Taking the square root gains 6% of speed there.
        is_greedy = self.temperature is None or self.temperature == 0
        return jnp.where(is_greedy, jnp.sqrt(share), share)


def uncoupled_confidence(probability: Array, sharpness: float) -> Array:
    """The chance that a verifier with noise of its own accepts a token drawn with that probability.

    The winner's lead says little there. T5-large accepts 62% of T5-small's tokens of probability
    0.1, and 77% at 0.6. The closer a model is to the target, the less the probability matters.
    """
    return probability ** (0.25 / sharpness)


def _by_row(setting: Array | float, logits: Array) -> Array:
    """Shaped to broadcast against logits whose first axis is the batch."""
    setting = jnp.asarray(setting, jnp.float32)
    return setting.reshape(setting.shape + (1,) * (logits.ndim - setting.ndim))


def _where_on(is_on: Array, function: Callable[[Array], Array], values: Array) -> Array:
    """`function(values)` in the rows where `is_on`. It is skipped if there are none."""
    return jax.lax.cond(
        is_on.any(), lambda v: jnp.where(is_on, function(v), v), lambda v: v, values
    )


def resize_logits(logits: Float[Array, "... any"], size: int) -> Float[Array, "... size"]:
    """A draft's logits over the target's ids, which may be padded to another length."""
    missing = max(0, size - logits.shape[-1])
    logits = logits[..., :size].astype(jnp.float32)
    return jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, missing)], constant_values=-jnp.inf)
