"""The one owner of a target and its drafters, which makes the decoder for each strategy."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from speculative.cost_model.passes import ModelTiming, UnknownTiming
from speculative.decoding.beam_loop import BeamDecoder
from speculative.decoding.beams import Scorer, T5xScorer, TransformersScorer
from speculative.decoding.checks import refreshed
from speculative.decoding.loop import AnyDecoder, Decoder
from speculative.decoding.protocols import Drafter
from speculative.decoding.rules import Rules
from speculative.drafters.config import DraftConfig, Load
from speculative.drafters.external import ExternalDraftConfig
from speculative.drafters.following import following
from speculative.drafters.model import ModelDrafter
from speculative.errors import logger
from speculative.loading.checkpoint import Checkpoint
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.policy import timing_cache
from speculative.policy.planner import Planner, by_name, too_slow
from speculative.policy.strategies import PLAIN, Strategy, Workload
from speculative.policy.timed_passes import TimedPasses


class _DisabledNotice:
    """Logs once why drafting is off. Planners hold this, so as not to keep the weights alive."""

    def __init__(self) -> None:
        self._has_logged = False

    def __call__(self, reason: str) -> None:
        if not self._has_logged:
            self._has_logged = True
            logger.info("Drafting is off: %s.", reason)


class Policy:
    """Holds the models, and builds decoders. `is_default` means that the user named no draft.

    Timings are kept on disk under `target_name`.
    """

    def __init__(
        self,
        target: Any,
        drafts: Sequence[DraftConfig] = (),
        is_default: bool = False,
        load: Load = Checkpoint.load,
        target_name: str = "",
    ) -> None:
        self.drafts = drafts
        self._target = target
        self._target_name = target_name
        self._is_default = is_default
        self._has_own_drafter = any(isinstance(draft, ExternalDraftConfig) for draft in drafts)
        self.log_drafting_disabled = _DisabledNotice()
        is_known = isinstance(target, LoadedModel)
        # This planner never looks at a clock, so it always chooses alike.
        self.planner = self._planner_for(ModelTiming.of(target) if is_known else UnknownTiming())

        self._configs = by_name(drafts)
        # The unreplicated drafters are kept, since `shared_model` holds a draft's model only while
        # its drafter is alive.
        self._built = {name: config.build(target, load) for name, config in self._configs.items()}
        self._drafters = self._on_mesh(self._built)

    def with_target(self, target: LoadedModel) -> Self:
        """A policy for new weights of the same model. Timings and a user's drafter carry over."""
        other = copy.copy(self)
        vars(other)["_target"] = target
        if not self._has_own_drafter:
            built = {name: following(d, self._target, target) for name, d in self._built.items()}
            vars(other).update(_built=built, _drafters=self._on_mesh(built))
        return other

    @property
    def target(self) -> Any:
        """The target is read-only, since the drafters were built from it."""
        return self._target

    @property
    def drafter(self) -> Drafter | None:
        return self._drafters[self.drafts[0].name] if self.drafts else None

    @functools.cached_property
    def timed_passes(self) -> TimedPasses:
        """A user's own drafter states its cost, so its models are not timed."""
        return TimedPasses(self._target, [] if self._has_own_drafter else self._built.values())

    @functools.cached_property
    def measured_planner(self) -> Planner:
        return self._planner_for(self.timed_passes.timing)

    def guessed_decoder(self, options: Options, rules: Rules, rows: int) -> AnyDecoder:
        """A decoder for a loop inside another program, which the host cannot time or revise."""
        if plain := self.plain_decoder_if_large(options, rules, rows):
            return plain
        strategy = self.planner.first_guess(options, Workload(rows, rows))
        return self.decoder(strategy, options, rules, self.planner)

    def plain_decoder_if_large(
        self, options: Options, rules: Rules, size: int
    ) -> AnyDecoder | None:
        """A plain decoder if the batch starts too large for the target's decoding kernels.

        Such a batch runs on other kernels. It never drafts, since they would round a draft's passes
        differently.
        """
        if not isinstance(self._target, LoadedModel):
            return None
        rows = size * options.num_beams
        backend = self._target.backend.for_batch(rows)
        if backend is self._target.backend:
            return None
        if self.drafts and options.gamma != 0:
            self.log_drafting_disabled(too_slow(self.drafts[0].name, rows))
        decoder: Any = self.decoder(
            PLAIN, dataclasses.replace(options, gamma=0), rules, self.planner
        )
        return decoder.replace(target=self._target.on(backend))

    def decoder(
        self, strategy: Strategy, options: Options, rules: Rules, planner: Planner
    ) -> AnyDecoder:
        """The strategy's decoder. With `gamma="auto"`, drafts stop by the planner's costs."""
        if options.num_beams > 1:
            return self.beam_search(strategy, options, rules)
        name, gamma, width = strategy
        target = self._target
        drafter = refreshed(self._drafters.get(name))
        if options.gamma != 0 and isinstance(target, LoadedModel):
            target = target.keeping_states_for(self._drafters.values())
        costs = planner.costs_of(strategy) if gamma and options.gamma == "auto" else None
        if drafter is not None and planner is not self.planner:
            drafter = self._configs[name].with_measured_costs(drafter, planner.timing)
        return Decoder(target, drafter, rules, gamma, width, costs, options.samples)

    def beam_search(self, strategy: Strategy, options: Options, rules: Rules) -> BeamDecoder:
        beams = options.num_beams
        penalty = np.float32(options.length_penalty)
        scorer: Scorer = T5xScorer(penalty)  # type: ignore[arg-type]
        if options.beam_search == "transformers":
            scorer = TransformersScorer(penalty, options.early_stopping)  # type: ignore[arg-type]
        search = BeamDecoder(self._target, None, rules, scorer, beams, beams, gamma=0)
        if strategy == PLAIN:
            return search
        drafter = refreshed(self._drafters[strategy.draft])
        assert isinstance(drafter, ModelDrafter)
        tree = {"draft_width": strategy.width, "gamma": strategy.gamma}
        return search.replace(draft=drafter.model, shares_cache=drafter.shares_cache, **tree)

    @functools.cached_property
    def trials(self) -> timing_cache.TrialsFile:
        """A user's own drafter may change under the same name, so its timings are not kept."""
        names = None if self._has_own_drafter else [self._target_name, *self._configs]
        return timing_cache.TrialsFile(self._target, names)

    def _on_mesh(self, drafters: dict[str, Drafter]) -> dict[str, Drafter]:
        partitioner = isinstance(self._target, LoadedModel) and self._target.backend.partitioner
        return partitioner.replicate(drafters) if partitioner else drafters

    def _planner_for(self, timing: Any) -> Planner:
        return Planner(self.drafts, self._is_default, timing, self.log_drafting_disabled)
