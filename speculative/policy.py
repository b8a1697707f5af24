"""Decides what drafts and how far: the default's candidates, and each batch's drafter and γ."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from speculative import theory
from speculative.checkpoints.hub import Gated
from speculative.decoding.beam_loop import BeamDecoder
from speculative.decoding.beams import Scorer, T5xScorer, TransformersScorer
from speculative.decoding.checks import refreshed
from speculative.decoding.costs import Costs
from speculative.decoding.loop import UNLIMITED, Decoder, Stepper
from speculative.decoding.protocols import Drafter, needs_states
from speculative.decoding.rules import Rules
from speculative.drafters.cascade import CascadeDraftConfig
from speculative.drafters.config import DraftConfig, DraftEstimate, Load
from speculative.drafters.copy import CopyDraftConfig, CopyOrDraftConfig
from speculative.drafters.model import ModelDrafter
from speculative.drafters.quantized import SelfDraftConfig
from speculative.drafters.registry import parse_draft
from speculative.errors import Error, logger
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.target import Target
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.timing import ModelTiming, UnknownTiming

_USUAL_TOKENS = 32  # In an input, and in its output.
_MEMORY_SHARE = 0.5  # Of what is free beside the target, for a default draft. Caches need the rest.
_MIN_SPEEDUP = 1.05  # That a draft must promise. The estimates are no finer than this.
_MIN_BEAM_SPEEDUP = 1.1  # The same for beams, whose estimates are coarser.
_OPTIMISTIC_ALPHA = 0.95  # A draft that the user named is left out only if it loses even at this α.
_TREE_DEPTH = 7
_TRIAL_BLOCKS = 16  # The evidence on which a running draft is judged.
_FIRST_PAUSE_BLOCKS = 64  # Before a failed draft is tried again. Each further failure doubles it.
_MIN_NARROWING_SPEEDUP = 1.1  # That a smaller γ must promise, to be worth compiling.


def expected_speedup(
    estimate: DraftEstimate, rows: int = 1, input_tokens: float = _USUAL_TOKENS
) -> float:
    """Over plain decoding's steps, with the draft's prefill counted."""
    costs = estimate.costs
    gamma, width = costs.best_gamma(rows), costs.widest_gamma(rows)
    seconds = costs.padded_seconds_per_token(gamma, width, rows, estimate.coverage)
    prefill = estimate.prefill * rows * input_tokens / _USUAL_TOKENS
    return float(costs.target(rows) / (seconds + prefill))


def open_sibling(target: Target, fetch: bool = True) -> DraftConfig | None:
    """The small public model with the target's vocabulary, if there is one and it can be had."""
    if (name := target.checkpoint.sibling) is None:
        return None
    try:
        sibling = parse_draft(name, target)
        for checkpoint in sibling.checkpoints if fetch else ():
            checkpoint.fetch()
    except Error as error:
        # It changes only the speed, so it is routine unless the user can mend it.
        say = logger.warning if isinstance(error, Gated) else logger.info
        say("Drafting without %s. %s", name, error)
        return None
    return sibling


def candidates(
    target: ModelTiming, sibling: DraftConfig | None, free_bytes: float
) -> list[DraftConfig]:
    """The default's candidates that fit in memory, the best for a single input first."""
    copy = CopyDraftConfig()
    cheap: list[DraftConfig] = [copy] if sibling is None else [CopyOrDraftConfig(sibling), copy]
    drafts = [CascadeDraftConfig(cheap[0], SelfDraftConfig()), *cheap]
    room = max(0, _MEMORY_SHARE * free_bytes)
    fitting = [draft for draft in drafts if draft.estimate(target).bytes <= room]
    return sorted(fitting, key=lambda draft: -expected_speedup(draft.estimate(target)))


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


class Choice(NamedTuple):
    decoder: Stepper
    draft: str = "none"


