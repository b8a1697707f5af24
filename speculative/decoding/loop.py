"""Speculative decoding: propose, score, verify, commit, until every row has ended."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, PRNGKeyArray

from speculative.decoding import pacing, verifiers
from speculative.decoding.protocols import Context, Drafter, Draw, Model, Proposal
from speculative.decoding.sampling import Sampling, argmax, fit_vocabulary, gumbel
from speculative.decoding.state import DRAFT, REPLACED, TARGET, State, is_cramped
from speculative.decoding.verifiers import leading

UNLIMITED = 2**31 - 1  # Blocks.


class Decoder(struct.PyTreeNode):
    """Everything that stays the same from block to block. Plain decoding has no drafter."""

    target: Model
    drafter: Drafter | None
    sampling: Sampling
    lenience: Array | None
    gamma: int = struct.field(pytree_node=False)
    eos: int = struct.field(pytree_node=False)
    verifier: str = struct.field(pytree_node=False)
    costs: pacing.Costs | None = struct.field(pytree_node=False)  # With these, γ is only a cap.


def scored_step(decoder: Decoder, state: State) -> tuple[State, Array]:
    """One block: between 1 and γ + 1 new tokens in each live row, for one pass of the target."""
    draft, drafter_state = propose(decoder, state)  # x_1 … x_γ, drawn from q_1 … q_γ
    logits, target_state = score(decoder, state, draft)  # p_1 … p_{γ+1}
    n, token = verify(decoder, state, draft, logits)
    state = _flag_nan(state.replace(target=target_state, drafter=drafter_state), logits, n)
    return commit(state, draft, n, token, decoder.eos), logits


def step(decoder: Decoder, state: State) -> State:
    return scored_step(decoder, state)[0]


def run(decoder: Any, state: Any, max_blocks: Any, stragglers: Any, step: Callable = step) -> Any:
    """Steps until only `stragglers` rows are live, the buffers are full, or `max_blocks`."""

    def goes_on(carry: tuple[Array, State]) -> Array:
        blocks, state = carry
        busy = state.live.sum() > stragglers
        return busy & (blocks < max_blocks) & ~is_cramped(state, decoder.gamma)

    def advance(carry: tuple[Array, State]) -> tuple[Array, State]:
        return carry[0] + 1, step(decoder, carry[1])

    return jax.lax.while_loop(goes_on, advance, (jnp.int32(0), state))[1]


class _Use(enum.IntEnum):
    """Independent streams of a row's randomness."""

    COUPLED = 0
    DRAFT = 1
    DRAFTER = 2
    ACCEPT = 3
    CORRECT = 4


def _keys(state: State, use: _Use, *counters: Array) -> PRNGKeyArray:
    keys = state.key
    for counter in (use.value, *counters):
        keys = jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(counter, keys.shape))
    return keys


def no_draft(state: State) -> Proposal:
    return Proposal(state.tokens[:, :0], jnp.zeros_like(state.length))


def propose(decoder: Decoder, state: State) -> tuple[Proposal, object]:
    """The drafter's proposal, cut to what can be used. Tokens past its count are 0."""
    gamma, vocab = decoder.gamma, decoder.target.vocab_size
    if decoder.drafter is None:
        return no_draft(state), None

    def draw(logits: Array, i: Array | int) -> Draw:
        if decoder.verifier == "coupled":
            keys = _keys(state, _Use.COUPLED, state.length + i)
        else:
            keys = _keys(state, _Use.DRAFT, state.calls, jnp.asarray(i))
        return decoder.sampling.draw(fit_vocabulary(logits, vocab), keys)

    context = Context(
        tokens=state.tokens,
        length=state.length,
        limit=jnp.where(state.live, jnp.minimum(gamma, state.end - state.length - 1), 0),
        gamma=gamma,
        vocab_size=vocab,
        eos=decoder.eos,
        key=_keys(state, _Use.DRAFTER, state.calls),
        draw=draw,
        pays=pacing.payoff_rule(decoder.costs, state.record, state.live, gamma),
    )
    draft, drafter_state = decoder.drafter.propose(state.drafter, context)

    x = draft.tokens.astype(jnp.int32)
    count = jnp.clip(draft.count, 0, context.limit).astype(jnp.int32)
    count = jnp.minimum(count, leading((x >= 0) & (x < vocab)))
    count = jnp.minimum(count, leading(x != decoder.eos) + 1)
    if draft.confidence is None:
        count = jnp.minimum(count, pacing.paying_count(context.pays, state.record, gamma))
    x = jnp.where(jnp.arange(gamma) < count[:, None], x, 0)
    return draft.replace(tokens=x, count=count), drafter_state


def score(decoder: Decoder, state: State, draft: Proposal) -> tuple[Array, object]:
    """The target's logits after the last committed token and after each of the draft's.

    Rejected tokens stay in its cache, until a block that starts at an earlier position
    overwrites them.
    """
    position = state.length - 1
    block = jnp.hstack([jnp.take_along_axis(state.tokens, position[:, None], 1), draft.tokens])
    count = jnp.where(state.live, draft.count + 1, 0)
    return decoder.target.score(state.target, block, position, count)


