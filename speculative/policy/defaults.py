"""Which drafts `--draft auto` loads.

The choice rests on shapes and the device's profile and not on a clock, so it is always the same.
"""

from speculative.cost_model.passes import ModelTiming
from speculative.drafters.cascade import CascadeDraftConfig
from speculative.drafters.config import DraftConfig
from speculative.drafters.copy import CopyDraftConfig, CopyOrDraftConfig
from speculative.drafters.quantized import SelfDraftConfig
from speculative.drafters.registry import parse_draft
from speculative.errors import Error, logger
from speculative.formats.hub import Gated
from speculative.kernels.partitioning import from_first_host
from speculative.loading import hosts
from speculative.loading.target import Target
from speculative.policy.strategies import expected_speedup

# A default draft may take this share of the memory that the target leaves free. The KV caches need
# the rest.
_MEMORY_SHARE = 0.5


def open_sibling(target: Target, fetch: bool = True) -> DraftConfig | None:
    """The small public model with the target's vocabulary, if every host can have it."""
    if (name := target.checkpoint.sibling) is None:
        return None
    try:
        sibling = hosts.on_every_host(lambda: parse_draft(name, target))
        for checkpoint in sibling.checkpoints if fetch else ():
            checkpoint.fetch()
    except Error as error:
        # Only the speed changes, so this is a warning only if the user can mend it.
        log = logger.warning if isinstance(error, Gated) else logger.info
        log("Drafting without %s. %s", name, error)
        return None
    return sibling


def candidates(
    target: ModelTiming, sibling: DraftConfig | None, free_bytes: float
) -> list[DraftConfig]:
    """The default's candidates that fit in memory, the best for a single input first."""
    copy = CopyDraftConfig()
    cheap: list[DraftConfig] = [copy] if sibling is None else [CopyOrDraftConfig(sibling), copy]
    cascade = CascadeDraftConfig(cheap[0], SelfDraftConfig())
    room = max(0, _MEMORY_SHARE * free_bytes)
    fitting = [draft for draft in (cascade, *cheap) if draft.estimate(target).bytes <= room]
    speedups = {draft.name: expected_speedup(draft.estimate(target)) for draft in fitting}
    if cascade.name in speedups:
        speedups[cascade.name] /= target.backend.profile.least_self_gain
    # The first host's figures count, since CPU hosts may differ in their cores.
    speedups = from_first_host(speedups)
    return sorted(fitting, key=lambda draft: -speedups[draft.name])


def default_drafts(
    target: ModelTiming, sibling: DraftConfig | None, free_bytes: float
) -> list[DraftConfig]:
    """The best candidate, and the others that need no further memory."""
    best, *others = candidates(target, sibling, free_bytes)
    loaded = set(best.checkpoints)
    free = (
        d for d in others if set(d.checkpoints) <= loaded and d.shares_cache <= best.shares_cache
    )
    return [best, *free]
