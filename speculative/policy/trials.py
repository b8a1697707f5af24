"""Finds the fastest strategy for one kind of batch, by timing each on the user's real work.

The fastest so far runs most of the time. Another gets a short trial once the time that the trial
may lose is a small share of the time decoded since that strategy last ran.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from speculative.policy.strategies import MIN_SPEEDUP, PLAIN, Strategy

_DECAY_SECONDS, _DECAY_BLOCKS = 4, 32  # Timings decay over the longer of these two spans.
# A block's time is capped at this many times the usual, in case the process was paused.
_MAX_SLOWDOWN = 3
_SHORTEST_TRIAL, _LONGEST_TRIAL = 0.25, 1.5  # Seconds.
# A draft's acceptance varies from block to block, so a close call takes more blocks.
_TRIAL_BLOCKS = 4
_CLOSE_TRIAL_BLOCKS = 16
_CLOSE_LOSS = 1 / 3
# The shares of the decoding time that a strategy may lose in its first retrial, and in later ones.
_RETRIAL_BUDGETS = (0.01, 0.005)
_LEAST_LOSS = 0.05  # A retrial is charged at least this loss, so that near ties do not alternate.
_COMPILE_BUDGET = 0.01  # The share of time for compiling strategies that promise no gain.
_HOPELESS_LOSS = 0.1  # Another width of a timed draft is not tried if it is expected to lose this.
# Plain decoding is tried at once, unless the timed passes show that drafting is faster by this
# factor. Then its trial waits for this many seconds of decoding.
_CLEAR_GAIN, _PLAIN_WAIT_SECONDS = 1.25, 10
_AVERAGE_WEIGHT = 0.25  # The weight of the latest value in a moving average.


@dataclasses.dataclass
class Record:
    """Exponentially decaying sums over one strategy's blocks."""

    seconds: float = 0.0
    tokens: float = 0.0  # Tokens in one row.
    blocks: float = 0.0
    updated: float = 0.0  # By `Trials.clock`.
    setup_seconds: float = 0.0  # The cost of switching to it mid-batch, such as a draft's prefill.
    lost_trials: int = 0  # Its trials since it was last the fastest.


class Decision(NamedTuple):
    strategy: Strategy
    until: float  # By `Trials.clock`.
    is_trial: bool


