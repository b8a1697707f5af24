"""A smaller model as the drafter."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from speculative.decoding.protocols import Context, Inputs, Model, Proposal
from speculative.drafters.stepwise import draft_stepwise, tokens_at, wants_first

# After a fully accepted block the draft has seen neither its own last token nor the target's.
_USUAL_LAG = 2
_CATCH_UP_WIDTH = 16


class _State(NamedTuple):
    model: Any
    seen: Int[Array, " batch"]  # Positions in the model's cache.


class ModelDrafter(struct.PyTreeNode):
    model: Model
    cost: float = struct.field(pytree_node=False)

    @property
    def tree_model(self) -> Model:
        """What grows the tree in beam search."""
        return self.model

    def init(self, inputs: Inputs, capacity: int) -> _State:
        return _State(self.model.prefill(inputs, capacity), inputs.prefix_length - 1)

    def propose(self, state: _State, context: Context) -> tuple[Proposal, _State]:
        room = self.model.max_positions - context.length + 1
        context = dataclasses.replace(context, limit=jnp.clip(room, 0, context.limit))
        # All but the last committed token were drafted, if the cache reaches that far.
        state = state._replace(seen=jnp.minimum(state.seen, context.length - 1))
        state = self._catch_up(state, context)

        def predict(state: _State, i: Array, previous: Array, active: Array) -> tuple:
            tokens = jnp.where(
                i == 0, tokens_at(context, state.seen, _USUAL_LAG), previous[:, None]
            )
            count = jnp.where(active, context.length + i - state.seen, 0)
            logits, model = self.model.score(state.model, tokens, state.seen, count, last_only=True)
            return logits[:, 0], _State(model, state.seen + count)

        return draft_stepwise(context, predict, state)

    def _catch_up(self, state: _State, context: Context) -> _State:
        """Reads the tokens of blocks in which this drafter had no part."""
        wanted = wants_first(context)

        def is_behind(state: _State) -> Array:
            return (wanted & (context.length - state.seen > _USUAL_LAG)).any()

        def read(state: _State) -> _State:
            count = jnp.where(
                wanted, jnp.minimum(context.length - 1 - state.seen, _CATCH_UP_WIDTH), 0
            )
            tokens = tokens_at(context, state.seen, _CATCH_UP_WIDTH)
            _, model = self.model.score(state.model, tokens, state.seen, count)
            return _State(model, state.seen + count)

        return jax.lax.while_loop(is_behind, read, state)
