"""A running batch: the host's side of the compiled loop.

It starts with room for a typical output, so a large length limit costs nothing. Between calls of
the loop, its roster's queued requests take free slots, the strategy may change, and the rows move
to a larger or smaller batch or to longer caches, as `sizing` says.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from speculative.decoding import loop
from speculative.decoding.constraint import TokenAutomata
from speculative.decoding.rules import FAULTS, Fault, Rules
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import BatchInputs
from speculative.engine import loop_program, programs, shapes, sizing, states
from speculative.engine.admission import Roster
from speculative.engine.background import Background
from speculative.engine.layouts import Layout
from speculative.engine.prefill import Prefiller
from speculative.engine.request import Prompt, Request, read_completion
from speculative.engine.rows import Rows, Stats, Stopwatch
from speculative.errors import Error
from speculative.loading import hosts
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.policy.controller import Choice, Controller, LoopCall
from speculative.policy.policy import Policy
from speculative.policy.strategies import PLAIN, Workload

_TYPICAL_GAMMA = 7  # Where unused draft slots are free, γ is only a cap.
# A call that widens the weights runs at least this many blocks, since widening takes as long as
# three.
_BLOCKS_PER_WIDENING = 16
_IDLE_RATIO = 16  # While requests are queued, one slot in this many may stand empty.
_PREFILL_RATIO = 4  # Queued requests are prefilled in groups of the batch's size over this.
_NO_PROMPT = Prompt(0, [], False)

Control = Callable[[Policy, Options, Rules, Workload], Controller]


class Batch:
    """Its requests share their weights, and all settings but those that are `per_request`."""

    def __init__(
        self,
        roster: Roster,
        rules: Rules,
        control: Control,
        prefiller: Prefiller,
        background: Background,
        stats: Stats,
    ) -> None:
        requests = list(roster.requests)
        size = _first_size(roster)
        assert requests[0].policy is not None
        self._policy = requests[0].policy
        self._options = requests[0].options
        self._roster = roster
        # The slots' constraint tables that `_automata` was built from.
        self._tables: list[Any] = []
        self._automata: TokenAutomata | None = None
        self._prefiller = prefiller
        self._background = background
        self._watch = Stopwatch(prefiller.programs, stats)
        self._first_requests = requests
        self._first_inputs = shapes.batch_inputs(requests, size, self._target, roster.geometry)
        self._rows = Rows.of(requests, size, shapes.widths_of(self._first_inputs.inputs))
        self._prefilled = Rows([], ())  # Sequences that have no slot yet.
        roster.queue.clear()
        roster.is_started = True

        work = Workload(
            size=self._rows.size,
            rows=self._rows.count,
            input_tokens=statistics.fmean(len(request.prompt.tokens) for request in requests),
            input_width=self.width,
            limit=max(request.limit for request in requests),
        )
        self._controller = control(self._policy, self._options, rules, work)
        # With room for any strategy's trees, a change of strategy needs no other state.
        self._spare_slots = self._controller.spare_slots(size)
        self._first_capacity = self._capacity
        self._choice = self._choose(work.size, work.rows)
        self._spare_slots = max(self._spare_slots, self._choice.decoder.spare_slots)
        self._first_capacity = self._capacity
        self._loops: dict[tuple, Callable[..., loop_program.Outcome]] = {}
        self._placed: tuple[object, list, Any] = None, [], None  # See `_placed_decoder`.
        self._block_seconds: float | None = None  # In the latest call.
        self._straggling_blocks = 0
        self._is_cache_full = False
        self._needs_warm_up = False  # A strategy's first block may have to catch its draft up.
        self._setup_seconds = self._compile_seconds = 0.0

    @property
    def draft(self) -> str:
        return self._choice.strategy.draft

    @property
    def width(self) -> int:
        """The width of the padded inputs."""
        return self._rows.widths[0 if self._target.has_encoder else 1]

    @property
    def decoder(self) -> Any:
        return self._with_rows(self._choice.decoder)

    @property
    def is_oversized(self) -> bool:
        live = sum(request.unfinished for request in self._roster.requests)
        return live <= self._stragglers

    def start(self) -> PyTree:
        """Prefills the first requests, and gives their state."""
        self._prepare_growth()
        self._prefill(self._rows, self._first_requests, self._first_inputs, self._capacity)
        return self._rows.state

    def prepare(self) -> None:
        """Compiles the programs. Doing so before `start` makes any cache lowers peak memory."""
        before = self._prefiller.programs.thread_seconds
        parts = self._choice.decoder, self._first_inputs, self._capacity
        state = states.prepare_start(self._prefiller, *parts)
        loop_program.prepare(self._prefiller.programs, self.decoder, state)
        self._compile_seconds = self._prefiller.programs.thread_seconds - before

    def compile(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        """The whole prefill and the loop, sized for the longest output. Needs no real weights."""
        self._roster.capacity = max(request.limit for request in self._first_requests)
        decoder = self.decoder
        compiled = self._prefiller.programs.compile
        arguments = decoder.for_start(), self._first_inputs
        prefill = compiled(loop.start, *arguments, capacity=self._capacity)
        limits = np.int32(0), np.int32(0)
        return prefill, compiled(loop.run, decoder, prefill.out_info, *limits, donate=(1,))

    def step(self, seconds: float, stream: bool) -> list[Request]:
        """One call of the loop, of about that long or one block. Gives the finished requests."""
        self._arrange_slots()
        rows = self._rows
        decoder = self._placed_decoder()
        # Plain decoding leaves a draft's state aside, so that the draft can come back.
        is_parked = rows.draft != self.draft
        state = rows.state.replace(drafter=None) if is_parked else rows.state
        program = self._loop(decoder, state)

        live = rows.count
        stragglers = 0 if self._is_queued else self._stragglers
        max_blocks = self._blocks_in(seconds, stream) if seconds and not self._needs_warm_up else 1
        if self._is_queued:
            min_live = live - live // _IDLE_RATIO
        elif live > stragglers:
            min_live = stragglers + 1
        else:
            patience = max(1, sizing.BLOCKS_BEFORE_SHRINKING - self._straggling_blocks)
            min_live = 1
            max_blocks = min(max_blocks, patience)

        first_runs = programs.first_runs()
        with self._watch.timing() as elapsed:
            state, blocks, view = program(decoder, state, max_blocks, min_live)
        seconds_taken = elapsed() if programs.first_runs() == first_runs else None
        self._block_seconds = seconds_taken and seconds_taken / max(1, blocks)
        rows.state = state.replace(drafter=rows.state.drafter) if is_parked else state
        self._is_cache_full = bool(loop.cache_is_full(decoder, view))
        self._straggling_blocks = (self._straggling_blocks + blocks) * (live <= stragglers)
        return self._collect(view, blocks, seconds_taken, stream)

    def shrink(self) -> None:
        """Gives back the memory of the free slots at once, for a batch that is not being run."""
        self._drop_removed()
        rows = self._rows
        size = sizing.next_size(self._roster.geometry, rows.size, rows.count, 0, may_shrink=True)
        if size != rows.size:
            rows.resize(size, rows.state, self._watch)

    @property
    def _target(self) -> LoadedModel:
        return self._policy.target

    @property
    def _is_queued(self) -> bool:
        return bool(self._roster.queue or self._prefilled.count)

    @property
    def _capacity(self) -> int:
        return self._roster.footprint.prefix + self._roster.capacity + self._spare_slots

    @property
    def _stragglers(self) -> int:
        roster = self._roster
        row_slots = sum(self._rows.widths) + self._roster.capacity
        return sizing.stragglers(roster.geometry, self._rows.size, row_slots, roster.least_need)

    @property
    def _sampling(self) -> list:
        return [sample and sample.request.options.sampling for sample in self._rows.samples]

    def _constraints(self) -> TokenAutomata | None:
        """The automata of the slots' constraints. A free slot borrows another slot's."""
        if (first := self._first_requests[0].prompt.constraint) is None:
            return None
        own: list = [sample and sample.request.prompt.constraint for sample in self._rows.samples]
        spare = next(filter(None, own), first)
        if (tables := [table or spare for table in own]) != self._tables:
            self._tables = tables
            self._automata = TokenAutomata.of(self._tables, self._automata)
        return self._automata

    def _with_rows(self, decoder: Any) -> Any:
        """The decoder with each slot's sampling settings and constraint."""
        decoder = _with_sampling(decoder, self._sampling)
        constraints = self._constraints()
        return decoder if constraints is None else decoder.with_constraint(constraints)

    def _placed_decoder(self) -> Any:
        """`decoder`, whose arrays are copied to the devices only when they change."""
        decoder = self._choice.decoder
        settings = [self._sampling, self._constraints() and self._tables]
        if self._placed[0] is not decoder or self._placed[1] != settings:
            self._placed = decoder, settings, self._prefiller.programs.place(self.decoder)
        return self._placed[2]

    def _loop(self, decoder: Any, state: PyTree) -> Callable[..., loop_program.Outcome]:
        shape: tuple = state.tokens.shape, self._rows.widths, self._choice.strategy
        shape += decoder.is_greedy, *map(np.shape, jax.tree.leaves(self._automata))
        if shape not in self._loops:
            compiler = self._prefiller.programs
            before = compiler.thread_seconds
            if self._background.is_available:
                self._background.finish(self._layout(self._choice, self._capacity).key)
            self._loops[shape], is_new = loop_program.get(compiler, self.decoder, state)
            self._compile_seconds += compiler.thread_seconds - before
            self._needs_warm_up |= is_new and self._controller.is_timed
        return self._loops[shape]

    def _choose(self, size: int, rows: int) -> Choice:
        """The controller may ask for other strategies to be compiled meanwhile."""

        def is_compiled(choice: Choice) -> bool:
            layout = self._layout(choice, self._capacity)
            return self._background.is_done(layout.key, layout.prepare)

        self._controller.is_compiled = is_compiled if self._background.is_available else None
        try:
            return self._controller.choose(size, rows)
        finally:
            self._controller.is_compiled = None  # A cycle would keep the batch's caches alive.

    def _prepare_growth(self) -> None:
        """Begins to compile the loop for longer caches, if an output may come to need them."""
        roster = self._roster
        longer = sizing.grown_capacity(roster.capacity, roster.footprint) - roster.capacity
        if longer > 0 and self._background.is_available:
            layout = self._layout(self._choice, self._capacity + longer)
            self._background.is_done(layout.key, layout.prepare)

    def _layout(self, choice: Choice, capacity: int) -> Layout:
        rows = self._rows
        decoder = self._with_rows(choice.decoder)
        first = self._first_inputs, self._first_capacity
        return Layout(decoder, *first, rows.size, tuple(rows.widths), capacity)

    def _blocks_in(self, seconds: float, stream: bool) -> int:
        blocks = self._controller.blocks_in(seconds)
        if not blocks:
            # A reader's pauses follow the clock, unless several hosts have to count alike.
            timed = self._block_seconds if stream and not hosts.are_several() else None
            blocks = int(seconds / (timed or self._guess_block_seconds()))
        profile = self._roster.geometry.profile
        is_widened = profile.widens_weights and self._target.backend.dtype != "float32"
        return max(blocks, _BLOCKS_PER_WIDENING if is_widened and not stream else 1)

    def _guess_block_seconds(self) -> float:
        """Estimates a block's time without a clock, so that runs with a fixed γ repeat."""
        rows = self._rows.size
        gamma = self._choice.decoder.gamma
        if self._roster.geometry.profile.skips_unused:
            rows = self._rows.count
            gamma = min(gamma, _TYPICAL_GAMMA)
        return self._pass_seconds(rows * self._options.num_beams * (gamma + 1))

    @functools.cached_property
    def _pass_seconds(self) -> Callable[[int], float]:
        return self._policy.planner.timing.decoding

    def _collect(
        self, view: PyTree, blocks: int, seconds: float | None, stream: bool
    ) -> list[Request]:
        """Hands each ended sequence to its request, and with `stream` the others too.

        `seconds` is None for a program's first run, which says nothing about its speed.
        """
        samples = self._rows.samples
        gamma = self._choice.decoder.gamma
        watch = self._watch
        occupied = [(place, sample) for place, sample in enumerate(samples) if sample]
        lengths = (view.length - view.start).tolist()
        calls = view.calls.tolist()
        new_tokens = [lengths[place] - sample.tokens for place, sample in occupied]
        new_calls = [calls[place] - sample.calls for place, sample in occupied]
        token_seconds = watch.unshared_seconds / max(1, sum(new_tokens))
        watch.unshared_seconds = 0.0
        watch.stats.slots += blocks * len(samples)
        watch.stats.live_slots += sum(new_calls)
        if self._needs_warm_up or seconds is None:
            self._needs_warm_up = False
            self._setup_seconds += seconds or 0
        elif any(new_tokens):
            spent = self._setup_seconds, self._compile_seconds
            self._controller.observe(LoopCall(seconds, new_tokens, new_calls, *spent))
            self._setup_seconds = self._compile_seconds = 0.0

        finished = []
        for place, sample in occupied:
            sample.seconds += token_seconds * (lengths[place] - sample.tokens)
            sample.tokens = lengths[place]
            sample.calls = calls[place]
            sample.draft = self.draft if gamma else sample.draft
            request = sample.request
            has_ended = not view.live[place]
            if stream or has_ended or request.is_streamed:
                completion = read_completion(view, place, gamma, sample.seconds, sample.draft)
                request.completions[sample.number] = completion
            if fault := view.fault[place]:
                request.error = Error(FAULTS[Fault(fault)])
                self._prefiller.forget_all()  # On XLA, a NaN in an entry would spread.
            elif has_ended:
                self._controller.observe_output(sample.tokens)
                self._remember_reply(view, place)
            if has_ended:
                samples[place] = None
                request.unfinished -= 1
                finished += [request] * request.is_finished
        return finished

    def _remember_reply(self, view: PyTree, place: int) -> None:
        """Adds the output to the prefix cache, since a chat's next turn begins with it."""
        decoder = self._choice.decoder
        if isinstance(decoder, loop.Decoder) and not (self._target.has_encoder or self._is_queued):
            read = view.tokens[place, : view.length[place] - 1].tolist()
            target: Any = decoder.target
            self._prefiller.remember(target, read, self._rows.state.target, place)

    def _drop_removed(self) -> None:
        if self._rows.keep(self._roster.requests):
            self._rows.stop_free_rows(self._watch)
        if self._prefilled.keep(self._roster.requests) and not self._prefilled.count:
            self._prefilled.state = None

    def _arrange_slots(self) -> None:
        """Stops removed rows, revises the size, strategy and caches, and fills free slots."""
        self._drop_removed()
        rows = self._rows
        roster = self._roster
        size, in_use = self._next_size()
        choice = self._choose(size, in_use)
        roster.is_closed = self._controller.is_outdated
        has_switched = choice.strategy != self._choice.strategy
        self._needs_warm_up |= has_switched and self._controller.is_timed
        self._choice = choice
        self._spare_slots = max(self._spare_slots, choice.decoder.spare_slots)
        if self._is_cache_full:
            roster.capacity = sizing.grown_capacity(roster.capacity, roster.footprint)
            self._is_cache_full = False
        shape = roster.footprint.widths, self._capacity
        has_grown = shape != (rows.widths, rows.state.tokens.shape[-1])
        if has_grown or size != rows.size:
            self._follow_draft(rows)
            rows.resize(size, self._grown_state() if has_grown else rows.state, self._watch)
            rows.widths = roster.footprint.widths
            if has_grown:
                self._prepare_growth()
        while self._is_queued and rows.count < in_use:
            self._fill_slots(in_use - rows.count)
        if self._choice.strategy != PLAIN:
            self._follow_draft(rows)

    def _next_size(self) -> tuple[int, int]:
        """The batch's next size, and how many of those rows will be in use."""
        rows = self._rows
        roster = self._roster
        copies = self._options.samples
        requests = wanted = 0
        if self._is_queued:
            begun = -(-(rows.count + self._prefilled.count) // copies)
            requests = min(begun + len(roster.queue), roster.footprint.max_size)
            wanted = sizing.padded_size(roster.geometry, requests, self._options.batch_size)
        # Rows that grow have to move anyway, so free slots never grow with them.
        grows = self._is_cache_full or roster.footprint.widths != rows.widths
        may_shrink = grows or self._straggling_blocks >= sizing.BLOCKS_BEFORE_SHRINKING
        if may_shrink:
            self._straggling_blocks = 0
        size = sizing.next_size(roster.geometry, rows.size, rows.count, wanted * copies, may_shrink)
        return size, min(size, max(rows.count, requests * copies))

    def _grown_state(self) -> PyTree:
        """The shapes of a state with the roster's widths and capacity."""
        inputs = shapes.widened(self._first_inputs.inputs, self._roster.footprint.widths)
        widened = self._first_inputs._replace(inputs=inputs)
        capacity = self._capacity
        return jax.eval_shape(lambda decoder: decoder.start(widened, capacity), self.decoder)

    def _fill_slots(self, most: int) -> None:
        if not self._prefilled.count:
            roster = self._roster
            geometry = self._roster.geometry
            size = min(len(self._first_inputs.index), self._rows.size // self._options.samples)
            size = sizing.round_up(max(1, size // _PREFILL_RATIO), geometry.replicas)
            requests = [roster.queue.popleft() for _ in range(min(size, len(roster.queue)))]
            inputs = shapes.batch_inputs(requests, size, self._target, geometry)
            self._prefilled = Rows.of(requests, size, shapes.widths_of(inputs.inputs))
            capacity = self._prefilled.widths[1] + geometry.profile.first_capacity
            self._prefill(self._prefilled, requests, inputs, capacity)
        self._follow_draft(self._rows)
        self._follow_draft(self._prefilled)
        self._rows.take(self._prefilled, most, self._watch)

    def _follow_draft(self, rows: Rows) -> None:
        """Gives the rows a state for the current draft. A draft catches up with their outputs."""
        if rows.draft == self.draft:
            return
        rows.state = rows.state.replace(drafter=None)
        rows.draft = self.draft
        if self._choice.strategy == PLAIN:
            return
        prompts = [sample.request.prompt if sample else _NO_PROMPT for sample in rows.samples]
        inputs = shapes.widened(shapes.to_inputs(prompts, len(prompts), self._target), rows.widths)
        capacity = rows.state.tokens.shape[-1]
        drafter = self.decoder.drafter
        first_runs = programs.first_runs()
        with self._watch.timing() as elapsed:
            state = states.start_drafter(self._prefiller, drafter, prompts, inputs, capacity)
            rows.state = rows.state.replace(drafter=jax.block_until_ready(state))
        if programs.first_runs() == first_runs:
            self._setup_seconds += elapsed()

    def _prefill(
        self, rows: Rows, requests: Sequence[Request], inputs: BatchInputs, capacity: int
    ) -> None:
        """Gives the rows their first state."""
        decoder = self._choice.decoder
        prompts = [request.prompt for request in requests]
        backlog = self._roster.backlog
        first_runs = programs.first_runs()
        with self._watch.timing() as elapsed:
            started = states.start(self._prefiller, decoder, prompts, inputs, capacity, backlog)
            rows.state, cached_by_model = jax.block_until_ready(started)
        rows.draft = self.draft
        self._watch.stats.prefill_seconds += elapsed()
        for request, cached in zip(requests, cached_by_model[0], strict=True):  # The target's.
            request.cached_tokens = min(cached, len(request.prompt.tokens))
        if programs.first_runs() == first_runs and not any(map(any, cached_by_model)):
            self._controller.observe_prefill(elapsed(), sum(len(p.tokens) for p in prompts) or 1)


def _with_sampling(decoder: Any, rows: list) -> Any:
    """`rows` has each slot's settings, or None."""
    if not any(row and row.temperature for row in rows):
        return decoder
    settings = np.array([row or (0, 0, 1, 0) for row in rows], np.float32)
    return decoder.with_sampling(Sampling(*settings.T))


def _first_size(roster: Roster) -> int:
    """The batch's first size, in requests. A caller's last batch takes the shape of its earlier
    ones, unless that is wasteful."""
    geometry = roster.geometry
    footprint = roster.footprint
    count = footprint.max_size if geometry.is_rigid else len(roster.requests)
    most = roster.first.options.batch_size
    usual = sizing.padded_size(geometry, max(count, min(roster.peak, footprint.max_size)), most)
    row_slots = sum(footprint.widths) + roster.capacity
    is_wasteful = count <= sizing.stragglers(geometry, usual, row_slots, roster.least_need)
    return sizing.padded_size(geometry, count, most) if is_wasteful else usual
