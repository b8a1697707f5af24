"""Random tokens: the paper's floor (§3.6), which shows that any drafter keeps the output exact."""

import jax
from flax import struct
from jaxtyping import Array

from speculative.decoding.protocols import Context, Inputs, Proposal
from speculative.drafters.stepwise import STEP_OVERHEAD, draft_stepwise


class RandomDrafter(struct.PyTreeNode):
    cost = STEP_OVERHEAD

    def init(self, inputs: Inputs, capacity: int) -> None:
        return None

    def propose(self, state: None, context: Context) -> tuple[Proposal, None]:
        size = context.vocab_size
        picks = jax.vmap(lambda key: jax.random.randint(key, (context.gamma,), 0, size))(
            context.key
        )

        def predict(state: None, i: Array, previous: Array, active: Array) -> tuple[Array, None]:
            # All but flat. The bump gives greedy decoding a random token in place of token 0.
            return 1e-3 * jax.nn.one_hot(picks[:, i], size), state

        return draft_stepwise(context, predict, state)
