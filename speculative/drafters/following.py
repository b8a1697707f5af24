"""Keeps the drafters that are made of the target in step with its weights."""

import jax

from speculative.decoding.protocols import Drafter
from speculative.drafters.model import ModelDrafter
from speculative.drafters.quantized import SelfDraftConfig
from speculative.models.model import LoadedModel


def following(drafter: Drafter, old: LoadedModel, new: LoadedModel) -> Drafter:
    """A built-in drafter for the target's new weights. Its other parts are shared, not rebuilt."""

    def follow(part: object) -> object:
        if not isinstance(part, ModelDrafter):
            return part
        if part.shares_cache:
            return part.replace(model=SelfDraftConfig().model(new))
        return part.replace(model=new) if part.model is old else part

    return jax.tree.map(follow, drafter, is_leaf=lambda part: isinstance(part, ModelDrafter))
