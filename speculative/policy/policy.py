"""A target's drafts: the strategies that they allow, a first guess at the best, and its decoder."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from speculative.cost_model.passes import ModelTiming, UnknownTiming
from speculative.decoding.beam_loop import BeamDecoder
from speculative.decoding.beams import Scorer, T5xScorer, TransformersScorer
from speculative.decoding.checks import refreshed
from speculative.decoding.costs import GAMMAS
from speculative.decoding.loop import AnyDecoder, Decoder
from speculative.decoding.protocols import Drafter
from speculative.decoding.rules import Rules
from speculative.drafters.config import DraftConfig, DraftEstimate, Load, costs_against
from speculative.drafters.external import ExternalDraftConfig
from speculative.drafters.model import ModelDrafter
from speculative.errors import Error, logger
from speculative.loading.checkpoint import Checkpoint
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.policy import timing_cache
from speculative.policy.strategies import (
    MIN_SPEEDUP,
    PLAIN,
    Strategy,
    Workload,
    best_beam_tree,
    expected_speedup,
    typical_output,
)

_MIN_BEAM_SPEEDUP = 1.1  # The least expected gain for a default draft. Beams' estimates are coarse.
_OPTIMISTIC_ALPHA = 0.95  # A draft that the user named is left out only if it loses even at this α.
_TREE_DEPTH = 7


class Policy:
    """A fixed γ gets the first of `drafts`. `is_default` says that the user named none of them.

    With `timed`, costs come from passes that were timed, where the kernels allow that. Timings are
    kept under `target_name`.
    """

    def __init__(
        self,
        target: Any,
        drafts: Sequence[DraftConfig] = (),
        is_default: bool = False,
        load: Load = Checkpoint.load,
        target_name: str = "",
    ) -> None:
        self.drafts, self._target, self._is_default = drafts, target, is_default
        self._target_name, is_known = target_name, isinstance(target, LoadedModel)
        self.timing: Any = ModelTiming.of(target) if is_known else UnknownTiming()
        configs = [*drafts, *(draft.beam_draft for draft in drafts if draft.beam_draft)]
        self._configs = {config.name: config for config in configs}
        self._guessed_estimates = self._estimates_for(self.timing)
        # `shared_model` holds a draft's model only while the unreplicated drafter lives.
        self._built = {name: config.build(target, load) for name, config in self._configs.items()}
        partitioner = target.backend.partitioner if is_known else None
        self._drafters = partitioner.replicate(self._built) if partitioner else self._built
        self._has_own_drafter = any(isinstance(draft, ExternalDraftConfig) for draft in drafts)
        self._has_said_plain = False

    @property
    def target(self) -> Any:
        """It cannot be replaced, since the drafters were built from it."""
        return self._target

    @property
    def drafter(self) -> Drafter | None:
        return self._drafters[self.drafts[0].name] if self.drafts else None

    def estimates(self, timed: bool = False) -> dict[str, DraftEstimate]:
        """By the draft's name, with "none" for plain decoding."""
        return self._timed_estimates if timed else self._guessed_estimates

    def guessed_decoder(self, options: Options, rules: Rules, rows: int) -> AnyDecoder:
        """For a loop inside another program, which no host can time or revise."""
        plain = self.plain_decoder_if_large(options, rules, rows)
        return plain or self.decoder(
            self.first_guess(options, Workload(rows, rows)), options, rules
        )

    def plain_decoder_if_large(
        self, options: Options, rules: Rules, size: int
    ) -> AnyDecoder | None:
        """For a batch that begins too large for the target's decoding kernels, and so for a draft.

        It never drafts, since its other kernels would round a draft's passes differently.
        """
        if not isinstance(self._target, LoadedModel):
            return None
        rows = size * options.num_beams
        backend = self._target.backend.for_batch(rows)
        if backend is self._target.backend:
            return None
        if self.drafts and options.gamma != 0:
            self.say_plain(_too_slow(self.drafts[0].name, rows))
        decoder: Any = self.decoder(PLAIN, dataclasses.replace(options, gamma=0), rules)
        return decoder.replace(target=self._target.on(backend))

    def first_guess(self, options: Options, work: Workload, timed: bool = False) -> Strategy:
        if options.num_beams > 1:
            return self.first_beam_tree(options, work, timed)
        if not self.drafts or options.gamma == 0:
            return PLAIN
        first, nodes = self.drafts[0], options.draft_nodes or 0
        if options.gamma != "auto":
            return Strategy(first.name, int(options.gamma), nodes)
        if nodes:
            return _tree(first, nodes)

        output = min(work.limit, typical_output(work.input_tokens))

        def speedup(draft: DraftConfig) -> float:
            estimate = self.estimates(timed)[draft.name]
            if not self._is_default:
                estimate = DraftEstimate(estimate.costs.replace(alpha=_OPTIMISTIC_ALPHA))
            return expected_speedup(estimate, work.size, work.input_tokens, output)

        best = max(self.drafts, key=speedup)
        if speedup(best) < MIN_SPEEDUP:
            return self.say_plain(_too_slow(first.name, work.rows))
        return self._strategies_of(best, options, work.size, timed)[0]

    def first_beam_tree(self, options: Options, work: Workload, timed: bool = False) -> Strategy:
        if not self.drafts or options.gamma == 0:
            return PLAIN
        trees, beams = self._beam_trees(options, work.size, timed), options.num_beams
        if not trees and (self._is_default or options.inherited.has_beams):
            return self.say_plain("beam search needs a model as its draft")
        if not trees:
            raise Error(
                "This draft cannot draft for beam search; with num_beams, use a model, self or a "
                "ModelDrafter as the draft, or none."
            )
        seconds, tree = min(trees)
        speedup = self.estimates(timed)[tree.draft].costs.target(work.size * beams) / seconds
        is_asked_for = options.gamma != "auto" or options.draft_beams
        if is_asked_for or speedup >= (_MIN_BEAM_SPEEDUP if self._is_default else 1):
            return tree
        return self.say_plain(_too_slow(tree.draft, work.rows * beams))

    def strategies(self, options: Options, size: int) -> list[Strategy]:
        """All that are worth timing for a batch of that size."""
        if options.num_beams > 1:
            return [PLAIN, *(tree for _, tree in self._beam_trees(options, size, timed=True))]
        each = (self._strategies_of(draft, options, size, timed=True) for draft in self.drafts)
        return [PLAIN, *(strategy for strategies in each for strategy in strategies)]

    def decoder(
        self, strategy: Strategy, options: Options, rules: Rules, timed: bool = False
    ) -> AnyDecoder:
        if options.num_beams > 1:
            return self.beam_search(strategy, options, rules)
        name, gamma, width = strategy
        target, drafter = self._target, refreshed(self._drafters.get(name))
        if options.gamma != 0 and isinstance(target, LoadedModel):
            target = target.keeping_states_for(self._drafters.values())
        costs = self.estimates(timed)[name].costs if gamma and options.gamma == "auto" else None
        if drafter is not None and timed:
            drafter = self._configs[name].paced(drafter, self._timed)
        return Decoder(target, drafter, rules, gamma, width, costs, options.samples)

    def beam_search(self, strategy: Strategy, options: Options, rules: Rules) -> BeamDecoder:
        beams, penalty = options.num_beams, np.float32(options.length_penalty)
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

    def forget_passes(self) -> None:
        """The next process times them again."""
        while self._timed_models:
            timing_cache.forget_passes(self._timed_models.pop())

    def say_plain(self, reason: str) -> Strategy:
        if not self._has_said_plain:
            self._has_said_plain = True
            logger.info("Drafting is off: %s.", reason)
        return PLAIN

    @functools.cached_property
    def _timed_models(self) -> list[LoadedModel]:
        """XLA would compile a program for each number of tokens, so there only loops are timed."""
        if not self._target.backend.skips_unused:
            return []
        drafters = [] if self._has_own_drafter else [*self._built.values()]
        found = jax.tree.leaves(drafters, is_leaf=lambda node: isinstance(node, LoadedModel))
        return [self._target, *(node for node in found if isinstance(node, LoadedModel))]

    @functools.cached_property
    def _timed(self) -> ModelTiming:
        models = {(model.config, model.bits): model for model in reversed(self._timed_models)}
        return self.timing._replace(
            timed={k: timing_cache.timed_passes(m) for k, m in models.items()}
        )

    @functools.cached_property
    def _timed_estimates(self) -> dict[str, DraftEstimate]:
        return self._estimates_for(self._timed)

    def _estimates_for(self, timing: Any) -> dict[str, DraftEstimate]:
        drafts = {name: config.estimate(timing) for name, config in self._configs.items()}
        return drafts | {PLAIN.draft: DraftEstimate(costs_against(timing, 0.0))}

    def _strategies_of(
        self, draft: DraftConfig, options: Options, size: int, timed: bool
    ) -> list[Strategy]:
        """The one to start with comes first."""
        costs = self.estimates(timed)[draft.name].costs
        if costs.skips_unused and not (self._is_default or costs.c):
            # Whoever names `copy` expects long copies.
            costs = costs.replace(alpha=_OPTIMISTIC_ALPHA)
        first = costs.first_gamma(size)
        # Where unused slots are skipped, the loop's own pacing makes a narrower program needless.
        others = (g for g in GAMMAS if g > first or (g < first and not costs.skips_unused))
        chains = [Strategy(draft.name, gamma) for gamma in (first, *others)]
        may_branch = options.draft_nodes is None and options.allows_trees and draft.proposes_trees
        nodes = self.timing.tree_nodes(size) if may_branch else 0
        return [_tree(draft, nodes), *chains] if nodes else chains

    def _beam_trees(self, options: Options, size: int, timed: bool) -> list[tuple[float, Strategy]]:
        names = dict.fromkeys(draft.beam_draft.name for draft in self.drafts if draft.beam_draft)
        estimates = self.estimates(timed)
        return [best_beam_tree(name, estimates[name].costs, size, options) for name in names]


def _tree(draft: DraftConfig, nodes: int) -> Strategy:
    return Strategy(draft.name, min(_TREE_DEPTH, nodes), nodes)


def _too_slow(draft: str, rows: int) -> str:
    if rows == 1:
        return f"{draft} is expected to cost more than it saves on this device"
    return f"{rows} rows at once keep this device busy, so {draft} would save no time"
