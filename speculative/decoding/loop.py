"""Speculative decoding: propose, score, verify, commit, until every row has ended."""

import dataclasses
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

from speculative.decoding import drafting, forcing, logprobs, rows, trees
from speculative.decoding.constraint import TokenAutomata
from speculative.decoding.costs import DEFAULT_ALPHA, Costs
from speculative.decoding.protocols import (
    Drafter,
    Model,
    Proposal,
    is_on_gpu,
    needs_states,
    state_layers,
)
from speculative.decoding.rules import Fault, Rules
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import DRAFT, REPLACED, TARGET, BatchInputs, DecodeState, prefill
from speculative.decoding.verifiers import Verification, verify

UNLIMITED = 2**31 - 1  # As `max_blocks`, this sets no limit.


class Decoder(struct.PyTreeNode):
    """Everything that stays the same from block to block. With γ = 0 it decodes plainly."""

    target: Model
    drafter: Drafter | None
    rules: Rules
    gamma: int = struct.field(pytree_node=False)
    nodes: int = struct.field(pytree_node=False, default=0)  # The size of a tree; 0 for a chain.
    costs: Costs | None = None  # If given, γ is a cap.
    # The number of samples for each input.
    copies: int = struct.field(pytree_node=False, default=1)

    def step(self, state: DecodeState) -> DecodeState:
        """One block: from 1 to γ + 1 new tokens in each live row, for one pass of the target."""
        draft, state = self.propose(state)  # x_1 … x_γ, drawn from q_1 … q_γ
        logits, state = self.score(state, draft)  # p_1 … p_{γ+1}
        outcome = verify(self.rules, state, draft, logits, self.gamma, is_on_gpu(self.target))
        return self.commit(state, draft, logits, outcome)

    def propose(self, state: DecodeState) -> tuple[Proposal, DecodeState]:
        if self.drafter is None or not self.gamma:
            return drafting.empty_proposal(state), state
        target: Any = self.target
        context = drafting.context_for(
            target, self.rules, state, self.gamma, self.nodes, self.costs
        )
        if needs_states(self.drafter):
            layers = state_layers(self.drafter)
            context = dataclasses.replace(
                context,
                hidden_states=target.hidden_states(state.target),
                encoder_output=target.encoder_output(state.target),
                layer_states=target.layer_states(state.target, layers) if layers else (),
            )
        asked = forcing.where_free(context)
        with jax.named_scope("draft"):  # The compiler's cost estimates look for this name.
            draft, drafter_state = self.drafter.propose(state.drafter, asked)
        cache = state.target if draft.target_cache is None else draft.target_cache
        alpha = state.stats.alpha(self.costs.alpha if self.costs else DEFAULT_ALPHA)
        draft = drafting.truncate(draft.replace(target_cache=None), asked, alpha)
        return forcing.extended(draft, context), state.replace(target=cache, drafter=drafter_state)

    def score(
        self, state: DecodeState, draft: Proposal
    ) -> tuple[Float[Array, "batch n vocab"], DecodeState]:
        """The target's logits after the last committed token and after each of the draft's.

        Rejected tokens stay in its cache, until a block that starts at an earlier position
        overwrites them.
        """
        position = state.length - 1
        block = jnp.hstack([rows.read(state.tokens, position, 1), draft.tokens])
        count = jnp.where(state.live, draft.count + 1, 0)
        tree: dict[str, Any] = {}  # A model that takes no trees is not given the keyword.
        if draft.parents is not None:
            tree = {"tree": trees.of_block(draft.parents, position, state.tokens.shape[1])}
        logits, cache = self.target.score(state.target, block, position, count, **tree)
        return logits.astype(jnp.float32), state.replace(target=cache)

    def commit(
        self, state: DecodeState, draft: Proposal, logits: Array, outcome: Verification
    ) -> DecodeState:
        """Appends the accepted tokens and the target's own, up to the first that ends the row."""
        accepted, tokens, path, faults = outcome
        before_stop = rows.leading(~self._stops(state, tokens))
        added = jnp.where(state.live, jnp.minimum(accepted, before_stop) + 1, 0)
        stopped = state.stopped | (state.live & (before_stop <= accepted))
        faults = jnp.where(rows.first(added, tokens.shape[1]), faults, Fault.NONE)
        fault = jnp.maximum(state.fault, faults.max(-1))
        rejected = _first_child(draft, rows.take(path, accepted))

        if draft.parents is not None:  # Move the accepted branch next to the committed text.
            slots = state.length[:, None] - 1 + path[:, 1:]
            cache = self.target.keep(state.target, slots, state.length, accepted)
            state = state.replace(target=cache)
        if self.rules.logprobs:
            recorded = logprobs.of_block(self.rules, state, rows.take(logits, path), tokens)
            state = state.replace(
                token_stats=rows.write(state.token_stats, state.length, recorded, added)
            )
        target_origin = jnp.where(rejected >= 0, REPLACED + rejected, TARGET)
        origin = jnp.where(rows.first(accepted, tokens.shape[1]), DRAFT, target_origin[:, None])
        confidence = draft.confidence if draft.parents is None else None
        return state.replace(
            tokens=rows.write(state.tokens, state.length, tokens, added),
            origin=rows.write(state.origin, state.length, origin, added),
            length=state.length + added,
            live=state.live & ~stopped & (state.length + added < state.end) & (fault == Fault.NONE),
            stopped=stopped,
            fault=fault,
            constraint_state=self.rules.states_after(state, tokens, added),
            calls=state.calls + state.live,
            drafted=state.drafted + draft.count,
            stats=state.stats.update(accepted + (rejected >= 0), accepted, confidence),
        )

    def _stops(self, state: DecodeState, tokens: Int[Array, "batch n"]) -> Bool[Array, "batch n"]:
        stops = self.rules.is_stop_token(tokens)
        phrases = self.rules.stop_strings
        if phrases is None:
            return stops
        found = jax.vmap(lambda n: phrases.found(state.history.extended(tokens, n)), out_axes=1)
        return stops | found(1 + jnp.arange(tokens.shape[1]))

    def start(self, batch_inputs: BatchInputs, capacity: int) -> DecodeState:
        state = prefill(self.target, self.drafter, batch_inputs, capacity)
        if self.rules.logprobs:
            state = state.replace(token_stats=jnp.zeros(state.tokens.shape, jnp.float32))
        return state if self.copies == 1 else state.repeated(self.copies)

    def with_sampling(self, sampling: Sampling) -> Self:
        return self.replace(rules=self.rules.replace(sampling=sampling))

    def with_constraint(self, constraint: TokenAutomata) -> Self:
        return self.replace(rules=self.rules.replace(constraint=constraint))

    @property
    def is_greedy(self) -> bool:
        return self.rules.sampling.greedy

    def for_start(self) -> Self:
        rules = Rules(logprobs=self.rules.logprobs)
        return self.replace(rules=rules, gamma=0, nodes=0, costs=None)

    def cache_slots(self, capacity: int) -> int:
        return capacity

    @property
    def spare_slots(self) -> int:
        return trees.spare_slots(self.nodes, self.gamma)


