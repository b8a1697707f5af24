"""Builds a drafter's context, and truncates its proposal to the tokens that can be scored."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.decoding import pacing, rows
from speculative.decoding.constraint import Forcing
from speculative.decoding.costs import Costs
from speculative.decoding.protocols import Context, Draw, Proposal, is_on_gpu
from speculative.decoding.rules import Rules
from speculative.decoding.sampling import argmax, resize_logits, uncoupled_confidence
from speculative.decoding.state import DecodeState, RandomStream


def context_for(
    target: Any, rules: Rules, state: DecodeState, gamma: int, nodes: int, costs: Costs | None
) -> Context:
    sampling = rules.sampling

    def processed(logits: Array, i: Array | int, drafted: Array | None) -> Array:
        logits = resize_logits(logits, target.vocab_size)
        if not rules.changes_logits:
            return logits
        if drafted is not None:
            allowed = rules.process_after(state, drafted, i, logits)
        else:  # The constraint's state is then known only for the first token.
            first = rules.process(state.history, logits, state.constraint_state)
            allowed = jnp.where(
                jnp.reshape(i, (-1, 1)), rules.process(state.history, logits), first
            )
        # A draft with few candidates may have all of them banned, and must still have a q.
        return jnp.where(allowed.max(-1, keepdims=True) > -jnp.inf, allowed, logits)

    def perturbed(logits: Array, i: Array | int) -> Array:
        if rules.verifier is None:
            return sampling.perturbed(logits, state.keys(RandomStream.COUPLED, state.length + i))
        return sampling.perturbed(logits, state.keys(RandomStream.DRAFT, state.calls, i))

    def draw(
        logits: Array, i: Array | int, drafted: Array | None = None, sharpness: float = 1.0
    ) -> Draw:
        logits = processed(logits, i, drafted)
        scores = perturbed(logits, i)
        token = argmax(scores)
        q = sampling.distribution(logits)
        if rules.verifier is None or sampling.greedy:
            return Draw(token, q, sampling.confidence(scores, sharpness))
        return Draw(token, q, uncoupled_confidence(rows.take(q, token), sharpness))

    forcing = None
    if rules.constraint is not None:
        forcing = Forcing(rules.constraint, state.constraint_state, rules.verifier is not None)
    return Context(
        tokens=state.tokens,
        length=state.length,
        limit=depth_limit(state, gamma),
        gamma=gamma,
        vocab_size=target.vocab_size,
        eos=rules.eos,
        key=state.keys(RandomStream.DRAFTER, state.calls),
        draw=draw,
        pays=pacing.payoff_rule(costs, state.stats, state.live, gamma),
        nodes=nodes,
        scores=lambda logits, i, drafted=None: perturbed(processed(logits, i, drafted), i),
        target_cache=state.target,
        embed=lambda tokens: target.embed(tokens),
        logits=lambda hidden: target.logits(hidden),
        forcing=forcing,
        on_gpu=is_on_gpu(target),
        has_processors=rules.changes_logits,
    )


def depth_limit(state: DecodeState, gamma: int) -> Int[Array, " batch"]:
    """The last token before the length limit is always the target's own."""
    return jnp.where(state.live, jnp.minimum(gamma, state.end - state.length - 1), 0)


def truncate(draft: Proposal, context: Context, alpha: Float[Array, " batch"]) -> Proposal:
    """The proposal up to its first token that cannot be scored. Tokens past its count are 0."""
    tokens = draft.tokens.astype(jnp.int32)
    parents = draft.parents
    width = draft.tokens.shape[1]
    count = jnp.minimum(draft.count, rows.leading((tokens >= 0) & (tokens < context.vocab_size)))
    if parents is None:
        count = jnp.minimum(count, context.limit)
        count = jnp.minimum(count, rows.leading(tokens != context.eos) + 1)
        if draft.confidence is None:
            count = jnp.minimum(count, pacing.paying_count(context.pays, alpha, width))
    else:
        free_slots = jnp.where(context.limit > 0, context.tokens.shape[1] - context.length, 0)
        in_order = rows.leading((parents >= -1) & (parents < jnp.arange(width)))
        count = jnp.minimum(count, jnp.minimum(free_slots, in_order))
        parents = jnp.where(rows.first(count, width), parents, -1).astype(jnp.int32)
    count = jnp.maximum(count, 0).astype(jnp.int32)
    tokens = jnp.where(rows.first(count, width), tokens, 0)
    return draft.replace(tokens=tokens, count=count, parents=parents)


def empty_proposal(state: DecodeState) -> Proposal:
    return Proposal(state.tokens[:, :0], jnp.zeros_like(state.length))


def distributions(draft: Proposal, vocab: int) -> Float[Array, "batch n vocab"]:
    """q for each of the draft's tokens, and zeros past its end."""
    q = jax.nn.one_hot(draft.tokens, vocab, dtype=jnp.float32) if draft.q is None else draft.q
    return jnp.where(rows.first(draft.count, q.shape[1])[..., None], q, 0)