class Policy:
    """Gives each batch the fastest of `drafts`, or plain decoding. A fixed γ gets the first.

    `is_default` says that the user named none of them.
    """

    def __init__(
        self,
        target: Any,
        drafts: Sequence[DraftConfig] = (),
        is_default: bool = False,
        load: Load = Checkpoint.load,
    ) -> None:
        self.drafts, self._target, self._is_default = drafts, target, is_default
        is_known = isinstance(target, LoadedModel)
        self.timing: Any = UnknownTiming()
        if is_known:
            self.timing = ModelTiming.of(target)
        configs = [*drafts, *(draft.beam_draft for draft in drafts if draft.beam_draft)]
        self._estimates = {config.name: config.estimate(self.timing) for config in configs}
        # Kept as they were built too, since that keeps their models shared.
        self._built = {config.name: config.build(target, load) for config in configs}
        layout = target.backend.layout if is_known else None
        self._drafters = layout.replicate(self._built) if layout else self._built
        self._has_said_plain = False

    @property
    def drafter(self) -> Drafter | None:
        return self._drafters[self.drafts[0].name] if self.drafts else None

    def choose(
        self,
        options: Options,
        rules: Rules,
        rows: int,
        used_rows: int | None = None,
        input_tokens: float = _USUAL_TOKENS,
    ) -> Choice:
        """For a batch of `rows` with padding and `used_rows` without, and its mean input length."""
        if options.num_beams > 1:
            return self.choose_beams(options, rules, rows, used_rows)
        plain = Choice(Decoder(self._target, None, rules, gamma=0, copies=options.samples))
        if not self.drafts or options.gamma == 0:
            return plain

        draft, costs = self.drafts[0], None
        if options.gamma == "auto" and not options.draft_nodes:
            speedups = [self._speedup(draft, rows, input_tokens) for draft in self.drafts]
            if max(speedups) < _MIN_SPEEDUP:
                return self._without_draft(plain, _too_slow(draft, used_rows or rows))
            draft = self.drafts[int(np.argmax(speedups))]
        nodes = self._tree_nodes(options, draft, rows)
        if options.gamma == "auto":
            costs = self._costs(draft)
            gamma = min(_TREE_DEPTH, nodes) if nodes else costs.widest_gamma(rows)
        else:
            gamma = int(options.gamma)
        drafter, target = refreshed(self._drafters[draft.name]), self._target
        if needs_states(drafter) and isinstance(target, LoadedModel):
            target = target.keeping_states()
        decoder = Decoder(target, drafter, rules, gamma, nodes, costs, options.samples)
        return Choice(decoder, draft.name)

    def choose_beams(
        self, options: Options, rules: Rules, rows: int, used_rows: int | None = None
    ) -> Choice:
        beams, penalty = options.num_beams, np.float32(options.length_penalty)
        scorer: Scorer = T5xScorer(penalty)  # type: ignore[arg-type]
        if options.beam_search == "transformers":
            scorer = TransformersScorer(penalty, options.early_stopping)  # type: ignore[arg-type]
        search = BeamDecoder(self._target, None, rules, scorer, beams, beams, gamma=0)
        if not self.drafts or options.gamma == 0:
            return Choice(search)
        models = [draft.beam_draft for draft in self.drafts if draft.beam_draft]
        if not models and (self._is_default or options.inherited.has_beams):
            return self._without_draft(Choice(search), "beam search needs a model as its draft")
        if not models:
            raise Error(
                "This draft cannot propose a tree, which num_beams needs; use a model, self or a "
                "ModelDrafter as the draft, or none."
            )

        def best_tree(draft: DraftConfig) -> tuple[int, int]:
            fixed = None if options.gamma == "auto" else int(options.gamma)
            return self._costs(draft).best_beam_tree(rows, beams, options.draft_beams, fixed)

        def seconds(draft: DraftConfig) -> float:
            return self._costs(draft).beam_seconds_per_step(rows, beams, *best_tree(draft))

        draft = min(models, key=seconds)
        width, gamma = best_tree(draft)
        speedup = self._costs(draft).target(rows * beams) / seconds(draft)
        is_unasked = self._is_default and options.gamma == "auto" and not options.draft_beams
        if not gamma or (is_unasked and speedup < _MIN_BEAM_SPEEDUP):
            reason = _too_slow(draft, (used_rows or rows) * beams)
            return self._without_draft(Choice(search), reason)
        drafter = refreshed(self._drafters[draft.name])
        assert isinstance(drafter, ModelDrafter)
        tree = {"draft_width": width, "gamma": gamma, "shares_cache": drafter.shares_cache}
        return Choice(search.replace(draft=drafter.model, **tree), draft.name)

    def _costs(self, draft: DraftConfig) -> Costs:
        return self._estimates[draft.name].costs

    def _speedup(self, draft: DraftConfig, rows: int, input_tokens: float) -> float:
        estimate = self._estimates[draft.name]
        if not self._is_default:
            estimate = DraftEstimate(dataclasses.replace(estimate.costs, alpha=_OPTIMISTIC_ALPHA))
        return expected_speedup(estimate, rows, input_tokens)

    def _tree_nodes(self, options: Options, draft: DraftConfig, rows: int) -> int:
        if options.draft_nodes is not None:
            return options.draft_nodes
        wants_tree = options.gamma == "auto" and options.allows_trees and draft.beam_draft
        return self.timing.tree_nodes(rows) if wants_tree else 0

    def _without_draft(self, plain: Choice, reason: str) -> Choice:
        if not self._has_said_plain:
            self._has_said_plain = True
            logger.info("Drafting is off: %s.", reason)
        return plain


