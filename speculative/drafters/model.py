"""A smaller model as the drafter."""

import dataclasses
import functools
from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from speculative.cost_model.passes import ModelTiming
from speculative.decoding.costs import DEFAULT_ALPHA
from speculative.decoding.protocols import Context, Inputs, Model, Proposal
from speculative.drafters.config import (
    DraftConfig,
    DraftEstimate,
    Fingerprints,
    Load,
    costs_against,
    other_vocabulary,
    shared_model,
)
from speculative.drafters.draft_cache import DraftCache
from speculative.drafters.stepwise import Chain, draft_stepwise, wants_first
from speculative.drafters.tree import grow_tree
from speculative.errors import Error
from speculative.loading import sharding
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from speculative.loading.target import Target
from speculative.models.model import LoadedModel

# After a fully accepted block, a draft has up to three tokens left to read: its own last token, the
# target's, and in a cascade the middle model's.
_MAX_LAG = 3


class ModelDrafter(struct.PyTreeNode):
    """Proposes a model's own next tokens: a chain, or a tree where one is asked for."""

    model: Model
    cost: float = struct.field(pytree_node=False, default=0.1)
    # A copy of the target works on the target's cache, so it has no prefill and never lags.
    shares_cache: bool = struct.field(pytree_node=False, default=False)
    sharpness: float = struct.field(pytree_node=False, default=1.0)  # See `Context.draw`.
    max_lag: int = struct.field(pytree_node=False, default=_MAX_LAG)

    @property
    def lag(self) -> int:
        """The most committed tokens that a block's first pass reads."""
        return 1 if self.shares_cache else self.max_lag

    def init(self, inputs: Inputs, capacity: int) -> DraftCache | None:
        return None if self.shares_cache else DraftCache.begin(self.model, inputs, capacity)

    def propose(
        self, state: DraftCache | None, context: Context
    ) -> tuple[Proposal, DraftCache | None]:
        if context.nodes:
            lag = self.lag if self.shares_cache else context.gamma + 1  # No branch is kept.
            context, cached = self.begin_block(state, context, lag)
            return self.end_block(*grow_tree(self.model, cached, context, lag, self.sharpness))
        context, cached = self.begin_block(state, context, self.lag)

        def predict(cached: DraftCache, chain: Chain, active: Array) -> tuple[Array, DraftCache]:
            end = context.length + chain.count
            cached = cached.with_tokens(end - 1, chain.last(context)[:, None], active)
            logits, cached = cached.forward(self.model, end, active, self.lag, last_only=True)
            return logits[:, 0], cached

        return self.end_block(*draft_stepwise(context, predict, cached, self.sharpness))

    def begin_block(
        self, state: DraftCache | None, context: Context, lag: int
    ) -> tuple[Context, DraftCache]:
        """Brings the cache up to date, and limits the block to the positions that the model has."""
        positions_left = self.model.max_positions - context.length + 1
        context = dataclasses.replace(context, limit=jnp.clip(positions_left, 0, context.limit))
        if state is None:
            return context, DraftCache(context.target_cache, context.tokens, context.length - 1)
        return context, state.resume(self.model, context, wants_first(context), lag)

    def end_block(self, draft: Proposal, cached: DraftCache) -> tuple[Proposal, DraftCache | None]:
        if self.shares_cache:
            return draft.replace(target_cache=cached.cache), None
        return draft, cached


@dataclasses.dataclass(frozen=True)
class ModelDraftConfig(DraftConfig):
    """A name that no other drafter claims is taken for a checkpoint."""

    name: str
    checkpoint: Checkpoint
    target_name: str
    num_shared_ids: int | None  # See `Checkpoint.shared_ids`.
    alpha: float | None = None  # This is set if α was measured for this very draft.

    @classmethod
    def parse(cls, name: str, target: Target | None) -> Self:
        if target and target.tokenizer:
            target.tokenizer.wait()  # So that two threads do not import the hub's client at once.
        return cls.of(name, open_checkpoint(name), target)

    @classmethod
    def of(cls, name: str, checkpoint: Checkpoint, target: Target | None) -> Self:
        tokenizer = target.tokenizer if target else None
        draft_tokenizer = checkpoint.tokenizer if tokenizer else None
        if (
            target
            and tokenizer
            and draft_tokenizer
            and not draft_tokenizer.can_draft_for(tokenizer)
        ):
            raise other_vocabulary(name, target)
        target_name = target.checkpoint.name if target else "of T5X"
        return cls(name, checkpoint, target_name, checkpoint.shared_ids(tokenizer))

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        return () if self.checkpoint.name == self.target_name else (self.checkpoint,)

    def fingerprints(self) -> Fingerprints:
        own = self.checkpoint
        return {self.name: own.fingerprints(own.tokenizer)} if self.checkpoints else {}

    @property
    def beam_draft(self) -> Self:
        return self

    def timing(self, target: ModelTiming) -> ModelTiming:
        if not self.checkpoints:
            return target
        config = self.checkpoint.config
        if config.has_encoder != target.config.has_encoder:
            raise Error(
                f"Only one of the draft {self.name} and the target {self.target_name} has an "
                "encoder; choose a draft of the target's family."
            )
        backend = sharding.draft_backend(config, target.backend)
        bits = backend.draft_bits or target.bits
        return target._replace(config=config, backend=backend, bits=bits, output_bits=None)

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        draft_timing = self.timing(target)
        size = sharding.bytes_per_device(
            draft_timing.config, draft_timing.backend, draft_timing.bits
        ) * len(self.checkpoints)
        known = {public.name: public.alpha for public in target.config.siblings()}
        guess = known.get(self.checkpoint.name) or DEFAULT_ALPHA
        alpha = guess if self.alpha is None else self.alpha
        return DraftEstimate(
            costs_against(target, draft_timing.decoding, alpha), draft_timing.prefill, bytes=size
        )

    def read(self, checkpoint: Checkpoint, target: ModelTiming, load: Load) -> LoadedModel:
        backend = self.timing(target).backend
        model = load(checkpoint, backend, backend.draft_bits)
        return model.truncate_vocab(self.num_shared_ids)

    def build(self, target: LoadedModel, load: Load) -> ModelDrafter:
        read = functools.partial(self.read, self.checkpoint, ModelTiming.of(target), load)
        model = shared_model(target, self.name, read) if self.checkpoints else target
        return ModelDrafter(model, self.estimate(ModelTiming.of(target)).costs.c)
