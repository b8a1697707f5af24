"""How a drafter is named, costed and built. A new one subclasses `DraftConfig`."""

import abc
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import jax
import numpy as np

from speculative.cost_model.passes import ModelTiming
from speculative.decoding.costs import DEFAULT_ALPHA, Costs, PassTime
from speculative.decoding.protocols import Drafter
from speculative.errors import Error
from speculative.kernels import Backend
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.target import Target
from speculative.models.model import LoadedModel

# `Checkpoint.load`, or a stand-in that gives shapes or constants in place of device arrays.
Load: TypeAlias = Callable[[Checkpoint, Backend, int | None], LoadedModel]

Fingerprints: TypeAlias = dict[str, dict[str, str | None]]  # By a name, then by part.

# The key is the owner's id, the draft's name and the time its files were saved. An entry lasts as
# long as a drafter uses the model.
_draft_models: weakref.WeakValueDictionary[tuple[int, str, int], LoadedModel]
_draft_models = weakref.WeakValueDictionary()


class DraftEstimate(NamedTuple):
    costs: Costs
    prefill: float = 0.0  # Seconds for each token of an input.
    coverage: float = 1.0  # The share of blocks in which the drafter has a proposal.
    bytes: float = 0.0  # The memory that the draft takes on each device.


class DraftConfig(abc.ABC):
    """A draft that has been checked against its target, and whose weights have not been read."""

    name: str  # As `--draft` would give it.
    shares_cache = False  # Whether the drafter writes to the target's KV cache.

    @classmethod
    def parse(cls, name: str, target: Target | None) -> Self | None:
        """None if the name is not of this kind. By default a kind has one fixed `name`."""
        return cls() if name == cls.name else None

    @abc.abstractmethod
    def estimate(self, target: ModelTiming) -> DraftEstimate: ...

    @abc.abstractmethod
    def build(self, target: LoadedModel, load: Load) -> Drafter: ...

    def with_measured_costs(self, drafter: Drafter, target: ModelTiming) -> Drafter:
        """`build`'s drafter, with these timings for any costs that it holds itself."""
        return drafter

    def fingerprints(self) -> Fingerprints:
        """Digests of the draft's files. A run refuses to resume if they have changed."""
        return {}

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """The models to load beside the target."""
        return ()

    @property
    def beam_draft(self) -> "DraftConfig | None":
        """The part that builds a bare `ModelDrafter`, which beam search needs."""
        return None

    @property
    def proposes_trees(self) -> bool:
        return self.beam_draft is not None

    @property
    def tree_draft(self) -> "DraftConfig":
        """The part that grows a tree. It is the draft itself or its `beam_draft`."""
        return self


def shared_model(
    target: LoadedModel, name: str, make: Callable[[], LoadedModel], of_weights: bool = False
) -> LoadedModel:
    """Drafters of one target load a model that they have in common only once.

    The model outlives an update of the target's weights, unless `of_weights` says that it is made
    from them.
    """
    # The time is part of the key, because a folder that is saved again holds another model.
    files = Path(os.path.expanduser(name)).glob("*")
    saved = max((path.lstat().st_mtime_ns for path in files), default=0)
    owner = target if of_weights else target.backend  # Each `load` makes a back end of its own.
    key = id(owner), name, saved
    if (model := _draft_models.get(key)) is not None:
        return model
    model = make()
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model)):
        _draft_models[key] = model
        weakref.finalize(owner, _draft_models.pop, key, None)  # Its id may be reused.
    return model


def costs_against(
    target: ModelTiming,
    draft: float | PassTime,
    alpha: float = DEFAULT_ALPHA,
    block: float | PassTime = 0.0,
) -> Costs:
    """`draft` is the paper's c, or the time to draft a token in each row. `block` is the same
    for work that is done once for a whole block."""
    step = target.decoding
    padding = None if target.padding is None else np.float32(target.padding)

    def as_time(cost: float | PassTime) -> PassTime:
        return cost if isinstance(cost, PassTime) else PassTime(np.float32(cost) * step.seconds)

    return Costs(step, as_time(draft), padding, alpha, as_time(block) if block else None)


def other_vocabulary(name: str, target: Target) -> Error:
    return Error(
        f"The draft {name} has another tokenizer than the target {target.checkpoint.name}; choose "
        "a draft with the same vocabulary, or self."
    )
