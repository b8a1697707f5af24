"""Speculative beam search (A.4): the draft grows a tree, the target scores it in one pass, and the
search takes steps for as long as its beams stay inside the tree.

All beams of a row share one cache. It holds the prefix, then W slots for each step taken, then the
tree. A beam is a mask over those slots, so reordering beams moves no keys or values.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from speculative.decoding import beams
from speculative.decoding.beams import Search, select, take
from speculative.decoding.protocols import Inputs, Model, Tree
from speculative.decoding.sampling import fit_vocabulary, top_k


class BeamDecoder(struct.PyTreeNode):
    """Plain beam search has no drafter, and γ = 0."""

    target: Model
    drafter: Model | None
    length_penalty: Array
    width: int = struct.field(pytree_node=False)  # W
    draft_width: int = struct.field(pytree_node=False)  # U
    gamma: int = struct.field(pytree_node=False)
    eos: int = struct.field(pytree_node=False)

    @property
    def nodes(self) -> int:
        return self.width + self.draft_width * self.gamma


class BeamState(struct.PyTreeNode):
    search: Search
    history: Bool[Array, "batch width slots"]  # Where each live beam's earlier tokens are cached.
    prefix_length: Int[Array, " batch"]
    length: Int[Array, " batch"]
    end: Int[Array, " batch"]
    live: Bool[Array, " batch"]
    broken: Bool[Array, " batch"]
    calls: Int[Array, " batch"]
    target: Any
    drafter: Any

    @property
    def tokens(self) -> Int[Array, "batch width capacity"]:
        return self.search.live.tokens

    def report(self) -> "BeamState":
        """What the host reads."""
        return self.replace(history=None, target=None, drafter=None)


class _Nodes(NamedTuple):
    """The W live beams' last tokens, then γ levels of U guesses."""

    tokens: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]  # −1 for the first W.
    mask: Bool[Array, "batch nodes slots"]


def start(
    decoder: BeamDecoder, inputs: Inputs, max_new_tokens: Int[Array, " batch"], *, capacity: int
) -> BeamState:
    (batch, width), target, drafter = inputs.prefix.shape, decoder.target, decoder.drafter
    slots = 1 + decoder.width * (capacity - 1) + decoder.nodes  # A prefix may be one token.
    end = jnp.minimum(inputs.prefix_length + max_new_tokens, target.max_positions)
    in_prefix = jnp.arange(slots) < inputs.prefix_length[:, None, None] - 1
    return BeamState(
        search=Search.begin(jnp.pad(inputs.prefix, ((0, 0), (0, capacity - width))), decoder.width),
        history=jnp.repeat(in_prefix, decoder.width, 1),
        prefix_length=inputs.prefix_length,
        length=inputs.prefix_length,
        end=end,
        live=inputs.prefix_length < end,
        broken=jnp.zeros(batch, bool),
        calls=jnp.zeros(batch, jnp.int32),
        target=target.prefill(inputs, slots),
        drafter=None if drafter is None else drafter.prefill(inputs, slots),
    )


def step(decoder: BeamDecoder, state: BeamState) -> BeamState:
    """One block: between 1 and γ + 1 steps of the search, for one pass of the target."""
    base, positions = _lay_out(decoder, state)
    nodes, drafter_state = _grow(decoder, state, base, positions)
    count, tree = state.live * decoder.nodes, Tree(nodes.mask, positions)
    logits, target_state = decoder.target.score(state.target, nodes.tokens, base, count, tree=tree)
    moved, visited = _follow(decoder, state.replace(target=None, drafter=None), base, nodes, logits)
    if decoder.drafter is not None:  # The nodes that became beams close up; the rest are dropped.
        count = jnp.maximum(moved.length - state.length - 1, 0) * decoder.width
        kept = base[:, None] + visited[:, decoder.width :], base + decoder.width, count
        target_state = decoder.target.keep(target_state, *kept)
        drafter_state = decoder.drafter.keep(drafter_state, *kept)
    return moved.replace(target=target_state, drafter=drafter_state, calls=state.calls + state.live)


