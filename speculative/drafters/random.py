"""Random tokens: the paper's floor (§3.6), which shows that any drafter keeps the output exact."""

import jax
from flax import struct
from jaxtyping import Array

from speculative.cost_model.passes import ModelTiming
from speculative.decoding import rows
from speculative.decoding.protocols import Context, Inputs, Proposal
from speculative.drafters.config import DraftConfig, DraftEstimate, Load, costs_against
from speculative.drafters.stepwise import STEP_OVERHEAD, Chain, draft_stepwise
from speculative.models.model import LoadedModel

_BUMP = 1e-3  # On otherwise flat logits, it gives greedy decoding a random token and not token 0.


class RandomDrafter(struct.PyTreeNode):
    cost = STEP_OVERHEAD

    def init(self, inputs: Inputs, capacity: int) -> None:
        return None

    def propose(self, state: None, context: Context) -> tuple[Proposal, None]:
        size = context.vocab_size
        gamma = context.gamma
        picks = jax.vmap(lambda key: jax.random.randint(key, (gamma,), 0, size))(context.key)

        def predict(state: None, chain: Chain, active: Array) -> tuple[Array, None]:
            return _BUMP * jax.nn.one_hot(rows.take(picks, chain.count), size), state

        return draft_stepwise(context, predict, state)


class RandomDraftConfig(DraftConfig):
    name = "random"

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        return DraftEstimate(costs_against(target, STEP_OVERHEAD))

    def build(self, target: LoadedModel, load: Load) -> RandomDrafter:
        return RandomDrafter()
