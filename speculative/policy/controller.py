"""Chooses a running batch's strategy, and revises it from the time that its blocks take."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from speculative.decoding import trees
from speculative.decoding.loop import AnyDecoder
from speculative.decoding.rules import Rules
from speculative.kernels.partitioning import from_first_host
from speculative.options import Options
from speculative.policy.policy import Policy
from speculative.policy.strategies import (
    PLAIN,
    Strategy,
    Workload,
    coverage_of,
    typical_output,
    with_forced_text,
)
from speculative.policy.trials import Decision, Trials

_REVIEW_SECONDS = 1.0  # Seconds of decoding between decisions, which take 1 to 2 ms each.
_FIRST_REVIEW_SECONDS = 0.25  # Seconds of decoding before the first guess is reviewed.
_LONG_OUTPUT = 1024  # Tokens. Greater limits are treated alike.
_FIRST_BLOCKS = 4  # Blocks in the first call of a strategy that has not been timed.


class Choice(NamedTuple):
    decoder: AnyDecoder
    strategy: Strategy = PLAIN


class LoopCall(NamedTuple):
    """What one call of the compiled loop did. `tokens` and `calls` have an entry for each row."""

    seconds: float
    tokens: Sequence[int]
    calls: Sequence[int]
    setup_seconds: float  # The time spent before the call on switching to its strategy.
    compile_seconds: float


class Controller:
    """Always uses the same decoder. The subclasses choose among strategies."""

    is_timed = False
    is_outdated = False  # Whether the batch should end, so that another can start differently.
    # This is set if there are spare cores. It says whether a choice is compiled already, and starts
    # compiling it if not.
    is_compiled: Callable[[Choice], bool] | None = None

    def __init__(self, decoder: AnyDecoder) -> None:
        self._choice = Choice(decoder)

    def choose(self, size: int, rows: int) -> Choice:
        """The decoder and strategy for a batch of `size` slots, of which `rows` are in use."""
        return self._choice

    def spare_slots(self, size: int) -> int:
        """The most extra slots that the tree of any strategy that it may try would need."""
        return 0

    def blocks_in(self, seconds: float) -> int | None:
        """The number of blocks for a call of about `seconds`. None if blocks are not timed."""
        return None

    def observe(self, call: LoopCall) -> None:
        pass

    def observe_prefill(self, seconds: float, tokens: int) -> None:
        pass

    def observe_output(self, tokens: int) -> None:
        pass


class FirstGuess(Controller):
    """Never looks at a clock, so that the same inputs and seed give the same blocks."""

    def __init__(self, policy: Policy, options: Options, rules: Rules, work: Workload) -> None:
        self._policy = policy
        self._options = options
        self._rules = rules
        self._work = work
        self._size = 0

    def choose(self, size: int, rows: int) -> Choice:
        if self._may_choose and size != self._size:
            self._size, work = size, self._work._replace(size=size, rows=rows)
            planner = self._policy.planner
            strategy = planner.first_guess(self._options, work)
            decoder = self._policy.decoder(strategy, self._options, self._rules, planner)
            self._choice = Choice(decoder, strategy)
        return self._choice

    def spare_slots(self, size: int) -> int:
        options = self._options
        planner = self._policy.planner
        if options.gamma != "auto" or options.num_beams > 1 or not planner.timing.tree_nodes(size):
            return 0
        return max(trees.spare_slots(s.width, s.gamma) for s in planner.strategies(options, size))

    @property
    def _may_choose(self) -> bool:
        """A running beam search cannot change its draft, whose cache follows every step."""
        return not self._size or self._options.num_beams == 1


class Timed(FirstGuess):
    """Runs the strategy that has been the fastest, with short trials of the others."""

    is_timed = True

    def choose(self, size: int, rows: int) -> Choice:
        if size != self._size or rows > self._work.rows:
            self._switch_workload(size, rows)
        decisions = self._trials.decisions
        limit = self._work.limit
        if limit not in decisions or self._trials.clock >= decisions[limit].until:
            decisions[limit] = self._decide()
        self._decision = decisions[limit]
        strategy = self._decision.strategy
        if strategy == PLAIN and not self._decision.is_trial:
            self._policy.log_drafting_disabled("no draft has been timed as faster on this device")
        if not self._may_choose:
            self.is_outdated = strategy != self._choice.strategy
        elif not self._size or strategy != self._choice.strategy:
            self._choice = self._choice_of(strategy)
        self._size = size
        return self._choice

    def blocks_in(self, seconds: float) -> int:
        record = self._trials.records.get(self._choice.strategy)
        if record is None:
            return min(_FIRST_BLOCKS, max(1, int(seconds / self._plain.target(self._work.rows))))
        rate = record.blocks / record.seconds
        blocks = round(seconds * rate)
        if self._decision.is_trial:
            blocks = min(blocks, math.ceil((self._decision.until - self._trials.clock) * rate))
        return max(1, blocks)

    def observe(self, call: LoopCall) -> None:
        call = from_first_host(call)
        trials = self._trials
        beams = self._options.num_beams
        seconds = call.seconds
        blocks = max(call.calls)
        strategy = self._choice.strategy
        step = float(self._plain.target(self._work.rows * beams))
        if self._plain.skips_unused:  # Scales the time to what it would be if no row had ended.
            seconds *= step / float(self._plain.target(sum(call.calls) / blocks * beams))
        # A row that ended early did not shorten the call, however well it was drafted.
        rows = zip(call.tokens, call.calls, strict=True)
        tokens = statistics.fmean(added for added, calls in rows if calls == blocks)
        trials.add(strategy, seconds, blocks, tokens, call.setup_seconds)
        trials.compile_seconds = max(trials.compile_seconds, call.compile_seconds)
        if strategy == PLAIN:
            self._policy.timed_passes.observe_plain_step(seconds / tokens, expected=step)

    def observe_prefill(self, seconds: float, tokens: int) -> None:
        guess = self._planner.timing.prefill + self._estimates[self._choice.strategy.draft].prefill
        self._trials.add_prefill(from_first_host(seconds) / (guess * tokens))

    def observe_output(self, tokens: int) -> None:
        self._trials.add_output(tokens)

    def _switch_workload(self, size: int, rows: int) -> None:
        """Switches to the recorded timings of batches with this size and these settings."""
        policy = self._policy
        options = self._options
        self._planner = policy.measured_planner
        self._estimates = self._planner.estimates
        self._plain = self._estimates[PLAIN.draft].costs
        self._rows = rows
        rows = min(size, 1 << (rows - 1).bit_length()) if self._plain.skips_unused else size
        limit = 1 << (int(min(self._work.limit, _LONG_OUTPUT)) - 1).bit_length()
        self._work = self._work._replace(size=size, rows=rows, limit=limit)
        settings = options.num_beams, options.temperature > 0, options.draft_nodes
        kind = size, rows, self._work.input_width, *settings, bool(options.constraint)
        self._trials: Trials = policy.trials.get(kind, options.num_beams)

    def _decide(self) -> Decision:
        trials = self._trials
        work = self._work
        planner = self._planner
        guesses = {each: self._guess(each) for each in planner.strategies(self._options, work.size)}
        estimates = {
            strategy: seconds + self._prefill_per_token(strategy)
            for strategy, seconds in trials.estimates(guesses).items()
        }
        if (fastest := trials.fastest(estimates)) is None:
            first = planner.first_guess(self._options, work._replace(rows=self._rows))
            return Decision(first, trials.clock + _FIRST_REVIEW_SECONDS, is_trial=True)
        is_ready = self._is_ready if self.is_compiled else None
        trial = trials.next_trial(estimates, fastest, self._plain.skips_unused, is_ready)
        return trial or Decision(fastest, trials.clock + _REVIEW_SECONDS, is_trial=False)

    def _is_ready(self, strategy: Strategy) -> bool:
        return self.is_compiled is None or self.is_compiled(self._choice_of(strategy))

    def _choice_of(self, strategy: Strategy) -> Choice:
        decoder = self._policy.decoder(strategy, self._options, self._rules, self._planner)
        return Choice(decoder, strategy)

    def _guess(self, strategy: Strategy) -> float:
        estimate = with_forced_text(self._estimates[strategy.draft], self._options)
        work = self._work
        coverage = coverage_of(estimate, work.input_tokens)
        return strategy.guess(estimate.costs, work.rows, self._options.num_beams, coverage)

    def _prefill_per_token(self, strategy: Strategy) -> float:
        """The draft's prefill, shared among the output's tokens."""
        trials = self._trials
        work = self._work
        output = min(work.limit, trials.output_tokens or typical_output(work.input_tokens))
        per_input_token = self._estimates[strategy.draft].prefill * (trials.prefill_slowdown or 1)
        return per_input_token * work.rows * work.input_tokens / output


def first_guess(policy: Policy, options: Options, rules: Rules, work: Workload) -> Controller:
    """Like `control`, but never uses timings."""
    plain = policy.plain_decoder_if_large(options, rules, work.size)
    return Controller(plain) if plain else FirstGuess(policy, options, rules, work)


def control(policy: Policy, options: Options, rules: Rules, work: Workload) -> Controller:
    """A batch's controller. Timings decide if the strategy is `auto` and cannot change tokens."""
    if plain := policy.plain_decoder_if_large(options, rules, work.size):
        return Controller(plain)
    is_free = options.gamma == "auto" and not (options.draft_nodes or options.draft_beams)
    is_timed = is_free and policy.drafts and not options.depends_on_draft
    return (Timed if is_timed else FirstGuess)(policy, options, rules, work)
