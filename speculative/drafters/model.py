"""A smaller model as the drafter."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from speculative.decoding.costs import USUAL_ALPHA
from speculative.decoding.protocols import Context, Inputs, Model, Proposal
from speculative.drafters.reading import Reading
from speculative.drafters.recipe import Estimate, Opener, Recipe, Workshop, costs_against
from speculative.drafters.stepwise import Chain, draft_stepwise, wants_first
from speculative.drafters.tree import grow_tree
from speculative.errors import Error
from speculative.models import sharding
from speculative.models.loaded import LoadedModel
from speculative.models.opening import open_model
from speculative.models.stored import StoredModel
from speculative.models.timing import Timing

# After a fully accepted block a draft has read neither its own last token nor the target's, nor,
# in a cascade, the middle model's.
_USUAL_LAG = 3


class ModelDrafter(struct.PyTreeNode):
    """Proposes a model's own next tokens: a chain, or a tree where one is asked for."""

    model: Model
    cost: float = struct.field(pytree_node=False, default=0.1)
    # A copy of the target works on the target's cache, so it has no prefill and never lags.
    shares_cache: bool = struct.field(pytree_node=False, default=False)
    sharpness: float = struct.field(pytree_node=False, default=1.0)  # See `Context.draw`.

    @property
    def lag(self) -> int:
        """The most committed tokens that a block's first pass reads."""
        return 1 if self.shares_cache else _USUAL_LAG

    def init(self, inputs: Inputs, capacity: int) -> Reading | None:
        return None if self.shares_cache else Reading.begin(self.model, inputs, capacity)

    def propose(self, state: Reading | None, context: Context) -> tuple[Proposal, Reading | None]:
        if context.nodes:
            lag = self.lag if self.shares_cache else context.gamma + 1  # No branch is kept.
            context, reading = self.open(state, context, lag)
            return self.close(*grow_tree(self.model, reading, context, lag, self.sharpness))
        context, reading = self.open(state, context, self.lag)

        def predict(reading: Reading, chain: Chain, active: Array) -> tuple[Array, Reading]:
            end = context.length + chain.count
            reading = reading.with_tokens(end - 1, chain.last(context)[:, None], active)
            logits, reading = reading.read(self.model, end, active, self.lag, last_only=True)
            return logits[:, 0], reading

        return self.close(*draft_stepwise(context, predict, reading, self.sharpness))

    def open(self, state: Reading | None, context: Context, lag: int) -> tuple[Context, Reading]:
        """Begins a block, within the model's positions."""
        positions_left = self.model.max_positions - context.length + 1
        context = dataclasses.replace(context, limit=jnp.clip(positions_left, 0, context.limit))
        if state is None:
            return context, Reading(context.target_cache, context.tokens, context.length - 1)
        return context, state.resume(self.model, context, wants_first(context), lag)

    def close(self, draft: Proposal, reading: Reading) -> tuple[Proposal, Reading | None]:
        if self.shares_cache:
            return draft.replace(target_cache=reading.cache), None
        return draft, reading


@dataclasses.dataclass(frozen=True)
class ModelRecipe(Recipe):
    """Any name that means nothing else is a model's."""

    name: str
    stored: StoredModel
    opener: Opener

    @classmethod
    def parse(cls, name: str, opener: Opener) -> Self:
        if target := opener.tokenizer:
            target.wait()  # So that two threads do not import the hub's client at once.
        stored = open_model(name)
        if target and stored.tokenizer and not stored.tokenizer.can_draft_for(target):
            raise other_vocabulary(name, opener)
        return cls(name, stored, opener)

    @property
    def models(self) -> tuple[StoredModel, ...]:
        return () if self.stored.name == self.opener.target else (self.stored,)

    @property
    def lone_model(self) -> Self:
        return self

    def timing(self, target: Timing) -> Timing:
        """The native kernels keep a draft in int8."""
        if not self.models:
            return target
        config = self.stored.config
        if config.has_encoder != target.config.has_encoder:
            raise Error(
                f"Only one of the draft {self.name} and the target {self.opener.target} has an "
                "encoder; choose a draft of the target's family."
            )
        backend = sharding.draft_backend(config, target.backend)
        return Timing(config, backend, 8 if backend.native else target.bits)

    def estimate(self, target: Timing) -> Estimate:
        own = self.timing(target)
        size = sharding.bytes_per_device(own.config, own.backend, own.bits) * len(self.models)
        known = {public.name: public.alpha for public in target.config.siblings()}
        costs = costs_against(target, own.decoding, known.get(self.stored.name) or USUAL_ALPHA)
        return Estimate(costs, own.prefill, bytes=size)

    def build(self, workshop: Workshop) -> ModelDrafter:
        def read() -> LoadedModel:
            backend = self.timing(workshop.timing).backend
            model = workshop.read(self.stored, backend, 8 if backend.native else None)
            return model.shortlisted(self.stored.shared_ids(self.opener.tokenizer))

        model = workshop.model(self.name, read) if self.models else workshop.target
        return ModelDrafter(model, self.estimate(workshop.timing).costs.c)


def other_vocabulary(name: str, opener: Opener) -> Error:
    return Error(
        f"The draft {name} has another tokenizer than the target {opener.target}; choose a draft "
        "with the same vocabulary, or self."
    )
