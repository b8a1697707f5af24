"""A folder that `speculative distill` wrote, as a draft."""

import dataclasses
import hashlib

from speculative.cost_model.passes import ModelTiming
from speculative.drafters.config import DraftConfig, Fingerprints, Load
from speculative.drafters.head import HeadDrafter
from speculative.drafters.model import ModelDraftConfig
from speculative.errors import Error, logger
from speculative.loading.distilled import DraftManifest, HeadCheckpoint, SiblingCheckpoint
from speculative.loading.target import Target
from speculative.models.model import LoadedModel


class DistilledDraftConfig(ModelDraftConfig):
    """A distilled sibling model. For a head, `parse` gives a `HeadDraftConfig`."""

    @classmethod
    def parse(cls, name: str, target: Target | None) -> DraftConfig | None:  # type: ignore[override]
        if (manifest := DraftManifest.read(name)) is None:
            return None
        config: ModelDraftConfig
        if manifest.student == "sibling":
            config = cls.of(name, SiblingCheckpoint(name, manifest), target)
        elif target is None:
            raise Error(f"The draft {name} is a head, which cannot run in T5X; distill a sibling.")
        else:
            checkpoint = HeadCheckpoint(name, manifest, target.checkpoint.config)
            checkpoint.fetch()
            config = HeadDraftConfig.of(name, checkpoint, target)
        if target and target.checkpoint.fingerprint() != manifest.target_fingerprint:
            logger.warning(
                "The draft %s was distilled for another target, %s as it was then. The output is "
                "still exact, but may come more slowly.",
                name, manifest.target,
            )  # fmt: skip
        return dataclasses.replace(config, alpha=manifest.alpha)

    def fingerprints(self) -> Fingerprints:
        assert isinstance(self.checkpoint, SiblingCheckpoint | HeadCheckpoint)
        manifest = self.checkpoint.manifest.to_json()
        return {self.name: {"draft": hashlib.sha256(manifest.encode()).hexdigest()}}


class HeadDraftConfig(DistilledDraftConfig):
    @property
    def beam_draft(self) -> None:  # type: ignore[override]
        return None

    @property
    def proposes_trees(self) -> bool:
        return True

    def build(self, target: LoadedModel, load: Load) -> HeadDrafter:  # type: ignore[override]
        assert isinstance(self.checkpoint, HeadCheckpoint)
        manifest = self.checkpoint.manifest
        timing = ModelTiming.of(target)
        # The target's weights may have corrected its config.
        model = self.read(HeadCheckpoint(self.name, manifest, target.config), timing, load)
        cost = self.estimate(timing).costs.c
        return HeadDrafter(model.params, model.config, model.backend, manifest.state_layers, cost)
