"""A user's own drafter, given as an object."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, PyTree

from speculative.cost_model.passes import ModelTiming
from speculative.decoding import checks
from speculative.decoding.protocols import (
    Context,
    Drafter,
    Inputs,
    Proposal,
    block_cost_of,
    cost_of,
    needs_states,
    state_layers,
)
from speculative.drafters.cascade import Cascade
from speculative.drafters.config import DraftConfig, DraftEstimate, Load, costs_against
from speculative.drafters.model import ModelDrafter
from speculative.errors import Error
from speculative.models.model import LoadedModel
from speculative.options.validation import require


class CheckedDrafter(struct.PyTreeNode):
    """Lets a plain object cross `jax.jit`, and names what is wrong with a faulty one."""

    drafter: Drafter

    @classmethod
    def adopt(cls, drafter: Drafter) -> Self:
        checks.require_instance("draft", drafter)
        if not all(callable(getattr(drafter, name, None)) for name in ("init", "propose")):
            raise Error(
                f"draft is a {type(drafter).__name__}; give a name, a ModelDrafter around a model, "
                "or an object with init and propose: init(inputs, capacity) and propose(state, "
                "context)."
            )
        return cls(checks.as_pytree(drafter))

    @property
    def cost(self) -> float:
        return cost_of(self.drafter)

    @property
    def block_cost(self) -> float:
        return block_cost_of(self.drafter)

    @property
    def needs_states(self) -> bool:
        return needs_states(self.drafter)

    @property
    def state_layers(self) -> tuple[int, ...]:
        return state_layers(self.drafter)

    def init(self, inputs: Inputs, capacity: int) -> PyTree:
        state = self.drafter.init(inputs, capacity)
        checks.require_rows("The drafter's init", "its state", state, len(inputs.prefix))
        return state

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, PyTree]:
        answer = self.drafter.propose(state, context)
        who = "The drafter's propose"
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[0], Proposal)):
            raise Error(f"{who} must return (speculative.Proposal(...), state).")
        draft = answer[0]
        batch = len(context.length)
        given = checks.shape_of(draft.tokens)
        width = given[1] if len(given) == 2 else context.gamma
        shapes = {"count": (batch,), "q": (batch, width, context.vocab_size)}
        shapes |= dict.fromkeys(("tokens", "confidence", "parents"), (batch, width))
        for name, shape in shapes.items():
            if (array := getattr(draft, name)) is not None:
                checks.require_shape(who, f"Proposal.{name}", array, shape)
        checks.require_alike(who, "state", answer[1], state)
        if draft.parents is None and width != context.gamma:
            return _with_width(draft, context.gamma), answer[1]
        return answer


def _with_width(chain: Proposal, width: int) -> Proposal:
    """Cuts or pads a chain. The cut does not depend on its tokens, so sampling stays exact."""
    kept = min(width, chain.tokens.shape[1])

    def fit(array: Array) -> Array:
        return jnp.pad(array[:, :kept], [(0, 0), (0, width - kept), *[(0, 0)] * (array.ndim - 2)])

    tokens, q, confidence = jax.tree.map(fit, (chain.tokens, chain.q, chain.confidence))
    count = jnp.minimum(chain.count, kept)
    return chain.replace(tokens=tokens, count=count, q=q, confidence=confidence)


def adopt(drafter: Drafter) -> Drafter:
    """Wraps the user's own parts of the drafter in shape checks."""
    if type(drafter) is Cascade:
        return drafter.replace(inner=adopt(drafter.inner), middle=adopt(drafter.middle))
    if type(drafter) is not ModelDrafter:
        return CheckedDrafter.adopt(drafter)
    if isinstance(drafter.model, LoadedModel):
        return drafter
    return drafter.replace(model=checks.CheckedModel.adopt(drafter.model))


class ExternalDraftConfig(DraftConfig):
    def __init__(self, drafter: Drafter) -> None:
        self.name = type(drafter).__name__
        self._drafter = adopt(drafter)
        for name in ("cost", "block_cost"):
            share = np.asarray(value := getattr(drafter, name, 0))
            is_valid = share.dtype.kind in "iuf" and not share.ndim and 0 <= share < np.inf
            require(f"The drafter's {name}", value, bool(is_valid), "a number from 0 up")

    @property
    def beam_draft(self) -> Self | None:
        return self if isinstance(self._drafter, ModelDrafter) else None

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        block = block_cost_of(self._drafter)
        return DraftEstimate(costs_against(target, cost_of(self._drafter), block=block))

    def build(self, target: LoadedModel, load: Load) -> Drafter:
        return self._drafter
