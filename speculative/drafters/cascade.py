"""Cascades (the paper's §6): a cheap drafter drafts for a better one, which drafts for the target.

Both draw with the block's noise, and the middle model keeps a guess only if it is its own draw. So
the proposal is just what the middle model would have drafted alone, in fewer of its passes.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, PyTree

from speculative.decoding import drafting, pacing, rows
from speculative.decoding.costs import USUAL_ALPHA, Costs, Number
from speculative.decoding.pacing import AcceptanceStats
from speculative.decoding.protocols import Context, Drafter, Draw, Inputs, Proposal, needs_states
from speculative.drafters.config import DraftConfig, DraftEstimate, Load
from speculative.drafters.draft_cache import DraftCache
from speculative.drafters.model import ModelDraftConfig, ModelDrafter
from speculative.drafters.quantized import SelfDraftConfig
from speculative.drafters.stepwise import Chain, wants_first
from speculative.loading.checkpoint import Checkpoint
from speculative.models.model import LoadedModel
from speculative.timing import ModelTiming

_LONGEST_ROUND = 12  # Guesses for one pass of the middle model.


class _State(NamedTuple):
    inner: PyTree
    middle: DraftCache | None
    stats: AcceptanceStats  # Of the inner drafter, before the middle model.


class Cascade(struct.PyTreeNode):
    inner: Drafter
    middle: ModelDrafter
    gamma: int = struct.field(pytree_node=False, default=4)  # The inner drafter's.
    cost: float = struct.field(pytree_node=False, default=0.1)
    inner_costs: Costs | None = struct.field(pytree_node=False, default=None)  # Then γ is a cap.

    @property
    def needs_states(self) -> bool:
        return needs_states(self.inner)

    def init(self, inputs: Inputs, capacity: int) -> _State:
        stats = AcceptanceStats.empty(len(inputs.prefix))
        return _State(self.inner.init(inputs, capacity), self.middle.init(inputs, capacity), stats)

    def propose(self, state: _State, context: Context) -> tuple[Proposal, _State]:
        if context.nodes:  # A tree's frontier already fills the middle model's pass.
            draft, middle = self.middle.propose(state.middle, context)
            return draft, state._replace(middle=middle)
        context, cached = self.middle.open(state.middle, context, self.middle.lag)

        def add_round(carry: tuple[Chain, Array, _State]) -> tuple[Chain, Array, _State]:
            chain, active, state = carry
            chain, state = self._round(context, chain, active, state)
            return chain, active & chain.wants_more(context), state

        first = (Chain.empty(context), wants_first(context), state._replace(middle=cached))
        chain, _, state = jax.lax.while_loop(lambda carry: carry[1].any(), add_round, first)
        assert state.middle is not None
        draft, middle = self.middle.close(chain.proposal(), state.middle)
        return draft, state._replace(middle=middle)

    def _round(
        self, context: Context, chain: Chain, active: Bool[Array, " batch"], state: _State
    ) -> tuple[Chain, _State]:
        """A block of speculative decoding, with the middle model as its target."""
        inner_context = self._inner_context(context, chain, active, state.stats)
        guesses, inner_state = self.inner.propose(state.inner, inner_context)
        alpha = state.stats.alpha(self.inner_costs.alpha if self.inner_costs else USUAL_ALPHA)
        guesses = drafting.usable(guesses, inner_context, alpha)

        assert state.middle is not None
        length, width = inner_context.length, self.middle.lag + self.gamma
        cached = state.middle._replace(text=inner_context.tokens)
        cached = cached.with_tokens(length, guesses.tokens, guesses.count)
        first_logits = length - 1 - cached.num_cached
        logits, cached = cached.read(
            self.middle.model, length + guesses.count, active, width, False
        )

        def check(carry: tuple[Array, Chain, Array, Array]) -> tuple[Array, Chain, Array, Array]:
            i, chain, walking, accepted = carry
            own = rows.take(logits, first_logits + i)
            drawn = context.draw(own, chain.count, chain.tokens, self.middle.sharpness)
            chain = chain.append(drawn, walking)
            agrees = walking & (i < guesses.count) & (drawn.token == guesses.tokens[:, i])
            return i + 1, chain, agrees & chain.has_room(context), accepted + agrees

        first = (jnp.int32(0), chain, active, jnp.zeros_like(length))
        _, chain, _, accepted = jax.lax.while_loop(lambda carry: carry[2].any(), check, first)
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
        """As if the chain were committed."""

        def draw(
            logits: Array, i: Array | int, drafted: Array | None = None, sharpness: float = 1.0
        ) -> Draw:
            tokens = chain.tokens
            if drafted is not None:
                tokens = rows.write(tokens, chain.count, drafted, i)
            return context.draw(logits, chain.count + i, tokens, sharpness)

        if self.needs_states:  # The target has no states for the chain's tokens.
            active &= chain.count == 0
        return Context(
            tokens=rows.write(context.tokens, context.length, chain.tokens, chain.count),
            length=context.length + chain.count,
            limit=jnp.where(active, jnp.minimum(self.gamma, context.limit - chain.count - 1), 0),
            gamma=self.gamma,
            vocab_size=context.vocab_size,
            eos=context.eos,
            key=jax.vmap(jax.random.fold_in)(context.key, chain.count),
            draw=draw,
            pays=pacing.payoff_rule(self.inner_costs, stats, active, self.gamma),
            hidden_states=context.hidden_states,
            encoder_output=context.encoder_output,
        )


@dataclasses.dataclass(frozen=True)
class _CascadeTime:
    """The seconds for a drafted token in each of so many rows."""

    inner: Costs
    gamma: int
    width: int
    coverage: float

    def __call__(self, batch: Number) -> Number:
        return self.inner.padded_seconds_per_token(self.gamma, self.width, batch, self.coverage)


def _round_width(inner: Costs) -> int:
    return min(inner.widest_gamma(1), _LONGEST_ROUND)


@dataclasses.dataclass(frozen=True)
class CascadeDraftConfig(DraftConfig):
    """`A,B`. A may be any drafter, a cascade too."""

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

    @property
    def beam_draft(self) -> DraftConfig:
        return self.middle

    def _inner_estimate(self, target: ModelTiming) -> DraftEstimate:
        """Its tokens are checked by the middle model, and not by the target."""
        estimate = self.inner.estimate(target)
        costs = dataclasses.replace(estimate.costs, target=self.middle.timing(target).decoding)
        return estimate._replace(costs=costs)

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        inner, middle = self._inner_estimate(target), self.middle.estimate(target)
        gamma, width = inner.costs.best_gamma(1), _round_width(inner.costs)
        time = _CascadeTime(inner.costs, gamma, width, inner.coverage)
        costs = dataclasses.replace(middle.costs, draft=time)
        return DraftEstimate(
            costs, inner.prefill + middle.prefill, bytes=inner.bytes + middle.bytes
        )

    def build(self, target: LoadedModel, load: Load) -> Cascade:
        inner_costs = self._inner_estimate(ModelTiming.of(target)).costs
        return Cascade(
            self.inner.build(target, load),
            self.middle.build(target, load),
            gamma=_round_width(inner_costs),
            cost=self.estimate(ModelTiming.of(target)).costs.c,
            inner_costs=inner_costs,
        )
