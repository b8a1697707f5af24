"""From names to pipelines, with the cheap checks first."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from speculative import options
from speculative.decoding.protocols import Drafter
from speculative.drafters import default
from speculative.drafters.built import Draft
from speculative.drafters.external import ExternalRecipe
from speculative.drafters.recipe import Recipe, Workshop
from speculative.drafters.registry import open_draft
from speculative.engine import placement
from speculative.engine.engine import Engine
from speculative.engine.placement import Devices
from speculative.kernels import Backend
from speculative.models import sharding
from speculative.models.stored import StoredModel
from speculative.models.timing import Timing
from speculative.pipeline import Pipeline
from speculative.target import Name, Target, as_name
from speculative.text import Tokenizer

DraftChoice = Name | Drafter | None


def load_pipeline(target: Target, draft: DraftChoice = "auto", **keywords: Any) -> Pipeline:
    return next(load_pipelines(target, [draft], **keywords))


def load_pipelines(target: Target, drafts: Sequence[DraftChoice], **how: Any) -> Iterator[Pipeline]:
    """A pipeline for each draft, all sharing one copy of the target."""
    options.check_placement(**how)
    stored, tokenizer = target
    named = [open_named(draft, stored.name, tokenizer) for draft in drafts]
    models = {model.name: model for recipes in named for r in recipes or () for model in r.models}
    devices = Devices.of_this_job()
    configs = [model.config for model in models.values()]
    backend = placement.choose(stored.config, configs, devices, **how)
    _check_families(named, stored, backend)
    placement.require_room(stored, configs, backend, devices)
    for model in models.values():
        model.fetch()
    workshop = Workshop(stored.load(backend), lambda model, *how: model.load(*how))
    if tokenizer is not None:
        tokenizer.wait()
    for recipes in named:
        yield _assemble(target, workshop, recipes)


def redraft(pipeline: Pipeline, draft: DraftChoice) -> Pipeline:
    recipes = open_named(draft, pipeline.target.stored.name, pipeline.tokenizer)
    return _assemble(pipeline.target, pipeline.workshop.keeping(recipes or ()), recipes)


def load_candidates(target: Target, drafts: Sequence[str], **keywords: Any) -> Iterator[Pipeline]:
    """As `load_pipelines`, but `auto` gives a pipeline for each draft that it chooses among."""
    named = [draft for draft in drafts if draft != "auto"]
    pipelines = load_pipelines(target, ["none", *named], **keywords)
    plain = next(pipelines)
    yield from pipelines
    if "auto" in drafts:
        sibling = default.open_sibling(*target, fetch=True)
        for recipe in default.candidates(plain.workshop.timing, sibling, placement.free_bytes()):
            if recipe.name not in named:
                yield Pipeline(target, plain.workshop, [recipe])


def outline(
    devices: Devices, stored: StoredModel, draft: DraftChoice = "auto", **how: Any
) -> Engine:
    """An engine with shapes for weights. It can be compiled for, but not run."""
    options.check_placement(**how)
    recipes = named = open_named(draft, stored.name, None)
    configs = [model.config for recipe in named or () for model in recipe.models]
    backend = placement.choose(stored.config, configs, devices, **how)
    workshop = Workshop(stored.abstract(backend), lambda model, *how: model.abstract(*how))
    if recipes is None:
        sibling = default.open_sibling(stored, None, fetch=False)
        free = devices.memory - sharding.bytes_per_device(stored.config, backend)
        recipes = default.default_drafts(workshop.timing, sibling, free)
    drafts = [Draft.build(recipe, workshop) for recipe in recipes]
    return Engine(workshop.target, drafts, draft_is_default=named is None)


def open_named(draft: DraftChoice, target: str, tokenizer: Tokenizer | None) -> list[Recipe] | None:
    """One recipe or none. None itself stands for `auto`, which is settled after loading."""
    if draft is not None and not isinstance(draft, str | os.PathLike):
        return [ExternalRecipe(draft)]
    name = "none" if draft is None else as_name("draft", draft)
    if name == "auto":
        return None
    return [] if name == "none" else [open_draft(name, target, tokenizer)]


def _check_families(
    named: Sequence[list[Recipe] | None], stored: StoredModel, backend: Backend
) -> None:
    """A recipe that does not suit the target says so when it is costed."""
    for recipes in named:
        for recipe in recipes or ():
            recipe.estimate(Timing(stored.config, backend, bits=32))


def _assemble(target: Target, workshop: Workshop, recipes: list[Recipe] | None) -> Pipeline:
    if recipes is not None:
        return Pipeline(target, workshop, recipes)
    timing, free = workshop.timing, placement.free_bytes()
    sibling = default.open_sibling(*target, fetch=True)
    recipes = default.default_drafts(timing, sibling, free)
    return Pipeline(target, workshop, recipes, draft_is_default=True)
