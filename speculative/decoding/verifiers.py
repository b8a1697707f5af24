"""Decides which of a draft's tokens stay, and picks the target's token after them.

A verifier takes one row's draft x, p, q and uniforms u, and gives how many tokens stay and what the
next is drawn from. x and u have γ entries; p and q have γ + 1 rows. Past the draft's end x is −1
and q is zero, which reads as a token that is always rejected and leaves p itself to draw from.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.decoding import drafting, rows, trees
from speculative.decoding.protocols import Proposal, Verdict, Verifier
from speculative.decoding.rules import Rules
from speculative.decoding.sampling import argmax, gumbel
from speculative.decoding.state import State, Stream
from speculative.errors import Error


def _at(distributions: Array, x: Array) -> Array:
    return jnp.where(x >= 0, distributions[jnp.arange(len(x)), x], 0)


def _residual(p: Array, q: Array) -> Array:
    """max(0, p − q), unnormalized; p where rounding has left nothing."""
    residual = jnp.maximum(p - q, 0)
    return jnp.where(residual.sum() > 0, residual, p)


def token(x: Array, p: Array, q: Array, u: Array, lenience: Array | float = 1.0) -> Verdict:
    """Algorithm 1: accept x with probability min(1, p / q), or p / (l q) when lenient (A.5)."""
    n = rows.leading(u * lenience * _at(q, x) < _at(p, x))
    return n, _residual(p[n], q[n])


def block(x: Array, p: Array, q: Array, u: Array) -> Verdict:
    """Block verification (arXiv 2403.10444): keep the longest prefix that passes its own test.

    w_i = min(1, w_{i−1} p(x_i) / q(x_i)), S_i = Σ max(0, w_i p_i − q_i), and a prefix of i tokens
    passes with probability S_i / (S_i + 1 − w_i).
    """
    weights = [jnp.ones((), p.dtype)]
    for p_x, q_x in zip(_at(p, x), _at(q, x), strict=True):
        weights.append(jnp.where(q_x > 0, jnp.minimum(1, weights[-1] * p_x / q_x), 0))
    w = jnp.stack(weights)
    s = jnp.maximum(w[:, None] * p - q, 0).sum(-1)
    h = jnp.where(w == 1, 1, s / (s + 1 - w))
    n = jnp.where(u < h[1:], jnp.arange(1, len(w), dtype=jnp.int32), 0).max(initial=0)
    return n, _residual(w[n] * p[n], q[n])


def rejection(x: Array, p: Array, q: Array, u: Array) -> Verdict:
    """Rejection sampling (A.2): accept with probability p / (M q), for M = max p / q."""
    m = jnp.where(p > 0, p / q, 0).max(-1)[:-1]
    n = rows.leading(u * m * _at(q, x) < _at(p, x))
    return n, p[n]


# `coupled` needs neither p nor q, only the target's own samples: see `_follow_the_target`.
BY_NAME: dict[str, Verifier | None] = {
    "coupled": None,
    "token": token,
    "block": block,
    "rejection": rejection,
}


class Outcome(NamedTuple):
    """Each row's new tokens: the `accepted` ones, and then the target's own."""

    accepted: Int[Array, " batch"]
    tokens: Int[Array, "batch gamma+1"]
    path: Int[Array, "batch gamma+1"]  # Which of the block's logits gave each.
    faults: Int[Array, "batch gamma+1"]  # A `rules.Fault` for each.


def verify(
    rules: Rules, state: State, draft: Proposal, logits: Float[Array, "batch n vocab"], gamma: int
) -> Outcome:
    if rules.verifier is None:
        return _follow_the_target(rules, state, draft, logits, gamma)
    if draft.parents is not None:
        raise Error("A tree needs greedy decoding or the coupled verifier; leave verifier out.")
    return _compare_distributions(rules, state, draft, logits)


def _follow_the_target(
    rules: Rules, state: State, draft: Proposal, logits: Array, gamma: int
) -> Outcome:
    """Walks down the draft for as long as the target's own token is among the next ones.

    That token depends on the seed alone, so any chain or tree is exact. Positions that the walk
    never reaches are never processed or sampled.
    """
    parents, limit = trees.parents_of(draft), drafting.depth_limit(state, gamma)
    proposed = rows.first(draft.count, draft.tokens.shape[1])

    def visit(carry: tuple[Array, Array, Array, Outcome]) -> tuple[Array, Array, Array, Outcome]:
        depth, node, walking, outcome = carry
        raw = rows.take(logits, node)
        processed = rules.process(state.history.extended(outcome.tokens, depth), raw)
        keys = state.keys(Stream.COUPLED, state.length + depth)
        token = argmax(rules.sampling.perturbed(processed, keys))

        agrees = draft.tokens == token[:, None]
        if rules.lenience is not None:  # Greedy lenience accepts x if p(x) ≥ l · max p.
            least = processed.max(-1, keepdims=True) + jnp.log(rules.lenience)
            agrees |= rows.take(processed, draft.tokens) >= least
        is_next = agrees & proposed & (parents == node[:, None] - 1)
        child = rows.leading(~is_next)
        walking &= is_next.any(-1) & (depth < limit)
        if gamma:
            token = jnp.where(walking, rows.take(draft.tokens, child), token)
        outcome = Outcome(
            outcome.accepted + walking,
            outcome.tokens.at[:, depth].set(token),
            outcome.path.at[:, depth].set(node),
            outcome.faults.at[:, depth].set(rules.fault(raw, processed)),
        )
        return depth + 1, jnp.where(walking, child + 1, node), walking, outcome

    root, empty = jnp.zeros_like(state.length), jnp.zeros((len(logits), gamma + 1), jnp.int32)
    first = (jnp.int32(0), root, state.live, Outcome(root, empty, empty, empty))
    if not gamma:
        return visit(first)[-1]
    return jax.lax.while_loop(lambda carry: carry[2].any(), visit, first)[-1]


def _compare_distributions(rules: Rules, state: State, draft: Proposal, logits: Array) -> Outcome:
    """Hands p and q at every position of a chain to the verifier."""
    assert rules.verifier is not None
    batch, width, vocab = logits.shape
    depths, tokens = jnp.arange(width), jnp.pad(draft.tokens, ((0, 0), (0, 1)))

    def process(depth: Array, raw: Array) -> Array:
        return rules.process(state.history.extended(tokens, depth), raw)

    processed = jax.vmap(process, (0, 1), 1)(depths, logits) if rules.processors else logits
    x = jnp.where(rows.first(draft.count, width - 1), draft.tokens, -1)
    p = rules.sampling.distribution(processed)
    q = jnp.pad(drafting.distributions(draft, vocab), ((0, 0), (0, 1), (0, 0)))
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (width - 1,), p.dtype))
    u = uniforms(state.keys(Stream.ACCEPT, state.calls))
    lenience = () if rules.lenience is None else (jnp.full(batch, rules.lenience),)
    accepted, weights = jax.vmap(rules.verifier)(x, p, q, u, *lenience)

    accepted = jnp.clip(accepted, 0, draft.count).astype(jnp.int32)
    own = argmax(jnp.log(weights) + gumbel(state.keys(Stream.CORRECT, state.calls), vocab))
    tokens = jnp.where(depths == accepted[:, None], own[:, None], tokens)
    path = jnp.broadcast_to(depths, tokens.shape)
    return Outcome(accepted, tokens, path, rules.fault(logits, processed))
