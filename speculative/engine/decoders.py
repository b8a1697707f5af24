"""Chooses the draft and the shape of a block for a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from speculative.decoding.beam_loop import BeamDecoder
from speculative.decoding.beams import Scorer, T5xScorer, TransformersScorer
from speculative.decoding.checks import refreshed
from speculative.decoding.loop import Decoder, Stepper
from speculative.decoding.protocols import Model, needs_states
from speculative.decoding.rules import Rules
from speculative.drafters.built import Draft
from speculative.drafters.default import USUAL_TOKENS, speedup
from speculative.drafters.model import ModelDrafter
from speculative.errors import Error
from speculative.models.loaded import LoadedModel
from speculative.models.timing import profile_of
from speculative.options import Options

_LEAST_GAIN = 1.05  # That a draft must promise. The estimates are no finer than this.
_LEAST_BEAM_GAIN = 1.1  # The same for beams, whose estimates are coarser.
_HOPEFUL_ALPHA = 0.95  # A draft that the user named is left out only if it loses even so.
TREE_DEPTH = 7


class Choice(NamedTuple):
    decoder: Stepper
    draft: str = "none"
    why_plain: str = ""  # Set where a draft was at hand, and was left out.


class Decoders:
    """Of several `drafts`, each batch gets the one that suits it; a fixed γ gets the first."""

    def __init__(self, target: LoadedModel, drafts: Sequence[Draft], is_default: bool) -> None:
        self._target, self._drafts, self._is_default = target, drafts, is_default

    def choose(
        self,
        options: Options,
        rules: Rules,
        rows: int,
        in_use: int,
        input_tokens: float = USUAL_TOKENS,
    ) -> Choice:
        """For a batch of so many rows, some of them fillers, with inputs of that mean length."""
        if options.num_beams > 1:
            return self.beams(options, rules, rows, in_use)
        plain = Decoder(self._target, None, rules, gamma=0, copies=options.samples)
        if not self._drafts or options.gamma == 0:
            return Choice(plain)

        draft, costs = self._drafts[0], None
        if options.gamma == "auto" and not options.draft_nodes:
            gains = [self._gain(draft, rows, input_tokens) for draft in self._drafts]
            if max(gains) < _LEAST_GAIN:
                return Choice(plain, why_plain=_cannot_pay(draft, in_use))
            draft = self._drafts[int(np.argmax(gains))]
        nodes = self._tree_nodes(options, draft, rows)
        if options.gamma == "auto":
            costs = draft.estimate.costs
            gamma = min(TREE_DEPTH, nodes) if nodes else costs.widest_gamma(rows)
        else:
            gamma = int(options.gamma)
        target = self._target.keeping_states() if needs_states(draft.drafter) else self._target
        decoder = Decoder(
            target, refreshed(draft.drafter), rules, gamma, nodes, costs, options.samples
        )
        return Choice(decoder, draft.name)

    def _gain(self, draft: Draft, rows: int, input_tokens: float) -> float:
        estimate = draft.estimate
        if not self._is_default:
            costs = dataclasses.replace(estimate.costs, alpha=_HOPEFUL_ALPHA)
            estimate = estimate._replace(costs=costs, coverage=1.0, prefill=0.0)
        return speedup(estimate, rows, input_tokens)

    def _tree_nodes(self, options: Options, draft: Draft, rows: int) -> int:
        if options.draft_nodes is not None:
            return options.draft_nodes
        backend = self._target.backend
        is_single = rows <= backend.replicas and options.gamma == "auto"
        grows_trees = is_single and options.allows_trees and draft.for_beams is not None
        return profile_of(backend).tree_nodes if grows_trees else 0

    def beams(self, options: Options, rules: Rules, rows: int, in_use: int) -> Choice:
        plain, width = plain_beams(self._target, rules, options), options.num_beams
        if not self._drafts or options.gamma == 0:
            return Choice(plain)
        models = [draft.for_beams for draft in self._drafts if draft.for_beams]
        if not models and (self._is_default or options.inherited.has_beams):
            return Choice(plain, why_plain="beam search needs a model as its draft")
        if not models:
            raise Error(
                "This draft cannot propose a tree, which num_beams needs; use a model or self as "
                "the draft, or none."
            )

        def best_tree(draft: Draft) -> tuple[int, int]:
            fixed = None if options.gamma == "auto" else int(options.gamma)
            return draft.estimate.costs.best_beam_tree(rows, width, options.draft_beams, fixed)

        def seconds(draft: Draft) -> float:
            return draft.estimate.costs.beam_seconds_per_step(rows, width, *best_tree(draft))

        draft = min(models, key=seconds)
        draft_width, gamma = best_tree(draft)
        costs = draft.estimate.costs
        step_seconds = costs.beam_seconds_per_step(rows, width, draft_width, gamma)
        gain = costs.target(rows * width) / step_seconds
        is_unasked = self._is_default and options.gamma == "auto" and not options.draft_beams
        if not gamma or (is_unasked and gain < _LEAST_BEAM_GAIN):
            return Choice(plain, why_plain=_cannot_pay(draft, in_use * width))
        assert isinstance(draft.drafter, ModelDrafter)
        return Choice(
            with_beam_draft(plain, refreshed(draft.drafter), draft_width, gamma), draft.name
        )


def plain_beams(target: Model, rules: Rules, options: Options) -> BeamDecoder:
    penalty: Any = np.float32(options.length_penalty)
    scorer: Scorer = T5xScorer(penalty)
    if options.beam_search == "transformers":
        scorer = TransformersScorer(penalty, options.early_stopping)
    return BeamDecoder(target, None, rules, scorer, options.num_beams, options.num_beams, gamma=0)


def with_beam_draft(
    plain: BeamDecoder, drafter: ModelDrafter, width: int, gamma: int
) -> BeamDecoder:
    shape = {"draft_width": width, "gamma": gamma, "shares_cache": drafter.shares_cache}
    return plain.replace(draft=drafter.model, **shape) if gamma else plain


def resized(decoder: Decoder, rows: int) -> Decoder:
    """Fewer rows leave room for a longer draft."""
    if decoder.costs is None or decoder.nodes or not decoder.gamma:
        return decoder
    return decoder.replace(gamma=decoder.costs.widest_gamma(rows))


def _cannot_pay(draft: Draft, rows: int) -> str:
    if rows == 1:
        return f"{draft.name} is expected to cost more than it saves on this device"
    return f"{rows} rows at once keep this device busy, so {draft.name} would save no time"
