"""Grows a tree of draft tokens from a model's confidence, as in EAGLE-2 (arXiv 2406.16858).

A node's reach is the product of the confidences on its path. Each pass of the model extends the
nodes of the greatest reach by one token, and the best nodes of all depths are proposed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from speculative.decoding import rows, trees
from speculative.decoding.protocols import Context, Model, Proposal
from speculative.decoding.sampling import top_k
from speculative.drafters.draft_cache import DraftCache
from speculative.drafters.stepwise import wants_first


class _Frontier(NamedTuple):
    """The nodes of the latest depth."""

    paths: Int[Array, "batch width gamma"]  # Their tokens, from the root down.
    log_reach: Float[Array, "batch width"]
    visible: Bool[Array, "batch width nodes"]  # Each one's ancestors, and itself.


class _Grown(NamedTuple):
    """Every node so far, a depth after another."""

    tokens: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]
    log_reach: Float[Array, "batch nodes"]  # −inf where there is no node.


def grow_tree(
    model: Model, cached: DraftCache, context: Context, lag: int, sharpness: float
) -> tuple[Proposal, DraftCache]:
    batch, capacity = context.tokens.shape
    gamma = context.gamma
    width = trees.frontier(context.nodes, gamma)
    active = wants_first(context)
    nodes = jnp.arange(width * gamma)
    depths = jnp.broadcast_to(nodes // width, (batch, len(nodes)))

    def branch(depth: Array, logits: Array, above: _Frontier, grown: _Grown) -> tuple:
        """Adds the best children of the nodes above."""
        scores = jax.vmap(context.scores, (1, None, 1), 1)(logits, depth, above.paths)  # type: ignore[type-var, misc]
        log_reach = above.log_reach[..., None] + jax.nn.log_softmax(sharpness * scores)
        is_open = active & (depth < context.limit)
        log_reach, choices = top_k(log_reach.reshape(batch, -1), width)
        log_reach = jnp.where(is_open[:, None], log_reach, -jnp.inf)
        parents, tokens = jnp.divmod(choices, context.vocab_size)
        own = nodes == depth * width + jnp.arange(width)[:, None]
        frontier = _Frontier(
            rows.take(above.paths, parents).at[..., depth].set(tokens),
            jnp.where(tokens == context.eos, -jnp.inf, log_reach),
            rows.take(above.visible, parents) | own,
        )
        added = tokens, jnp.where(depth > 0, (depth - 1) * width + parents, -1), log_reach
        put = jax.lax.dynamic_update_slice_in_dim
        return frontier, _Grown(
            *(put(a, b, depth * width, 1) for a, b in zip(grown, added, strict=True))
        )

    def goes_on(carry: tuple[Array, _Frontier, _Grown, PyTree]) -> Array:
        depth, frontier, *_ = carry
        pays = context.pays(depth, jnp.exp(frontier.log_reach).sum(-1))
        return (active & pays & (depth < context.limit)).any()

    def deepen(carry: tuple[Array, _Frontier, _Grown, PyTree]) -> tuple:
        depth, frontier, grown, cache = carry
        tree = trees.lay_out(frontier.visible, depths, context.length, capacity)
        slot = context.length + (depth - 1) * width
        tokens = frontier.paths[..., depth - 1]
        logits, cache = model.score(cache, tokens, slot, active * width, tree=tree)
        return depth + 1, *branch(depth, logits, frontier, grown), cache

    # The root is padded to the frontier's width with copies whose reach is 0.
    logits, cached = cached.forward(model, context.length, active, lag, last_only=True)
    root = _Frontier(
        jnp.zeros((batch, width, gamma), jnp.int32),
        jnp.full((batch, width), -jnp.inf, jnp.float32).at[:, 0].set(0),
        jnp.zeros((batch, width, len(nodes)), bool),
    )
    empty = _Grown(depths, depths, jnp.full(depths.shape, -jnp.inf, jnp.float32))
    first = branch(jnp.int32(0), jnp.repeat(logits, width, 1), root, empty)
    *_, grown, cache = jax.lax.while_loop(goes_on, deepen, (jnp.int32(1), *first, cached.cache))
    return _best(grown, context.nodes), cached._replace(cache=cache)


def _best(grown: _Grown, count: int) -> Proposal:
    """No node reaches further than its parent, so in this order parents come first."""
    log_reach, chosen = jax.lax.top_k(grown.log_reach, count)
    parents = rows.take(grown.parents, chosen)
    renumbered = jnp.where(parents < 0, -1, rows.leading(parents[..., None] != chosen[:, None]))
    tokens = rows.take(grown.tokens, chosen)
    return Proposal(tokens, rows.leading(log_reach > -jnp.inf), parents=renumbered)