def _too_slow(draft: DraftConfig, rows: int) -> str:
    if rows == 1:
        return f"{draft.name} is expected to cost more than it saves on this device"
    return f"{rows} rows at once keep this device busy, so {draft.name} would save no time"


class GammaController:
    """Revises the γ that a running batch is compiled for, under `gamma="auto"`.

    Where unused draft slots cost as much as used ones, a draft with a low acceptance rate gets a
    smaller γ, or a pause. It is judged by its latest blocks, since later inputs may suit it better.
    """

    def __init__(self, decoder: Stepper) -> None:
        is_chain = isinstance(decoder, Decoder) and not decoder.nodes
        self._costs: Costs | None = decoder.costs if is_chain else None  # type: ignore[attr-defined]
        self.gamma = decoder.gamma
        is_judged = self._costs is not None and not self._costs.skips_unused
        self.blocks_until_review = _TRIAL_BLOCKS if is_judged else UNLIMITED
        self._pause, self._tokens, self._calls = _FIRST_PAUSE_BLOCKS, 0, 0

    def resize(self, rows: int) -> None:
        """Fewer rows leave room for a longer draft."""
        if self._costs is not None and self.gamma:
            self.gamma = self._costs.widest_gamma(rows)

    def observe(self, rows: int, blocks: int, tokens: int, calls: int) -> None:
        """`tokens` and `calls` are sums over the rows, for these blocks."""
        if self._costs is None or self._costs.skips_unused:
            return
        self.blocks_until_review -= blocks
        self._tokens, self._calls = self._tokens + tokens, self._calls + calls
        if self.blocks_until_review > 0:
            return
        tokens_per_call = self._tokens / self._calls
        self._tokens, self._calls, self.blocks_until_review = 0, 0, _TRIAL_BLOCKS
        if not self.gamma:
            self.gamma = self._costs.widest_gamma(rows)
            return
        alphas = np.linspace(0, 1, 101)
        alpha = np.interp(tokens_per_call, theory.expected_tokens(alphas, self.gamma), alphas)
        gammas = np.array([0, self.gamma // 2, self.gamma])
        seconds = self._costs.seconds_per_token(gammas, rows, float(alpha))
        if seconds[-1] >= _MIN_NARROWING_SPEEDUP * seconds.min():
            self.gamma = int(gammas[seconds.argmin()])
        if not self.gamma:
            self.blocks_until_review, self._pause = self._pause, 2 * self._pause
