"""Drafts the text that a constraint forces, around any drafter's proposal.

Such text costs nothing to draft. It is still verified, since the target may split it otherwise.
"""

import dataclasses

import jax
import jax.numpy as jnp

from speculative.constraints.automaton import DEAD
from speculative.decoding import rows, trees
from speculative.decoding.protocols import Context, Proposal

_CONFIDENCE = 0.95  # The chance that the target splits forced text as its tokenizer does.
# A forced run of this many tokens replaces the drafter's proposal. A single forced token does not,
# since it is often part of a longer token.
_LONG_RUN = 2


def where_free(context: Context) -> Context:
    """The drafter's context, with a limit of 0 in the rows whose next text is forced."""
    if (forcing := context.forcing) is None:
        return context
    is_forced = forcing.automata.forced_run(forcing.states, _LONG_RUN)[1] == _LONG_RUN
    return dataclasses.replace(context, limit=jnp.where(is_forced, 0, context.limit))


def extended(draft: Proposal, context: Context) -> Proposal:
    """Cuts a truncated proposal at its first banned token, and appends any forced text."""
    if (forcing := context.forcing) is None:
        return draft
    width = draft.tokens.shape[1]
    count = draft.count
    states = forcing.states
    if draft.parents is None:
        trace = forcing.automata.trace(states, draft.tokens)
        if draft.q is None or not forcing.keeps_draws:
            count = jnp.minimum(count, rows.leading(trace[:, 1:] != DEAD))
        states = rows.take(trace, count)
    else:  # A tree has several leaves, so only an empty one is extended.
        states = jnp.where(count == 0, states, DEAD)
    run, length = forcing.automata.forced_run(states, width)
    total = count + jnp.clip(jnp.minimum(context.limit, width) - count, 0, length)

    is_kept = rows.first(count, width)
    is_added = rows.first(total, width) & ~is_kept
    tokens = jnp.where(is_added, rows.read(run, -count, width), draft.tokens * is_kept)
    draft = draft.replace(tokens=tokens, count=total)
    if draft.q is not None:
        certain = jax.nn.one_hot(tokens, context.vocab_size, dtype=draft.q.dtype)
        draft = draft.replace(q=jnp.where(is_added[..., None], certain, draft.q))
    if draft.confidence is not None:
        draft = draft.replace(confidence=jnp.where(is_added, _CONFIDENCE, draft.confidence))
    if draft.parents is not None:
        chain = trees.parents_of(Proposal(tokens, total))
        draft = draft.replace(parents=jnp.where(is_added, chain, draft.parents))
    return draft