class AnyDecoder(Protocol):
    """What `run` drives: a `Decoder`, a `BeamDecoder`, or one that measures α."""

    @property
    def gamma(self) -> int: ...

    @property
    def spare_slots(self) -> int:
        """How much of the capacity is kept for trees."""

    def cache_slots(self, capacity: int) -> int:
        """The number of cache slots that `start` asks each model's prefill for."""

    def start(self, batch_inputs: BatchInputs, capacity: int) -> PyTree: ...

    def for_start(self) -> Self:
        """Drops the settings that `start` ignores, so that changing them does not recompile it."""

    def step(self, state: PyTree) -> PyTree: ...


def start(decoder: AnyDecoder, batch_inputs: BatchInputs, *, capacity: int) -> PyTree:
    """Prefills a batch, in buffers of `capacity` tokens."""
    return decoder.start(batch_inputs, capacity)


def run(
    decoder: AnyDecoder,
    state: PyTree,
    max_blocks: Array | int = UNLIMITED,
    min_live: Array | int = 1,
) -> tuple[Int[Array, ""], PyTree]:
    """Steps until fewer than `min_live` rows are live, the cache is full, or `max_blocks` are done.

    Gives the number of blocks, and the state.
    """

    def goes_on(carry: tuple[Array, PyTree]) -> Array:
        blocks, state = carry
        is_busy = state.live.sum() >= min_live
        return is_busy & (blocks < max_blocks) & ~cache_is_full(decoder, state)

    def advance(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        return carry[0] + 1, decoder.step(carry[1])

    return jax.lax.while_loop(goes_on, advance, (jnp.int32(0), state))


def cache_is_full(decoder: AnyDecoder, state: PyTree) -> Bool[Array, ""]:
    """Whether the next block might not fit in the buffers. It takes NumPy arrays too."""
    capacity = state.tokens.shape[-1] - decoder.spare_slots
    overflows = (state.length + decoder.gamma + 1 > capacity) & (state.end > capacity)
    return (state.live & overflows).any()


def _first_child(draft: Proposal, node: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """The first token that was proposed after that node of the block, or −1."""
    proposed = rows.first(draft.count, draft.tokens.shape[1])
    is_child = proposed & (trees.parents_of(draft) == node[:, None] - 1)
    padded = jnp.pad(draft.tokens, ((0, 0), (0, 1)), constant_values=-1)
    return rows.take(padded, rows.leading(~is_child))
