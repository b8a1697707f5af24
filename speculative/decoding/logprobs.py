"""The log-probabilities that the loop records for a block's tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.decoding.rules import Rules
from speculative.decoding.state import DecodeState


def of_block(
    rules: Rules,
    state: DecodeState,
    logits: Float[Array, "batch n vocab"],
    tokens: Int[Array, "batch n"],
) -> Float[Array, "batch n"]:
    """Each token's log-probability under the raw logits, or under its sampling distribution."""
    if rules.logprobs == "raw":
        return _log_softmax_at(logits, tokens)
    sampling = rules.sampling
    if sampling.temperature is None:  # A greedy token is certain.
        return jnp.zeros(tokens.shape, jnp.float32)

    def process(depth: Array, raw: Array) -> Array:
        return rules.process_after(state, tokens, depth, raw)

    if rules.changes_logits:
        logits = jax.vmap(process, (0, 1), 1)(jnp.arange(tokens.shape[1]), logits)
    is_sampled = jnp.reshape(sampling.temperature, (-1, 1)) > 0
    return jnp.where(is_sampled, _log_softmax_at(sampling.scores(logits), tokens), 0)


def _log_softmax_at(scores: Array, tokens: Array) -> Array:
    chosen = jnp.take_along_axis(scores, tokens[..., None], -1)[..., 0]
    return chosen - jax.nn.logsumexp(scores, -1)