def _lay_out(decoder: BeamDecoder, state: BeamState) -> tuple[Array, Array]:
    """The slot at which the tree starts, and the position of every slot."""
    first, last = state.prefix_length[:, None] - 1, state.length[:, None] - 1
    base = first + (last - first) * decoder.width
    slots = jnp.arange(state.history.shape[-1])
    in_history = jnp.where(slots < first, slots, first + (slots - first) // decoder.width)
    guess = slots - base - decoder.width
    return base[:, 0], jnp.where(guess < 0, in_history, last + 1 + guess // decoder.draft_width)


def _with_slots(mask: Array, first: Array) -> Array:
    """Adds slot `first + i` to each row's mask i."""
    slots = first[:, None] + jnp.arange(mask.shape[1])
    return mask | (jnp.arange(mask.shape[2]) == slots[..., None])


def _grow(
    decoder: BeamDecoder, state: BeamState, base: Array, positions: Array
) -> tuple[_Nodes, Any]:
    """The draft's own search from the target's beams. EOS is left out: it needs no scoring."""
    last = jnp.take_along_axis(state.tokens, state.length[:, None, None] - 1, 2)[..., 0]
    roots = _Nodes(last, jnp.full_like(last, -1), _with_slots(state.history, base))
    draft, width, vocab = decoder.drafter, decoder.draft_width, decoder.target.vocab_size
    if draft is None:
        return roots, None

    def read(cache: Any, level: _Nodes, first: Array, end: Array) -> tuple[Array, Any]:
        count, tree = state.live * (end - first), Tree(level.mask, positions)
        return draft.score(cache, level.tokens, base + first, count, tree=tree)

    def add_level(carry: tuple, _: None) -> tuple[tuple, _Nodes]:
        cache, level, scores, first, end = carry
        logits, cache = read(cache, level, first, end)
        log_q = jax.nn.log_softmax(fit_vocabulary(logits, vocab))
        log_q = jnp.where(jnp.arange(vocab) == decoder.eos, -jnp.inf, log_q)
        scores, choices = top_k((log_q + scores[..., None]).reshape(len(base), -1), width)
        parents, tokens = jnp.divmod(choices, vocab)
        parents = jnp.minimum(parents, end - first - 1)
        level = _Nodes(tokens, first + parents, _with_slots(take(level.mask, parents), base + end))
        return (cache, level, scores, end, end + width), level

    # The roots are padded to a level's width with copies that have no chance.
    spread = jnp.broadcast_to(jnp.arange(width), (len(base), width))
    padded = _Nodes(*(take(array, spread) for array in roots))
    scores = jnp.where(spread < decoder.width, take(state.search.live.scores, spread), -jnp.inf)
    carry = (state.drafter, padded, scores, jnp.int32(0), jnp.int32(decoder.width))
    (cache, level, _, first, end), levels = jax.lax.scan(add_level, carry, length=decoder.gamma)
    # Any of the last level may become a beam, so it is cached too. Nothing depends on that pass,
    # and outside a loop of its own XLA would copy the cache to keep it apart from `keep`.
    once = state.live.any().astype(jnp.int32)
    cache = jax.lax.fori_loop(0, once, lambda _, cache: read(cache, level, first, end)[1], cache)
    return jax.tree.map(lambda top, rest: jnp.concatenate([top, *rest], 1), roots, levels), cache


def _follow(
    decoder: BeamDecoder, state: BeamState, base: Array, nodes: _Nodes, logits: Array
) -> tuple[BeamState, Int[Array, "batch visited"]]:
    """Searches on the target's scores alone. Also gives the W nodes that each step started from."""
    width, penalty = decoder.width, decoder.length_penalty

    def advance(carry: tuple) -> tuple:
        level, state, inside, at, visited = carry
        log_p = jax.nn.log_softmax(take(logits, at))
        search, parents, tokens = beams.extend(
            state.search, log_p, state.length, decoder.eos, penalty
        )
        broken = jnp.isnan(log_p).any((1, 2))
        settled = beams.is_settled(search, state.end - state.prefix_length, penalty)
        stepped = state.replace(
            search=search,
            history=take(_with_slots(state.history, base + level * width), parents),
            length=state.length + 1,
            live=~settled & ~broken & (state.length + 1 < state.end),
            broken=broken,
        )
        state = select(inside, stepped, state)
        is_child = nodes.parents[:, None] == take(at, parents)[..., None]
        found = is_child & (nodes.tokens[:, None] == tokens[..., None])
        inside &= state.live & found.any(-1).all(-1)
        return level + 1, state, inside, found.argmax(-1), visited.at[:, level].set(at)

    roots = jnp.broadcast_to(jnp.arange(width), (len(base), width))
    first = (0, state, state.live, roots, jnp.repeat(roots[:, None], decoder.gamma + 1, 1))
    _, state, *_, visited = jax.lax.while_loop(lambda carry: carry[2].any(), advance, first)
    return state, visited.reshape(len(base), -1)
