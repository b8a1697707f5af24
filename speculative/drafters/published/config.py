"""A published head as `--draft`."""

import dataclasses
import os
import re
from pathlib import PurePath
from typing import Self

from speculative import kernels
from speculative.cost_model.passes import ModelTiming
from speculative.decoding.protocols import Drafter
from speculative.drafters.config import DraftEstimate, Load
from speculative.drafters.model import ModelDraftConfig
from speculative.drafters.published.checkpoint import PublishedHeadCheckpoint
from speculative.drafters.published.network import HeadConfig
from speculative.errors import Error, excerpt, logger
from speculative.loading import hosts, names
from speculative.loading.head_formats import IsDraftHead
from speculative.loading.target import Target
from speculative.models.model import LoadedModel
from speculative.models.parameters import OUTPUT


class PublishedHeadConfig(ModelDraftConfig):
    checkpoint: PublishedHeadCheckpoint

    @classmethod
    def of_head(cls, name: str, head: IsDraftHead, target: Target | None) -> Self:
        if target is None:
            raise Error(f"The draft {name} is a head, which cannot run in T5X; name a model.")
        model = target.checkpoint
        checkpoint = hosts.on_every_host(
            lambda: PublishedHeadCheckpoint(head.files, head.kind, model)
        )
        names.require_same_on_all_hosts(name, checkpoint)
        config = cls.of(name, checkpoint, target)
        if checkpoint.trained_for and not _is_same_model(checkpoint.trained_for, model.name):
            logger.warning(
                "The head %s was trained for %s, and not for %s. The output is still exact, but "
                "may come more slowly.",
                name, excerpt(checkpoint.trained_for), model.name,
            )  # fmt: skip
        return config

    @property
    def beam_draft(self) -> None:  # type: ignore[override]
        return None

    @property
    def proposes_trees(self) -> bool:
        return True

    def timing(self, target: ModelTiming) -> ModelTiming:
        """On a mesh, a whole output matrix is split as the target's is, since it may be that."""
        own = super().timing(target)
        partitioner = own.backend.partitioner
        if not (partitioner and target.backend.partitioner) or own.config.shortlist:
            return own
        split = partitioner.split | (target.backend.partitioner.split & {"vocab"})
        partitioner = dataclasses.replace(partitioner, split=split)
        return own._replace(backend=dataclasses.replace(own.backend, partitioner=partitioner))

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        costs = self.checkpoint.config.costs(self.timing(target), target)
        return super().estimate(target)._replace(costs=costs)

    def build(self, target: LoadedModel, load: Load) -> Drafter:  # type: ignore[override]
        timing = ModelTiming.of(target)
        backend = self.timing(timing).backend
        model = load(self.checkpoint, backend, backend.draft_bits)
        config = model.config
        assert isinstance(config, HeadConfig)
        lent = {name: target.params[name] for name in config.borrowed}
        if OUTPUT in lent:  # An adapter may have added tokens to the target.
            lent[OUTPUT] = kernels.first_columns(lent[OUTPUT], config.vocab_size)
            if backend.draft_bits:
                lent[OUTPUT] = kernels.quantize(lent[OUTPUT], backend.draft_bits)
        model = dataclasses.replace(model, params={**model.params, **lent})
        return config.drafter(model, self.estimate(timing).costs)


def _is_same_model(named: str, target: str) -> bool:
    """By the last part of the name, which a copy under another owner or in a folder keeps."""
    parts = re.split("/|--", os.path.abspath(target).lower())  # The hub's cache joins with "--".
    return PurePath(named).name.lower() in parts
