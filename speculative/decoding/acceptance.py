"""α as the paper measures it: the mean of Σ min(p, q) along text that the target generates."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from speculative.decoding import drafting, rows
from speculative.decoding.constraint import TokenAutomata
from speculative.decoding.loop import Decoder
from speculative.decoding.protocols import Drafter
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import BatchInputs, DecodeState
from speculative.decoding.verifiers import verify


class OverlapDecoder(struct.PyTreeNode):
    """Decodes plainly, and records Σ min(p, q) at each position for each drafter and lenience."""

    plain: Decoder
    drafters: tuple[Drafter, ...]
    leniences: Float[Array, " leniences"]

    gamma = spare_slots = 0

    def cache_slots(self, capacity: int) -> int:
        return capacity

    def start(self, batch_inputs: BatchInputs, capacity: int) -> DecodeState:
        state = self.plain.start(batch_inputs, capacity)
        shape = (*state.tokens.shape, len(self.drafters), len(self.leniences))
        drafter_states = [drafter.init(batch_inputs.inputs, capacity) for drafter in self.drafters]
        return state.replace(token_stats=jnp.zeros(shape, jnp.float32), drafter=drafter_states)

    def with_sampling(self, sampling: Sampling) -> Self:
        return self.replace(plain=self.plain.with_sampling(sampling))

    def with_constraint(self, constraint: TokenAutomata) -> Self:
        return self.replace(plain=self.plain.with_constraint(constraint))

    @property
    def is_greedy(self) -> bool:
        return self.plain.is_greedy

    def for_start(self) -> Self:
        return self.replace(plain=self.plain.for_start())

    def step(self, state: DecodeState) -> DecodeState:
        drafts = []
        drafter_states = []
        for drafter, drafter_state in zip(self.drafters, state.drafter, strict=True):
            proposer = self.plain.replace(drafter=drafter, gamma=1)
            draft, state = proposer.propose(state.replace(drafter=drafter_state))
            drafts.append(drafting.distributions(draft, self.plain.target.vocab_size))
            drafter_states.append(state.drafter)

        empty_proposal = drafting.empty_proposal(state)
        logits, state = self.plain.score(state.replace(drafter=drafter_states), empty_proposal)
        processed = self.plain.rules.process(state.history, logits[:, 0], state.constraint_state)
        acceptable = self._acceptable(processed)
        overlaps = jnp.stack([jnp.minimum(acceptable, q).sum(-1) for q in drafts], 1)
        token_stats = rows.write(state.token_stats, state.length, overlaps[:, None], state.live)
        outcome = verify(self.plain.rules, state, empty_proposal, logits, gamma=0)
        return self.plain.commit(
            state.replace(token_stats=token_stats), empty_proposal, logits, outcome
        )

    def _acceptable(self, logits: Array) -> Float[Array, "batch leniences vocab"]:
        """How much of a draft's probability of each token would be accepted (A.5)."""
        sampling = self.plain.rules.sampling
        lenience = self.leniences[:, None]
        p = sampling.distribution(logits)[:, None]
        if not sampling.greedy:
            return p / lenience
        log_ratio_to_best = logits - logits.max(-1, keepdims=True)
        return jnp.where(lenience < 1, log_ratio_to_best[:, None] >= jnp.log(lenience), p)
