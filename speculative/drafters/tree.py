"""Grows a tree of draft tokens from a model's confidence, as in EAGLE-2 (arXiv 2406.16858).

A node's value is the product of the confidences on its path. Each pass of the model extends the
nodes of the greatest value by one token, and the best nodes of all depths are proposed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from speculative.decoding import rows, trees
from speculative.decoding.protocols import Context, Model, Proposal
from speculative.decoding.sampling import top_k
from speculative.drafters.draft_cache import DraftCache
from speculative.drafters.stepwise import wants_first

S = TypeVar("S")


class Children(NamedTuple):
    """The tokens that may follow the nodes of a depth."""

    log_chances: Float[Array, "batch #width n"]
    tokens: Int[Array, "batch n"] | None = None  # None for the whole vocabulary.


class Frontier(NamedTuple):
    """The nodes of the latest depth."""

    paths: Int[Array, "batch width gamma"]  # Their tokens, from the root down.
    log_value: Float[Array, "batch width"]
    visible: Bool[Array, "batch width nodes"]  # Each one's ancestors, and itself.
    parents: Int[Array, "batch width"]  # Their parents' indices in the previous frontier.


class _Grown(NamedTuple):
    """Every node so far, in order of depth."""

    tokens: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]
    log_value: Float[Array, "batch nodes"]  # −inf where there is no node.


def children(
    context: Context,
    logits: Float[Array, "batch n vocab"],
    depth: Array | int,
    paths: Int[Array, "batch n gamma"],
    sharpness: float = 1.0,
) -> Children:
    """The children of each path, from the logits that follow it."""
    scores = jax.vmap(context.scores, (1, None, 1), 1)(logits, depth, paths)  # type: ignore[type-var, misc]
    return Children(jax.nn.log_softmax(sharpness * scores))


def of_root(
    context: Context, logits: Float[Array, "batch 1 vocab"], sharpness: float = 1.0
) -> Children:
    no_path = jnp.zeros((len(logits), 1, context.gamma), jnp.int32)
    return children(context, logits, 0, no_path, sharpness)


def grow_tree(
    model: Model, cached: DraftCache, context: Context, lag: int, sharpness: float
) -> tuple[Proposal, DraftCache]:
    """Grows a tree with one pass of the model for each depth."""
    batch, capacity = context.tokens.shape
    width = trees.frontier(context.nodes, context.gamma)
    active = wants_first(context)
    depths = jnp.tile(jnp.arange(width * context.gamma) // width, (batch, 1))

    def expand(depth: Array, above: Frontier, cache: PyTree) -> tuple[Children, PyTree]:
        tree = trees.lay_out(above.visible, depths, context.length, capacity)
        slot = context.length + (depth - 1) * width
        tokens = above.paths[..., depth - 1]
        logits, cache = model.score(cache, tokens, slot, active * width, tree=tree)
        return children(context, logits, depth, above.paths, sharpness), cache

    logits, cached = cached.forward(model, context.length, active, lag, last_only=True)
    draft, cache = grow(context, of_root(context, logits, sharpness), expand, cached.cache)
    return draft, cached._replace(cache=cache)


def grow(
    context: Context,
    first: Children,
    expand: Callable[[Array, Frontier, S], tuple[Children, S]],
    state: S,
    is_cheap: bool = False,
) -> tuple[Proposal, S]:
    """`expand(depth, above, state)` gives the children of the nodes above, and the state.

    If it `is_cheap`, a GPU grows every depth, and need not ask the host whether to go on.
    """
    batch = len(context.length)
    gamma = context.gamma
    width = trees.frontier(context.nodes, gamma)
    active = wants_first(context)
    nodes = jnp.arange(width * gamma)

    def branch(depth: Array, found: Children, above: Frontier, grown: _Grown) -> tuple:
        """Adds the best children of the nodes above."""
        log_value = above.log_value[..., None] + found.log_chances
        is_open = active & (depth < context.limit)
        log_value, choices = top_k(log_value.reshape(batch, -1), width)
        log_value = jnp.where(is_open[:, None], log_value, -jnp.inf)
        parents, tokens = jnp.divmod(choices, found.log_chances.shape[-1])
        if found.tokens is not None:
            tokens = rows.take(found.tokens, tokens)
        own = nodes == depth * width + jnp.arange(width)[:, None]
        frontier = Frontier(
            rows.take(above.paths, parents).at[..., depth].set(tokens),
            jnp.where(tokens == context.eos, -jnp.inf, log_value),
            rows.take(above.visible, parents) | own,
            parents,
        )
        added = tokens, jnp.where(depth > 0, (depth - 1) * width + parents, -1), log_value
        put = jax.lax.dynamic_update_slice_in_dim
        return frontier, _Grown(
            *(put(a, b, depth * width, 1) for a, b in zip(grown, added, strict=True))
        )

    def goes_on(carry: tuple[Array, Frontier, _Grown, S]) -> Array:
        depth, frontier, *_ = carry
        pays = context.pays(depth, jnp.exp(frontier.log_value).sum(-1))
        return (active & pays & (depth < context.limit)).any()

    def deepen(carry: tuple[Array, Frontier, _Grown, S]) -> tuple:
        depth, frontier, grown, state = carry
        found, state = expand(depth, frontier, state)
        return depth + 1, *branch(depth, found, frontier, grown), state

    # The root is padded to the frontier's width with copies whose value is 0.
    root = Frontier(
        jnp.zeros((batch, width, gamma), jnp.int32),
        jnp.full((batch, width), -jnp.inf, jnp.float32).at[:, 0].set(0),
        jnp.zeros((batch, width, len(nodes)), bool),
        jnp.zeros((batch, width), jnp.int32),
    )
    zeros = jnp.zeros((batch, len(nodes)), jnp.int32)
    empty = _Grown(zeros, zeros, jnp.full(zeros.shape, -jnp.inf, jnp.float32))
    carry: Any = (jnp.int32(1), *branch(jnp.int32(0), first, root, empty), state)
    if is_cheap and context.on_gpu:
        *_, grown, state = jax.lax.fori_loop(1, gamma, lambda _, carry: deepen(carry), carry)
    else:
        *_, grown, state = jax.lax.while_loop(goes_on, deepen, carry)
    return _best(grown, context.nodes), state


def _best(grown: _Grown, count: int) -> Proposal:
    """The `count` best nodes. No node's value exceeds its parent's, so parents come first."""
    log_value, chosen = jax.lax.top_k(grown.log_value, count)
    parents = rows.take(grown.parents, chosen)
    renumbered = jnp.where(parents < 0, -1, rows.leading(parents[..., None] != chosen[:, None]))
    tokens = rows.take(grown.tokens, chosen)
    return Proposal(tokens, rows.leading(log_value > -jnp.inf), parents=renumbered)