@dataclasses.dataclass
class Trials:
    beams: int = 1
    records: dict[Strategy, Record] = dataclasses.field(default_factory=dict)
    clock: float = 0.0  # The seconds decoded, in every run so far.
    latest: Strategy | None = None
    streak_seconds: float = 0.0  # Seconds since the strategy last changed.
    compile_seconds: float = 1.0  # The longest that a loop took to compile.
    last_compiled: float = 0.0  # The value of `clock` when the newest strategy first ran.
    # The latest decision for each limit on the output's length. The limit decides whether a draft's
    # prefill pays.
    decisions: dict[float, Decision] = dataclasses.field(default_factory=dict)
    # Moving averages, which price a draft's prefill.
    prefill_slowdown: float | None = None  # The prefill's measured time over its guessed time.
    output_tokens: float | None = None

    def add(
        self, strategy: Strategy, seconds: float, blocks: int, tokens: float, setup_seconds: float
    ) -> None:
        if strategy not in self.records:
            self.records[strategy] = Record()
            self.last_compiled = self.clock
        record = self.records[strategy]
        if strategy != self.latest:
            self.latest = strategy
            self.streak_seconds = 0.0
            record.lost_trials += 1
            record.setup_seconds = setup_seconds
        if record.blocks:
            seconds = min(seconds, _MAX_SLOWDOWN * blocks * record.seconds / record.blocks)
        self.clock += seconds
        self.streak_seconds += seconds
        decay_seconds = max(_DECAY_SECONDS, _DECAY_BLOCKS * seconds / blocks)
        kept = math.exp((record.updated - self.clock) / decay_seconds)
        record.updated = self.clock
        record.seconds = kept * record.seconds + seconds
        record.tokens = kept * record.tokens + tokens
        record.blocks = kept * record.blocks + blocks

    def add_prefill(self, slowdown: float) -> None:
        self.prefill_slowdown = _moving_average(self.prefill_slowdown, slowdown)

    def add_output(self, tokens: int) -> None:
        self.output_tokens = _moving_average(self.output_tokens, tokens)

    def estimates(self, guesses: Mapping[Strategy, float]) -> dict[Strategy, float]:
        """Each strategy's seconds for a token. Guesses stand only for drafts that were never timed.

        A draft's strategies share its latest acceptance rate, so all follow when the text changes.
        """
        timed = sorted(self.records.keys() & guesses, key=lambda s: self.records[s].updated)
        records = {strategy: self.records[strategy] for strategy in timed}
        alphas = {s.draft: s.alpha_for(r.tokens / r.blocks, self.beams) for s, r in records.items()}
        blocks = {PLAIN: guesses[PLAIN]} | {s: r.seconds / r.blocks for s, r in records.items()}

        def estimate(strategy: Strategy) -> float:
            if strategy.draft not in alphas:
                return guesses[strategy] * blocks[PLAIN] / guesses[PLAIN]
            tokens = strategy.tokens_per_block(alphas[strategy.draft], self.beams)
            return float((blocks.get(strategy) or _block_seconds(strategy, blocks)) / tokens)

        return {strategy: estimate(strategy) for strategy in guesses}

    def fastest(self, estimates: Mapping[Strategy, float]) -> Strategy | None:
        """The fastest of the strategies that have been timed, or None."""
        timed = (strategy for strategy in estimates if strategy in self.records)
        return min(
            timed, key=lambda s: estimates[s] / (MIN_SPEEDUP if s == PLAIN else 1), default=None
        )

    def next_trial(
        self,
        estimates: Mapping[Strategy, float],
        fastest: Strategy,
        passes_are_timed: bool,
        is_ready: Callable[[Strategy], bool] | None = None,
    ) -> Decision | None:
        """The trial that is under way, or one that is due.

        If strategies compile in the background, `is_ready` starts one compiling, and says whether
        it has finished.
        """

        def can_begin(strategy: Strategy) -> bool:
            return is_ready is None or is_ready(strategy)

        def loss(strategy: Strategy) -> float:
            return 1 - estimates[fastest] / estimates[strategy]

        if self.latest is not None and self.latest in estimates:
            left = self._trial_seconds(self.latest, loss(self.latest)) - self.streak_seconds
            if left > 0:
                return Decision(self.latest, self.clock + left, is_trial=True)
        self.records[fastest].lost_trials = 0
        if PLAIN not in self.records:
            is_clear = passes_are_timed and estimates[PLAIN] > _CLEAR_GAIN * estimates[fastest]
            if (not is_clear or self.clock >= _PLAIN_WAIT_SECONDS) and can_begin(PLAIN):
                return Decision(PLAIN, self.clock + _SHORTEST_TRIAL, is_trial=True)
        # Each draft has up to two challengers: its best timed strategy, and its best untimed one.
        challengers: dict[tuple[str, bool], Strategy] = {}
        for strategy in sorted(estimates.keys() - {fastest}, key=lambda s: (estimates[s], s)):
            challengers.setdefault((strategy.draft, strategy in self.records), strategy)
        for (_, is_timed), strategy in challengers.items():
            if is_timed:
                is_due = self._is_retrial_due(strategy, loss(strategy))
            else:
                is_due = self._is_first_trial_due(strategy, loss(strategy), is_ready is None)
            if is_due and can_begin(strategy):
                return Decision(strategy, self.clock + _SHORTEST_TRIAL, is_trial=True)
        return None

    def _is_retrial_due(self, strategy: Strategy, loss: float) -> bool:
        record = self.records[strategy]
        lost = self._trial_seconds(strategy, loss) * max(loss, _LEAST_LOSS) + record.setup_seconds
        if self.beams > 1:  # A beam search keeps its strategy to the end.
            lost = max(lost, loss * (self.output_tokens or 0) * record.seconds / record.tokens)
        budget = _RETRIAL_BUDGETS[min(record.lost_trials, len(_RETRIAL_BUDGETS) - 1)]
        return (self.clock - record.updated) * budget >= lost

    def _is_first_trial_due(self, strategy: Strategy, loss: float, must_wait: bool) -> bool:
        """A first trial is due once the strategy would have saved the time to compile or try it."""
        if loss > _HOPELESS_LOSS and any(s.draft == strategy.draft for s in self.records):
            return False
        gain = max(1 - 1 / (1 - loss), _COMPILE_BUDGET)
        price = self.compile_seconds if must_wait else _SHORTEST_TRIAL * loss
        return (self.clock - self.last_compiled) * gain >= price

    def _trial_seconds(self, strategy: Strategy, loss: float) -> float:
        record = self.records[strategy]
        is_close = strategy != PLAIN and loss < _CLOSE_LOSS
        blocks = _CLOSE_TRIAL_BLOCKS if is_close else _TRIAL_BLOCKS
        return min(max(blocks * record.seconds / record.blocks, _SHORTEST_TRIAL), _LONGEST_TRIAL)


def _block_seconds(strategy: Strategy, timed: Mapping[Strategy, float]) -> float:
    """Interpolates or extrapolates linearly in γ, from plain decoding and the draft's timings."""
    alike = (s for s in timed if s.draft in (strategy.draft, PLAIN.draft))
    gammas, seconds = zip(*sorted((s.gamma, timed[s]) for s in alike), strict=True)
    slope = max(0, seconds[-1] - seconds[0]) / gammas[-1]
    return np.interp(strategy.gamma, gammas, seconds) + slope * max(0, strategy.gamma - gammas[-1])


def _moving_average(average: float | None, latest: float) -> float:
    return latest if average is None else average + _AVERAGE_WEIGHT * (latest - average)
