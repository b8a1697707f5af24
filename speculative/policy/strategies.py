"""The ways to decode a batch, and the time that each is expected to take."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from speculative import theory
from speculative.decoding import trees
from speculative.decoding.costs import Costs, Number
from speculative.drafters.config import DraftEstimate
from speculative.options import Options

TYPICAL_TOKENS = 32  # In an input, and in its output.
MIN_SPEEDUP = 1.02  # The least gain for drafting. Timings are no finer than this.
# A tree acts like a chain with a lower rejection rate. The rate is multiplied by the tree's nodes
# per level, raised to this power. The factor was 0.6 for 63 nodes in 7 levels, both for T5-small
# against T5-large and for Flan-T5-small against Flan-T5-large.
_TREE_POWER = math.log(0.6) / math.log(63 / 7)
TREE_DEPTH = 7  # The greatest depth, unless γ is given.
_TREES = ((3, 7), (5, 15), (TREE_DEPTH, 31), (TREE_DEPTH, 63))  # The depths and nodes of `auto`.
_DEEP_TREES = ((15, 31), (15, 63))  # For a drafter that works once for a whole block.
# With W beams, a search step stays inside a draft tree of width U with the probability α^n, where n
# = 7 (W / U)^1.5. This was fitted to T5-small against T5-large, with four beams.
_BEAM_STEP_TOKENS, _BEAM_WIDTH_POWER = 7, 1.5
_BEAM_WIDTH_FACTORS = (1, 1.25, 1.5, 2, 3, 4)
_MAX_BEAM_GAMMA = 8
# A JSON record's keys are forced, and most of its values are copied from the input.
_FORCED_COVERAGE = 0.75
# The grid starts at −1, since the formula for a tree shows a gain even at α = 0.
_ALPHAS = np.linspace(-1, 1, 401)


class Strategy(NamedTuple):
    """A draft, its γ and its width. Each strategy compiles to its own loop."""

    draft: str = "none"
    gamma: int = 0
    width: int = 0  # A tree's nodes, or the beams of the draft's search. 0 for a chain.

    def tokens_per_block(self, alpha: Number, beams: int = 1) -> Number:
        if self.width and beams > 1:
            tokens = _BEAM_STEP_TOKENS * (beams / self.width) ** _BEAM_WIDTH_POWER
            alpha = np.maximum(alpha, 0) ** tokens
        elif self.width:
            alpha = 1 - max(1, self.width / self.gamma) ** _TREE_POWER * (1 - alpha)
        return theory.expected_tokens(np.maximum(alpha, 0), self.gamma)

    def alpha_for(self, tokens_per_block: float, beams: int = 1) -> float:
        """The inverse of `tokens_per_block`."""
        return float(np.interp(tokens_per_block, self.tokens_per_block(_ALPHAS, beams), _ALPHAS))

    def guess(self, costs: Costs, rows: int, beams: int = 1, coverage: float = 1.0) -> float:
        """The seconds for one token in each row, or for one step of each beam search."""
        if not self.width:
            return float(costs.seconds_per_token(self.gamma, rows * beams, coverage))
        block = self.block_seconds(costs, rows, beams)
        return float(block / self.tokens_per_block(costs.alpha, beams))

    def block_seconds(self, costs: Costs, rows: int, beams: int = 1) -> float:
        """The seconds for a block whose draft has the full γ."""
        drafted, scored = self.pass_tokens(beams)
        return float(costs.block(self.gamma, rows, rows * scored, branches=drafted))

    def pass_tokens(self, beams: int = 1) -> tuple[int, int]:
        """The tokens for each input in a pass of the draft, and in a pass of the target."""
        if not self.width:
            return beams, beams * (self.gamma + 1)
        if beams == 1:
            return trees.frontier(self.width, self.gamma), self.width + 1
        return self.width, beams + self.width * self.gamma


PLAIN = Strategy()


class Workload(NamedTuple):
    """What the choice of a strategy knows of a batch."""

    size: int  # Rows, with padding.
    rows: int  # Rows, without padding.
    input_tokens: float = TYPICAL_TOKENS  # The mean length of the inputs.
    input_width: int = TYPICAL_TOKENS  # Their length with padding.
    limit: float = math.inf  # The most new tokens.


def typical_output(input_tokens: float) -> float:
    return max(TYPICAL_TOKENS, input_tokens / 8)


def with_forced_text(estimate: DraftEstimate, options: Options) -> DraftEstimate:
    """Under a constraint, any drafter has a proposal wherever the text is forced."""
    least = _FORCED_COVERAGE if options.constraint else 0.0
    return estimate._replace(coverage=max(estimate.coverage, least))


def coverage_of(estimate: DraftEstimate, input_tokens: float) -> float:
    """The share of the output that has a draft. A longer input offers more to copy."""
    return max(estimate.coverage, min(0.5, input_tokens / 1000))


def expected_speedup(
    estimate: DraftEstimate,
    rows: int = 1,
    input_tokens: float = TYPICAL_TOKENS,
    output_tokens: float = TYPICAL_TOKENS,
) -> float:
    """The speed-up of the draft's first chain over plain steps, counting the draft's prefill."""
    costs = estimate.costs
    coverage = coverage_of(estimate, input_tokens)
    seconds = costs.seconds_per_token(costs.first_gamma(rows), rows, coverage)
    prefill = estimate.prefill * rows * input_tokens / output_tokens
    return float(costs.target(rows) / (seconds + prefill))


def fixed_gamma_seconds(estimate: DraftEstimate, strategy: Strategy) -> float:
    """Seconds per token of a typical output, with the prefill, if no draft stops early."""
    costs = estimate.costs
    coverage = coverage_of(estimate, TYPICAL_TOKENS)
    drafted = strategy.block_seconds(costs, 1) / strategy.tokens_per_block(costs.alpha)
    undrafted = costs.chain_block(0, 1, strategy.gamma)
    return float(coverage * drafted + (1 - coverage) * undrafted + estimate.prefill)


def best_tree(draft: str, costs: Costs, rows: int, most_nodes: int) -> Strategy:
    shapes = _TREES + _DEEP_TREES if costs.block_cost else _TREES
    found = (
        Strategy(draft, min(depth, costs.max_gamma), nodes)
        for depth, nodes in shapes
        if nodes <= most_nodes
    )
    return min(found, key=lambda tree: tree.guess(costs, rows))


def best_beam_tree(draft: str, costs: Costs, rows: int, options: Options) -> tuple[float, Strategy]:
    """A search step's seconds and its strategy, at the best width and γ that the user allows."""
    beams = options.num_beams
    width = options.draft_beams
    widths = [width] if width else [int(beams * factor) for factor in _BEAM_WIDTH_FACTORS]
    gammas: Sequence[int] = range(1, _MAX_BEAM_GAMMA + 1)
    if options.gamma != "auto":
        gammas = [int(options.gamma)]
    found = (Strategy(draft, *tree) for tree in itertools.product(gammas, widths))
    return min((tree.guess(costs, rows, beams), tree) for tree in found)
