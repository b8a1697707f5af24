"""Chooses among a target's drafts from one estimate of what their passes cost."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from speculative.decoding.costs import Costs
from speculative.drafters.config import DraftConfig, DraftEstimate, costs_against
from speculative.errors import Error
from speculative.options import Options
from speculative.policy.strategies import (
    MIN_SPEEDUP,
    PLAIN,
    TREE_DEPTH,
    Strategy,
    Workload,
    best_beam_tree,
    best_tree,
    expected_speedup,
    fixed_gamma_seconds,
    typical_output,
    with_forced_text,
)

_MIN_BEAM_SPEEDUP = 1.1  # The least expected gain for a default draft. Beams' estimates are coarse.
_OPTIMISTIC_ALPHA = 0.95  # A draft that the user named is left out only if it loses even at this α.
# A verifier that compares p and q does so in unused slots too, which multiplies their cost by this
# factor. For T5-large on a Zen 5, it adds about 70 µs to the 26 µs of the pass.
_VERIFIER_PADDING_FACTOR = 4


class Planner:
    """Picks a strategy from cost estimates. `is_default` means that the user named no draft.

    `on_disabled` is called with the reason whenever a first guess turns drafting off.
    """

    def __init__(
        self,
        drafts: Sequence[DraftConfig],
        is_default: bool,
        timing: Any,
        on_disabled: Callable[[str], None],
    ) -> None:
        self.timing = timing
        self._drafts = drafts
        self._is_default = is_default
        self._on_disabled = on_disabled
        # By the draft's name, with "none" for plain decoding.
        self.estimates = {name: each.estimate(timing) for name, each in by_name(drafts).items()}
        self.estimates[PLAIN.draft] = DraftEstimate(costs_against(timing, 0.0))

    def first_guess(self, options: Options, work: Workload) -> Strategy:
        if options.num_beams > 1:
            return self.first_beam_tree(options, work)
        if not self._drafts or options.gamma == 0:
            return PLAIN
        if options.gamma != "auto" or options.draft_nodes:
            return self._fixed(options)

        output = min(work.limit, typical_output(work.input_tokens))

        def speedup(draft: DraftConfig) -> float:
            estimate = with_forced_text(self.estimates[draft.name], options)
            if not self._is_default:
                estimate = DraftEstimate(estimate.costs.replace(alpha=_OPTIMISTIC_ALPHA))
            return expected_speedup(estimate, work.size, work.input_tokens, output)

        best = max(self._drafts, key=speedup)
        if speedup(best) < MIN_SPEEDUP:
            return self._plain_because(too_slow(self._drafts[0].name, work.rows))
        return self._strategies_of(best, options, work.size)[0]

    def first_beam_tree(self, options: Options, work: Workload) -> Strategy:
        if not self._drafts or options.gamma == 0:
            return PLAIN
        trees = self._beam_trees(options, work.size)
        beams = options.num_beams
        if not trees and (self._is_default or options.inherited.has_beams):
            return self._plain_because("beam search needs a model as its draft")
        if not trees:
            raise Error(
                "This draft cannot draft for beam search; with num_beams, use a model, self or a "
                "ModelDrafter as the draft, or none."
            )
        seconds, tree = min(trees)
        speedup = self.estimates[tree.draft].costs.target(work.size * beams) / seconds
        is_asked_for = options.gamma != "auto" or options.draft_beams
        if is_asked_for or speedup >= (_MIN_BEAM_SPEEDUP if self._is_default else 1):
            return tree
        return self._plain_because(too_slow(tree.draft, work.rows * beams))

    def strategies(self, options: Options, size: int) -> list[Strategy]:
        """The strategies that are worth timing for a batch of this size."""
        if options.num_beams > 1:
            return [PLAIN, *(tree for _, tree in self._beam_trees(options, size))]
        each = (self._strategies_of(draft, options, size) for draft in self._drafts)
        return [PLAIN, *(strategy for strategies in each for strategy in strategies)]

    def costs_of(self, strategy: Strategy) -> Costs:
        """The costs of a chain or a tree. A cascade's tree costs what its last model's does."""
        if not strategy.width:
            return self.estimates[strategy.draft].costs
        return self.estimates[by_name(self._drafts)[strategy.draft].tree_draft.name].costs

    def _fixed(self, options: Options) -> Strategy:
        """The best draft for the user's γ or tree.

        It is judged on one typical input, so that no input's tokens depend on its batch.
        """
        nodes = options.draft_nodes or 0
        gamma = min(TREE_DEPTH, nodes) if options.gamma == "auto" else int(options.gamma)

        def seconds(draft: DraftConfig) -> float:
            estimate = self.estimates[(draft.tree_draft if nodes else draft).name]
            return fixed_gamma_seconds(estimate, Strategy(draft.name, gamma, nodes))

        able = [draft for draft in self._drafts if draft.proposes_trees or not nodes]
        return Strategy(min(able or self._drafts, key=seconds).name, gamma, nodes)

    def _plain_because(self, reason: str) -> Strategy:
        self._on_disabled(reason)
        return PLAIN

    def _strategies_of(self, draft: DraftConfig, options: Options, size: int) -> list[Strategy]:
        """A draft's strategies, with the one to start with first."""
        costs = self.estimates[draft.name].costs
        if costs.skips_unused and not (self._is_default or costs.c or costs.block_cost):
            # Whoever names `copy` expects long copies.
            costs = costs.replace(alpha=_OPTIMISTIC_ALPHA)
        if costs.padding is not None and options.temperature and options.depends_on_draft:
            costs = costs.replace(padding=_VERIFIER_PADDING_FACTOR * costs.padding)
        first = costs.first_gamma(size)
        # Where unused slots are skipped, a smaller γ needs no program of its own, because the loop
        # stops drafting early by itself.
        others = (g for g in costs.gammas if g > first or (g < first and not costs.skips_unused))
        chains = [Strategy(draft.name, gamma) for gamma in (first, *others)]
        may_branch = options.draft_nodes is None and options.allows_trees and draft.proposes_trees
        if not (may_branch and (most_nodes := self.timing.tree_nodes(size))):
            return chains
        name = draft.tree_draft.name
        tree_costs = self.estimates[name].costs
        tree = best_tree(name, tree_costs, size, most_nodes)
        is_faster = tree.guess(tree_costs, size) < chains[0].guess(costs, size)
        return [tree, *chains] if is_faster else [*chains, tree]

    def _beam_trees(self, options: Options, size: int) -> list[tuple[float, Strategy]]:
        names = dict.fromkeys(draft.beam_draft.name for draft in self._drafts if draft.beam_draft)
        return [best_beam_tree(name, self.estimates[name].costs, size, options) for name in names]


def too_slow(draft: str, rows: int) -> str:
    if rows == 1:
        return f"{draft} is expected to cost more than it saves on this device"
    return f"{rows} rows at once keep this device busy, so {draft} would save no time"


def by_name(drafts: Sequence[DraftConfig]) -> Mapping[str, DraftConfig]:
    """The drafts, and those of their parts that draft for a beam search."""
    configs = [*drafts, *(draft.beam_draft for draft in drafts if draft.beam_draft)]
    return {config.name: config for config in configs}
