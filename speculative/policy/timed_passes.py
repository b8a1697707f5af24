"""Times the models' passes where the kernels allow it, so that the first choice is measured.

XLA would compile a program for each number of tokens, so there only whole loops are timed.
"""

from collections.abc import Iterable

import jax

from speculative.cost_model.passes import ModelTiming
from speculative.decoding.protocols import Drafter
from speculative.models.model import LoadedModel
from speculative.policy import timing_cache

# If a plain step takes less than this share of its timed cost, the machine was busy during the
# timing, and the timings are dropped.
_STALE_SHARE = 0.7


class TimedPasses:
    """`timing` is the target's `ModelTiming`, with the measured passes of every timed model."""

    def __init__(self, target: LoadedModel, drafters: Iterable[Drafter]) -> None:
        nodes = jax.tree.leaves([target, *drafters], lambda node: isinstance(node, LoadedModel))
        can_time = target.backend.skips_unused
        models = [node for node in nodes if can_time and isinstance(node, LoadedModel)]
        self._models = [ModelTiming.of(model) for model in models]  # These hold no weights.
        distinct = {(model.config, model.bits): model for model in reversed(models)}
        timed = {key: timing_cache.timed_passes(model) for key, model in distinct.items()}
        self.timing = ModelTiming.of(target)._replace(timed=timed)

    def observe_plain_step(self, seconds: float, expected: float) -> None:
        """If the timings prove stale, the next process takes them again."""
        while self._models and seconds < _STALE_SHARE * expected:
            timing_cache.forget_passes(self._models.pop())
