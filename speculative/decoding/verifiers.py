"""Decides which of a draft's tokens stay, and picks the target's token after them.

A verifier takes one row's draft x, p, q and uniforms u, and gives how many tokens stay and what the
next is drawn from. x and u have γ entries; p and q have γ + 1 rows. Past the draft's end x is −1
and q is zero, which reads as a token that is always rejected and leaves p itself to draw from.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.decoding import drafting, rows, trees
from speculative.decoding.protocols import Proposal, Verdict, Verifier
from speculative.decoding.rules import Rules
from speculative.decoding.sampling import argmax, gumbel
from speculative.decoding.state import DecodeState, RandomStream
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


# `coupled` needs neither p nor q, only the target's own samples: see `_walk`.
BY_NAME: dict[str, Verifier | None] = {
    "coupled": None,
    "token": token,
    "block": block,
    "rejection": rejection,
}


class Verification(NamedTuple):
    """Each row's new tokens: the `accepted` ones, and then the target's own."""

    accepted: Int[Array, " batch"]
    tokens: Int[Array, "batch gamma+1"]
    path: Int[Array, "batch gamma+1"]  # Which of the block's logits gave each.
    faults: Int[Array, "batch gamma+1"]  # A `rules.Fault` for each.


def verify(
    rules: Rules,
    state: DecodeState,
    draft: Proposal,
    logits: Float[Array, "batch n vocab"],
    gamma: int,
    on_gpu: bool = False,
) -> Verification:
    if rules.verifier is None:
        walk = _walk_at_once if on_gpu and gamma else _walk
        return walk(rules, state, draft, logits, gamma)
    if draft.parents is not None:
        raise Error("A tree needs greedy decoding or the coupled verifier; leave verifier out.")
    return _compare_distributions(rules, state, draft, logits)


class _Visit(NamedTuple):
    """The target's verdict at one node of the block. Node 0 is the last committed token."""

    token: Int[Array, " batch"]
    child: Int[Array, " batch"]  # The node that holds that token, or 0 if the draft has none.
    fault: Int[Array, " batch"]


def _visit(
    rules: Rules,
    state: DecodeState,
    draft: Proposal,
    gamma: int,
    node: Int[Array, " batch"],
    depth: Array,
    path_tokens: Int[Array, "batch n"],
    logits: Float[Array, "batch vocab"],
) -> _Visit:
    """The target's own token depends on the seed alone, so any chain or tree is exact."""
    processed = rules.process_after(state, path_tokens, depth, logits)
    keys = state.keys(RandomStream.COUPLED, state.length + depth)
    token = argmax(rules.sampling.perturbed(processed, keys))

    agrees = draft.tokens == token[:, None]
    if rules.lenience is not None:  # Greedy lenience accepts x if p(x) ≥ l · max p.
        threshold = processed.max(-1, keepdims=True) + jnp.log(rules.lenience)
        agrees |= rows.take(processed, draft.tokens) >= threshold
    proposed = rows.first(draft.count, draft.tokens.shape[1])
    is_next = agrees & proposed & (trees.parents_of(draft) == node[:, None] - 1)
    child = rows.leading(~is_next)
    goes_on = is_next.any(-1) & (depth < drafting.depth_limit(state, gamma))
    if gamma:
        token = jnp.where(goes_on, rows.take(draft.tokens, child), token)
    return _Visit(token, jnp.where(goes_on, child + 1, 0), rules.fault(logits, processed))


