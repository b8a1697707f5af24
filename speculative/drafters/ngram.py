"""Unigram and bigram drafters, over counts from `ngram_table`."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from speculative.cost_model.passes import ModelTiming
from speculative.decoding.protocols import Context, Inputs, Proposal
from speculative.drafters.config import (
    DraftConfig,
    DraftEstimate,
    Fingerprints,
    Load,
    costs_against,
    other_vocabulary,
)
from speculative.drafters.ngram_table import NgramTable
from speculative.drafters.stepwise import STEP_OVERHEAD, Chain, draft_stepwise
from speculative.errors import Error
from speculative.loading.target import Target
from speculative.models.model import LoadedModel


class NgramDrafter(struct.PyTreeNode):
    """Follows the bigram counts of the last token, and the unigram counts where it has none."""

    unigram_logits: Float[Array, " vocab"]
    starts: Int[Array, " vocab+1"]  # Token t's pairs are starts[t] to starts[t + 1].
    successors: Int[Array, " pairs"]
    pair_logits: Float[Array, " pairs"]
    max_successors: int = struct.field(pytree_node=False)

    cost = STEP_OVERHEAD

    @classmethod
    def from_table(cls, table: NgramTable) -> Self:
        starts = np.searchsorted(table.pairs[:, 0], np.arange(len(table.unigrams) + 1))
        return cls(
            jnp.log(jnp.asarray(table.unigrams, jnp.float32)),
            jnp.asarray(starts, jnp.int32),
            jnp.asarray(table.pairs[:, 1], jnp.int32),
            jnp.log(jnp.asarray(table.pair_counts, jnp.float32)),
            max_successors=int(np.diff(starts).max()),
        )

    def logits(self, previous: Int[Array, ""]) -> Float[Array, " vocab"]:
        if not self.max_successors:
            return self.unigram_logits
        size = len(self.unigram_logits)
        first, end = self.starts[jnp.minimum(previous + jnp.arange(2), size)]
        pairs = first + jnp.arange(self.max_successors)
        successors = jnp.where(pairs < end, self.successors[pairs], size)
        logits = jnp.full(size, -jnp.inf).at[successors].set(self.pair_logits[pairs], mode="drop")
        return jnp.where(first < end, logits, self.unigram_logits)

    def init(self, inputs: Inputs, capacity: int) -> None:
        return None

    def propose(self, state: None, context: Context) -> tuple[Proposal, None]:
        def predict(state: None, chain: Chain, active: Array) -> tuple[Array, None]:
            return jax.vmap(self.logits)(chain.last(context)), state

        return draft_stepwise(context, predict, state, is_cheap=True)


@dataclasses.dataclass(frozen=True)
class NgramDraftConfig(DraftConfig):
    """A draft that is named by the path of a file that `speculative ngram` wrote."""

    name: str
    table: NgramTable

    @classmethod
    def parse(cls, name: str, target: Target | None) -> Self | None:
        if os.path.isfile(path := os.path.expanduser(name)):
            table = NgramTable.load(Path(path))
            if target and target.tokenizer and not target.tokenizer.accepts(table.vocabulary):
                raise other_vocabulary(name, target)
            return cls(name, table)
        if name in ("unigram", "bigram") or name.endswith((".npz", ".ngram")):
            raise Error(f"There is no n-gram file {name}; make one with `speculative ngram`.")
        return None

    def fingerprints(self) -> Fingerprints:
        content = Path(self.name).expanduser().read_bytes()
        return {self.name: {"counts": hashlib.sha256(content).hexdigest()}}

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        return DraftEstimate(costs_against(target, STEP_OVERHEAD))

    def build(self, target: LoadedModel, load: Load) -> NgramDrafter:
        return NgramDrafter.from_table(self.table)
