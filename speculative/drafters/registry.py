"""Parses `--draft`. A new drafter is a file beside this one, and a line in `DRAFT_CONFIGS`."""

import os

from speculative.decoding.protocols import Drafter
from speculative.drafters.cascade import CascadeDraftConfig
from speculative.drafters.config import DraftConfig
from speculative.drafters.copy import CopyDraftConfig, CopyOrDraftConfig
from speculative.drafters.distilled import DistilledDraftConfig
from speculative.drafters.external import ExternalDraftConfig
from speculative.drafters.model import ModelDraftConfig
from speculative.drafters.ngram import NgramDraftConfig
from speculative.drafters.published.config import PublishedHeadConfig
from speculative.drafters.quantized import SelfDraftConfig
from speculative.drafters.random import RandomDraftConfig
from speculative.errors import Error
from speculative.loading.head_formats import IsDraftHead
from speculative.loading.names import pinned
from speculative.loading.target import Name, Target, as_name

Draft = Name | Drafter | DraftConfig | None  # What `load` takes, or its config.

# A name goes to the first class whose `parse` accepts it.
DRAFT_CONFIGS: tuple[type[DraftConfig], ...] = (
    CopyDraftConfig,
    RandomDraftConfig,
    SelfDraftConfig,
    NgramDraftConfig,
    DistilledDraftConfig,
    ModelDraftConfig,
)


_WORDS = ("auto", "none", CopyDraftConfig.name, RandomDraftConfig.name, SelfDraftConfig.name)


def draft_configs(draft: Draft, target: Target | None) -> list[DraftConfig] | None:
    """A list of one config, an empty list for plain decoding, or None for `auto`."""
    if isinstance(draft, DraftConfig):
        return [draft]
    if draft is not None and not isinstance(draft, str | os.PathLike):
        return [ExternalDraftConfig(draft)]
    name = "none" if draft is None else as_name("draft", draft)
    if name == "auto":
        return None
    return [] if name == "none" else [parse_draft(name, target)]


def parse_draft(name: str, target: Target | None) -> DraftConfig:
    if other := _before_copy(name):
        return CopyOrDraftConfig(parse_draft(other, target))
    if levels := _cascade_levels(name):
        inner, middle = (parse_draft(level, target) for level in levels)
        if not isinstance(middle, ModelDraftConfig | SelfDraftConfig) or not middle.beam_draft:
            raise Error(f"draft is {name!r}; put a model or self last, and the cheapest first.")
        if inner.shares_cache:
            raise Error(f"draft is {name!r}; self drafts only for the target, so put it last.")
        return CascadeDraftConfig(inner, middle)
    try:
        return next(filter(None, (kind.parse(name, target) for kind in DRAFT_CONFIGS)))
    except IsDraftHead as head:  # Only its config.json tells it from a model.
        return PublishedHeadConfig.of_head(name, head, target)


def pinned_draft(draft: Draft) -> Draft:
    """The draft's name with absolute paths and explicit steps, for resuming. It opens no model."""
    if not isinstance(draft, str) or draft in _WORDS:
        return draft
    if other := _before_copy(draft):
        return f"{pinned_draft(other)}+copy"
    if levels := _cascade_levels(draft):
        return ",".join(str(pinned_draft(level)) for level in levels)
    return pinned(draft)


def _before_copy(name: str) -> str | None:
    """The OTHER of `OTHER+copy`."""
    if (other := name.removesuffix("+copy")) == name:
        return None
    if other in ("", "auto", "none", "copy") or other.endswith("+copy"):
        raise Error(f"draft is {name!r}; put a model or an n-gram file before +copy.")
    return other


def _cascade_levels(name: str) -> list[str]:
    """The inner and the middle drafter of `A,B`, or nothing for another name."""
    if "," not in name or os.path.exists(os.path.expanduser(name)):
        return []
    if {"", "auto", "none"} & {part.strip() for part in name.split(",")}:
        raise Error(f"draft is {name!r}; name a drafter on each side of a comma.")
    return [part.strip() for part in name.rsplit(",", 1)]