def _walk(
    rules: Rules, state: DecodeState, draft: Proposal, logits: Array, gamma: int
) -> Verification:
    """Walks down the draft for as long as the target's own token is among the next ones.

    Positions that the walk never reaches are never processed or sampled.
    """

    def step(
        carry: tuple[Array, Array, Array, Verification],
    ) -> tuple[Array, Array, Array, Verification]:
        depth, node, walking, outcome = carry
        node_logits = rows.take(logits, node)
        visit = _visit(rules, state, draft, gamma, node, depth, outcome.tokens, node_logits)
        walking &= visit.child > 0
        outcome = Verification(
            outcome.accepted + walking,
            outcome.tokens.at[:, depth].set(visit.token),
            outcome.path.at[:, depth].set(node),
            outcome.faults.at[:, depth].set(visit.fault),
        )
        return depth + 1, jnp.where(walking, visit.child, node), walking, outcome

    root = jnp.zeros_like(state.length)
    empty = jnp.zeros((len(logits), gamma + 1), jnp.int32)
    first = (jnp.int32(0), root, state.live, Verification(root, empty, empty, empty))
    if not gamma:
        return step(first)[-1]
    return jax.lax.while_loop(lambda carry: carry[2].any(), step, first)[-1]


def _walk_at_once(
    rules: Rules, state: DecodeState, draft: Proposal, logits: Array, gamma: int
) -> Verification:
    """Like `_walk`, but visits all nodes at once, since a loop on a GPU waits for the host."""
    parents = trees.parents_of(draft)
    batch, width, _ = logits.shape
    of_chain = jnp.broadcast_to(jnp.tri(width, dtype=bool), (batch, width, width))
    lineage = of_chain if draft.parents is None else trees.lineage(parents)
    depths = lineage.sum(-1, dtype=jnp.int32) - 1
    nodes = jnp.broadcast_to(jnp.arange(width), depths.shape)
    # [batch, node, depth]: each node's ancestor at each depth.
    is_at_depth = depths[:, None] == jnp.arange(gamma + 1)[:, None]
    paths = jnp.where(lineage[:, :, None] & is_at_depth[:, None], nodes[:, None, None], 0).max(-1)

    visit_each = jax.vmap(functools.partial(_visit, rules, state, draft, gamma), 1, 1)
    visits = visit_each(nodes, depths, rows.take(draft.tokens, paths[..., 1:] - 1), logits)
    is_refused = jnp.pad(rows.take(visits.child, parents + 1) != nodes[:, 1:], ((0, 0), (1, 0)))
    is_reached = ~(lineage & is_refused[:, None]).any(-1)
    path = jnp.where(is_reached[..., None], paths, 0).max(1)
    accepted = is_reached.sum(-1, dtype=jnp.int32) - 1
    return Verification(
        accepted, rows.take(visits.token, path), path, rows.take(visits.fault, path)
    )


def _compare_distributions(
    rules: Rules, state: DecodeState, draft: Proposal, logits: Array
) -> Verification:
    """Hands p and q at every position of a chain to the verifier."""
    assert rules.verifier is not None
    batch, width, vocab = logits.shape
    depths = jnp.arange(width)
    tokens = jnp.pad(draft.tokens, ((0, 0), (0, 1)))
    process = jax.vmap(functools.partial(rules.process_after, state, tokens), (0, 1), 1)
    processed = process(depths, logits) if rules.changes_logits else logits
    x = jnp.where(rows.first(draft.count, width - 1), draft.tokens, -1)
    p = rules.sampling.distribution(processed)
    q = jnp.pad(drafting.distributions(draft, vocab), ((0, 0), (0, 1), (0, 0)))
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (width - 1,), p.dtype))
    u = uniforms(state.keys(RandomStream.ACCEPT, state.calls))
    lenience = () if rules.lenience is None else (jnp.full(batch, rules.lenience),)
    accepted, weights = jax.vmap(rules.verifier)(x, p, q, u, *lenience)

    accepted = jnp.clip(accepted, 0, draft.count).astype(jnp.int32)
    target_token = argmax(
        jnp.log(weights) + gumbel(state.keys(RandomStream.CORRECT, state.calls), vocab)
    )
    tokens = jnp.where(depths == accepted[:, None], target_token[:, None], tokens)
    path = jnp.broadcast_to(depths, tokens.shape)
    return Verification(accepted, tokens, path, rules.fault(logits, processed))
