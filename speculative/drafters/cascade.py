"""Cascades (the paper's §6): a cheap drafter drafts for a better one, which drafts for the target.

Both draw with the block's noise, and the middle model keeps a guess only if it is its own draw. So
the proposal is just what the middle model would have drafted alone, in fewer of its passes.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, PyTree

from speculative.cost_model.passes import ModelTiming
from speculative.decoding import drafting, forcing, pacing, rows
from speculative.decoding.costs import DEFAULT_ALPHA, Costs, PassTime
from speculative.decoding.pacing import AcceptanceStats
from speculative.decoding.protocols import (
    Context,
    Drafter,
    Draw,
    Inputs,
    Proposal,
    needs_states,
    state_layers,
)
from speculative.drafters.config import DraftConfig, DraftEstimate, Fingerprints, Load
from speculative.drafters.draft_cache import DraftCache
from speculative.drafters.model import ModelDraftConfig, ModelDrafter
from speculative.drafters.quantized import SelfDraftConfig
from speculative.drafters.stepwise import Chain, wants_first
from speculative.loading.checkpoint import Checkpoint
from speculative.models.model import LoadedModel

_MAX_INNER_GAMMA = 11  # One pass of the middle model checks at most this many guesses.


class _State(NamedTuple):
    inner: PyTree
    middle: DraftCache | None
    stats: AcceptanceStats  # How often the middle model accepts the inner drafter's guesses.


class Cascade(struct.PyTreeNode):
    inner: Drafter
    middle: ModelDrafter
    gamma: int = struct.field(pytree_node=False, default=4)  # This is the inner drafter's γ.
    cost: float = struct.field(pytree_node=False, default=0.1)
    inner_costs: Costs | None = None  # If given, γ is a cap.

    @property
    def needs_states(self) -> bool:
        return needs_states(self.inner)

    @property
    def state_layers(self) -> tuple[int, ...]:
        return state_layers(self.inner)

    def init(self, inputs: Inputs, capacity: int) -> _State:
        stats = AcceptanceStats.empty(len(inputs.prefix))
        return _State(self.inner.init(inputs, capacity), self.middle.init(inputs, capacity), stats)

    def propose(self, state: _State, context: Context) -> tuple[Proposal, _State]:
        if context.nodes:  # A tree's frontier already fills the middle model's pass.
            draft, middle = self.middle.propose(state.middle, context)
            return draft, state._replace(middle=middle)
        context, cached = self.middle.begin_block(state.middle, context, self.middle.lag)

        def add_round(carry: tuple[Chain, Array, _State]) -> tuple[Chain, Array, _State]:
            chain, active, state = carry
            chain, state = self._round(context, chain, active, state)
            return chain, active & chain.wants_more(context), state

        first = (Chain.empty(context), wants_first(context), state._replace(middle=cached))
        chain, _, state = jax.lax.while_loop(lambda carry: carry[1].any(), add_round, first)
        assert state.middle is not None
        draft, middle = self.middle.end_block(chain.proposal(), state.middle)
        return draft, state._replace(middle=middle)

    def _round(
        self, context: Context, chain: Chain, active: Bool[Array, " batch"], state: _State
    ) -> tuple[Chain, _State]:
        """A block of speculative decoding, with the middle model as its target."""
        inner_context = self._inner_context(context, chain, active, state.stats)
        asked = forcing.where_free(inner_context)
        guesses, inner_state = self.inner.propose(state.inner, asked)
        alpha = state.stats.alpha(self.inner_costs.alpha if self.inner_costs else DEFAULT_ALPHA)
        guesses = forcing.extended(drafting.truncate(guesses, asked, alpha), inner_context)

        assert state.middle is not None
        length = inner_context.length
        width = self.middle.lag + self.gamma
        cached = state.middle._replace(text=inner_context.tokens)
        cached = cached.with_tokens(length, guesses.tokens, guesses.count)
        first_logits = length - 1 - cached.num_cached
        first_guess = chain.count
        logits, cached = cached.forward(
            self.middle.model, length + guesses.count, active, width, False
        )

        def draw(i: Array, drafted: Array) -> Draw:
            """The middle model's own token after the first i guesses."""
            own = rows.take(logits, first_logits + i)
            return context.draw(own, first_guess + i, drafted, self.middle.sharpness)

        check = _check_at_once if context.on_gpu else _check
        chain, accepted = check(context, chain, guesses, active, draw)
        # The cache is right up to the middle model's latest token, which it has not read.
        num_cached = jnp.minimum(cached.num_cached, context.length + chain.count - 1)
        tried = jnp.minimum(guesses.count, accepted + 1)
        stats = rows.select(
            active, state.stats.update(tried, accepted, guesses.confidence), state.stats
        )
        return chain, _State(inner_state, cached._replace(num_cached=num_cached), stats)

    def _inner_context(
        self, context: Context, chain: Chain, active: Array, stats: AcceptanceStats
    ) -> Context:
        """The inner drafter's context, in which the chain counts as committed text."""

        def draw(
            logits: Array, i: Array | int, drafted: Array | None = None, sharpness: float = 1.0
        ) -> Draw:
            tokens = chain.tokens
            if drafted is not None:
                tokens = rows.write(tokens, chain.count, drafted, i)
            return context.draw(logits, chain.count + i, tokens, sharpness)

        if self.needs_states:  # The target has no states for the chain's tokens.
            active &= chain.count == 0
        return dataclasses.replace(
            context,
            tokens=rows.write(context.tokens, context.length, chain.tokens, chain.count),
            length=context.length + chain.count,
            limit=jnp.where(active, jnp.minimum(self.gamma, context.limit - chain.count - 1), 0),
            gamma=self.gamma,
            key=jax.vmap(jax.random.fold_in)(context.key, chain.count),
            draw=draw,
            pays=pacing.payoff_rule(self.inner_costs, stats, active, self.gamma),
            scores=None,
            target_cache=None,
            forcing=context.forcing and context.forcing.for_guesses(chain.tokens, chain.count),
        )