def draft_distributions(draft: Proposal, vocab: int) -> Array:
    """q for each of the draft's tokens, and zeros past its end."""
    q = jax.nn.one_hot(draft.tokens, vocab, dtype=jnp.float32) if draft.q is None else draft.q
    return jnp.where((jnp.arange(q.shape[1]) < draft.count[:, None])[..., None], q, 0)


def verify(decoder: Decoder, state: State, draft: Proposal, logits: Array) -> tuple[Array, Array]:
    """How many draft tokens each row keeps, and the target's token after them."""
    sampling, (batch, width, vocab) = decoder.sampling, logits.shape
    x = jnp.where(jnp.arange(width - 1) < draft.count[:, None], draft.tokens, -1)

    if sampling.greedy or decoder.verifier == "coupled":
        # The target's token at a position depends on the seed alone, so the draft must match it.
        own = _own_tokens(decoder, state, x, logits)
        agrees = x == own[:, :-1]
        if decoder.lenience is not None:  # p(x) ≥ l · max p
            chosen = jnp.take_along_axis(logits[:, :-1], draft.tokens[..., None], -1)[..., 0]
            agrees |= (x >= 0) & (chosen >= logits[:, :-1].max(-1) + jnp.log(decoder.lenience))
        n = leading(agrees)
        return n, own[jnp.arange(batch), n]

    p = sampling.distribution(logits)
    q = jnp.pad(draft_distributions(draft, vocab), ((0, 0), (0, 1), (0, 0)))
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (width - 1,), p.dtype))
    lenience = () if decoder.lenience is None else (jnp.full(batch, decoder.lenience),)
    verifier = jax.vmap(verifiers.BY_NAME[decoder.verifier])
    n, weights = verifier(x, p, q, uniforms(_keys(state, _Use.ACCEPT, state.calls)), *lenience)
    return n, argmax(jnp.log(weights) + gumbel(_keys(state, _Use.CORRECT, state.calls), vocab))


def _own_tokens(decoder: Decoder, state: State, x: Array, logits: Array) -> Array:
    """The target's token at each position, or at least up to the first that differs from x."""
    batch, width, _ = logits.shape

    def draw(i: Array, logits: Array) -> Array:
        return decoder.sampling.draw(logits, _keys(state, _Use.COUPLED, state.length + i)).token

    if decoder.sampling.greedy or not (decoder.costs and decoder.costs.skips_unused):
        return jax.vmap(draw, (0, 1), 1)(jnp.arange(width), logits)

    # On a CPU, noise for the positions that are never reached would be a twentieth of a block.
    def advance(carry: tuple) -> tuple:
        i, own, agrees = carry
        token = draw(i, logits[:, i])
        return i + 1, own.at[:, i].set(token), agrees & (i < width - 1) & (token == x[:, i])

    first = (0, jnp.zeros((batch, width), jnp.int32), state.live)
    return jax.lax.while_loop(lambda carry: carry[2].any(), advance, first)[1]


def _flag_nan(state: State, logits: Array, n: Array) -> State:
    """A sum shows a NaN that a maximum may skip. −inf is a legal logit, so it is left out."""
    unsound = ~jnp.isfinite(jnp.where(logits == -jnp.inf, 0, logits).sum(-1))
    used = jnp.arange(logits.shape[1]) <= n[:, None]
    return state.replace(broken=state.broken | (state.live & (unsound & used).any(-1)))


def commit(state: State, draft: Proposal, n: Array, token: Array, eos: int) -> State:
    """Appends x_1 … x_n and the target's token, up to the first EOS."""
    offsets = jnp.arange(draft.tokens.shape[1] + 1)
    x = jnp.pad(draft.tokens, ((0, 0), (0, 1)))
    is_own = offsets == n[:, None]
    tokens = jnp.where(is_own, token[:, None], x)
    origin = jnp.where(is_own, jnp.where((n < draft.count)[:, None], REPLACED + x, TARGET), DRAFT)

    before_eos = leading(tokens != eos)
    added = jnp.where(state.live, jnp.minimum(n, before_eos) + 1, 0)
    rows = jnp.arange(len(n))[:, None]
    slots = jnp.where(offsets < added[:, None], state.length[:, None] + offsets, 2**30)
    length = state.length + added
    return state.replace(
        tokens=state.tokens.at[rows, slots].set(tokens, mode="drop"),
        origin=state.origin.at[rows, slots].set(origin, mode="drop"),
        length=length,
        live=state.live & (before_eos > n) & (length < state.end) & ~state.broken,
        calls=state.calls + state.live,
        drafted=state.drafted + draft.count,
        record=state.record.update(draft.count, n, draft.confidence),
    )