def _check(
    context: Context, chain: Chain, guesses: Proposal, active: Array, draw: Callable[..., Draw]
) -> tuple[Chain, Array]:
    """Appends draws until one differs from its guess. Also gives how many guesses were right."""

    def step(carry: tuple[Array, Chain, Array, Array]) -> tuple[Array, Chain, Array, Array]:
        i, chain, walking, accepted = carry
        drawn = draw(i, chain.tokens)
        chain = chain.append(drawn, walking)
        agrees = walking & (i < guesses.count) & (drawn.token == guesses.tokens[:, i])
        return i + 1, chain, agrees & chain.has_room(context), accepted + agrees

    first = (jnp.int32(0), chain, active, jnp.zeros_like(chain.count))
    _, chain, _, accepted = jax.lax.while_loop(lambda carry: carry[2].any(), step, first)
    return chain, accepted


def _check_at_once(
    context: Context, chain: Chain, guesses: Proposal, active: Array, draw: Callable[..., Draw]
) -> tuple[Chain, Array]:
    """Like `_check`, but draws after all guesses at once, since a GPU's loop waits for the host."""
    guessed = rows.write(chain.tokens, chain.count, guesses.tokens, guesses.count)
    drawn = jax.vmap(draw, (0, None), 1)(jnp.arange(guesses.tokens.shape[1] + 1), guessed)
    accepted = jnp.minimum(rows.leading(drawn.token[:, :-1] == guesses.tokens), guesses.count)
    before_eos = jnp.minimum(accepted, rows.leading(drawn.token != context.eos))
    return chain.extend(drawn, active * (before_eos + 1)), accepted


def _round_width(inner: Costs) -> int:
    return min(inner.first_gamma(1), _MAX_INNER_GAMMA)


@dataclasses.dataclass(frozen=True)
class CascadeDraftConfig(DraftConfig):
    """The draft `A,B`. A may be any drafter, even another cascade."""

    inner: DraftConfig
    middle: ModelDraftConfig | SelfDraftConfig

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.inner.name},{self.middle.name}"

    @property
    def shares_cache(self) -> bool:  # type: ignore[override]
        return self.middle.shares_cache

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        return self.inner.checkpoints + self.middle.checkpoints

    def fingerprints(self) -> Fingerprints:
        return self.inner.fingerprints() | self.middle.fingerprints()

    @property
    def beam_draft(self) -> DraftConfig:
        return self.middle

    @property
    def tree_draft(self) -> DraftConfig:
        return self.middle

    def _inner_estimate(self, target: ModelTiming) -> DraftEstimate:
        """The inner drafter's tokens are verified by the middle model, and not by the target."""
        estimate = self.inner.estimate(target)
        middle = self.middle.timing(target)
        return estimate._replace(costs=estimate.costs.replace(target=middle.decoding))

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        inner = self._inner_estimate(target)
        middle = self.middle.estimate(target)
        width = _round_width(inner.costs)
        time = PassTime.of(lambda rows: inner.costs.seconds_per_token(width, rows, inner.coverage))
        costs = middle.costs.replace(draft=time)
        return DraftEstimate(
            costs, inner.prefill + middle.prefill, bytes=inner.bytes + middle.bytes
        )

    def with_measured_costs(self, drafter: Drafter, target: ModelTiming) -> Cascade:
        assert isinstance(drafter, Cascade)
        inner = self.inner.with_measured_costs(drafter.inner, target)
        return drafter.replace(inner=inner, inner_costs=self._inner_estimate(target).costs)

    def build(self, target: LoadedModel, load: Load) -> Cascade:
        inner_costs = self._inner_estimate(ModelTiming.of(target)).costs
        return Cascade(
            self.inner.build(target, load),
            self.middle.build(target, load),
            gamma=_round_width(inner_costs),
            cost=self.estimate(ModelTiming.of(target)).costs.c,
            inner_costs=inner_costs,
        )
