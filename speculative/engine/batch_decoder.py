"""The host's side of the loop: one batch, from its prompts to its rows.

The loop starts with room for a typical output, so a large length limit costs nothing. Between its
calls, waiting prompts take the places of finished rows, and rows that outgrow their buffers or
outlast the rest move on to a loop of a shape that suits them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from speculative.decoding import loop, moving
from speculative.decoding.rules import FAULTS, Fault
from speculative.decoding.state import Request
from speculative.engine import decoders
from speculative.engine.batching import (
    Batch,
    Prompt,
    bucket,
    input_width,
    padded_size,
    round_up,
    to_inputs,
)
from speculative.engine.narrowing import Narrowing
from speculative.engine.outputs import Row, read_row
from speculative.engine.programs import Programs
from speculative.errors import Error
from speculative.kernels.layout import to_host, wait_for_other_hosts
from speculative.models.loaded import LoadedModel
from speculative.models.timing import Timing, profile_of
from speculative.options import Options

# Of the target's estimated work in one call of the loop, which cannot be interrupted. A call for
# each block would cost a tenth of the speed.
_CALL_SECONDS = 0.8
_USUAL_GAMMA = 7  # Where unused slots are free, γ is only a cap.
_CAPACITY_GROWTH = 4
_STRAGGLER_SHARE = 8  # One row in so many may be left when the others have ended …
BLOCKS_BEFORE_COMPACTING = 24  # … for this many blocks, before a smaller program is compiled.
_IDLE_SHARE = 16  # While prompts wait, one place in so many may stand empty.
_NEWCOMER_SHARE = 4  # Waiting prompts are read in groups of a batch's size over this.
_FILLER = -1


class BatchDecoder:
    """`rows` has `options.samples` entries for each prompt. Times leave compilation out."""

    def __init__(
        self,
        programs: Programs,
        target: LoadedModel,
        choice: decoders.Choice,
        batch: Batch,
        options: Options,
    ) -> None:
        self.decoder: Any = choice.decoder
        self.rows = [Row([])] * (len(batch.prompts) * options.samples)
        self.seconds = self.prefill_seconds = 0.0
        self.slots = self.live_slots = 0  # Rows in the target's passes: all, and those in use.
        self._programs, self._target, self._draft = programs, target, choice.draft
        self._batch, self._options, self._profile = batch, options, profile_of(target.backend)
        self._step_seconds = Timing.of(target).decoding
        self._room = self._profile.first_capacity  # For new tokens.
        self._places = self._row_numbers(0, batch.size)  # For each row of the state, one of `rows`.
        self._read_prompts = batch.size
        self._newcomers: PyTree = None  # Rows that have been read, and have no place yet.
        self._newcomer_rows = self._places[:0]
        self._progress = np.zeros((3, len(self.rows)))  # Each row's tokens, calls and seconds.
        self._has_drafted = np.zeros(len(self.rows), bool)  # Whether each row met the draft.
        self._longest_output = max(prompt.limit(options) for prompt in batch.prompts)
        self._loop: Callable | None = None
        self._narrowing = Narrowing(choice.decoder)

    def start(self, before_loop: bool = False) -> PyTree:
        """Reads the prompts that have a place."""
        return self._prefill(self._batch, before_loop)

    def compile(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        """The prefill and the loop, with room for the longest output. Shapes are enough."""
        self._room = self._longest_output
        return self._compile()

    def _compile(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        request = self._request(self._batch)
        arguments, capacity = (self.decoder.for_start(), request), self._capacity(request)
        prefill = self._programs.compile(loop.start, *arguments, capacity=capacity)
        limits = np.int32(0), np.int32(0)
        run = self._programs.compile(loop.run, self.decoder, prefill.out_info, *limits, donate=(1,))
        return prefill, run

    def finish(self) -> None:
        for _ in self.run():
            pass

    def run(self, block_by_block: bool = False) -> Iterator[list[int]]:
        """Decodes, and after each call of the loop yields the numbers of the rows that ended.

        Other rows are brought up to date only `block_by_block`.
        """
        state, live = self.start(before_loop=True), self._places != _FILLER
        straggling = 0
        while live.any():
            size, is_queued = len(live), self._is_queued()
            can_shrink = not is_queued and size > self._target.backend.replicas
            stragglers = size // _STRAGGLER_SHARE * can_shrink
            most = 1 if block_by_block else self._blocks_in_a_call(int(live.sum()))
            if is_queued:
                fewest = min(int(live.sum()), size - size // _IDLE_SHARE)
            elif live.sum() > stragglers:
                fewest = stragglers + 1
            else:
                fewest, most = 1, min(most, max(1, BLOCKS_BEFORE_COMPACTING - straggling))

            done, state = self._advance(state, most, fewest)
            view = self._read(state, live, every_row=block_by_block)
            yield self._places[live & ~view.live].tolist()
            straggling = (straggling + done) * (live.sum() <= stragglers)
            self.slots += done * size
            live = view.live

            if loop.cache_is_full(self.decoder, view):
                self._room = min(self._room * _CAPACITY_GROWTH, bucket(self._longest_output))
                state, live = self._move(state, live, can_shrink)
            elif live.any() and straggling >= BLOCKS_BEFORE_COMPACTING:
                (state, live), straggling = self._move(state, live, shrink=True), 0
            while self._is_queued() and not live.all():
                state, live = self._refill(state, live)
            tokens, calls, _ = self._progress.sum(-1)
            self._switch(self._narrowing.review(self.decoder, len(live), done, tokens, calls))

    def _blocks_in_a_call(self, live: int) -> int:
        """From estimates and not from a clock, so that all hosts of a pod agree."""
        rows, gamma = len(self._places), self.decoder.gamma
        if self._profile.skips_unused:
            rows, gamma = live, min(gamma, _USUAL_GAMMA)
        tokens = rows * self._options.num_beams * (gamma + 1)
        blocks = max(1, int(_CALL_SECONDS / self._step_seconds(tokens)))
        return min(blocks, self._narrowing.blocks_until_review)

    def _advance(self, state: PyTree, most_blocks: int, fewest_live: int) -> tuple[int, PyTree]:
        arguments = self.decoder, state, np.int32(most_blocks), np.int32(fewest_live)
        self._loop = self._loop or self._programs.get(loop.run, *arguments, donate=(1,))
        done, state = self._timed(self._loop, *arguments)
        return int(to_host(done)), state

    def _read(self, state: PyTree, was_live: np.ndarray, every_row: bool) -> PyTree:
        """Updates `rows`, and gives the state's small arrays on the host."""
        view = to_host(state.without_caches())
        if fault := view.fault[was_live].max():
            raise Error(FAULTS[Fault(fault)])
        tokens, calls, seconds = self._progress
        numbers = self._places[was_live]
        gained = (view.length - view.start)[was_live] - tokens[numbers]
        seconds[numbers] += (self.seconds - seconds.sum()) * gained / max(1, gained.sum())
        self.live_slots += int((view.calls[was_live] - calls[numbers]).sum())
        tokens[numbers], calls[numbers] = tokens[numbers] + gained, view.calls[was_live]
        self._has_drafted[numbers] |= self.decoder.gamma > 0
        for place in np.flatnonzero(was_live & (every_row | ~view.live)).tolist():
            row, number = read_row(view, place, self.decoder.gamma), self._places[place]
            draft = self._draft if self._has_drafted[number] else "none"
            self.rows[number] = row._replace(seconds=float(seconds[number]), draft=draft)
        return view

    def _move(self, state: PyTree, live: np.ndarray, shrink: bool) -> tuple[PyTree, np.ndarray]:
        """To buffers of the current capacity."""
        size, kept = len(live), np.flatnonzero(live)
        if shrink:
            needed = padded_size(len(kept), self._profile.batch_sizes)
            size = min(size, round_up(needed, self._target.backend.replicas))
        if size < len(live) and isinstance(self.decoder, loop.Decoder):
            self._switch(decoders.resized(self.decoder, size))
        kept = _filled(kept, size)
        self._places, self._loop = np.where(kept >= 0, self._places[kept], _FILLER), None
        request = self._request(self._batch)
        outline = jax.eval_shape(
            lambda decoder: decoder.start(request, self._capacity(request)), self.decoder
        )
        shapes = tuple((size, *array.shape[1:]) for array in jax.tree.leaves(outline))
        program = self._programs.get(moving.gather, state, kept, shapes=shapes)
        return self._timed(program, state, kept), kept >= 0

    def _is_queued(self) -> bool:
        unread = self._read_prompts < len(self._batch.prompts)
        return unread or bool((self._newcomer_rows != _FILLER).any())

    def _refill(self, state: PyTree, live: np.ndarray) -> tuple[PyTree, np.ndarray]:
        if (self._newcomer_rows == _FILLER).all():
            size = max(1, self._batch.size // _NEWCOMER_SHARE)
            size, first = round_up(size, self._target.backend.replicas), self._read_prompts
            prompts = self._batch.prompts[first : first + size]
            self._newcomers = self._prefill(
                Batch(prompts, size, input_width(prompts, self._target))
            )
            self._newcomer_rows, self._read_prompts = self._row_numbers(first, size), first + size
        waiting, free = np.flatnonzero(self._newcomer_rows != _FILLER), np.flatnonzero(~live)
        waiting, free = waiting[: len(free)], free[: len(waiting)]
        places = np.full(len(self._newcomer_rows), len(live), np.int32)
        places[waiting] = free
        self._places[free], self._newcomer_rows[waiting] = self._newcomer_rows[waiting], _FILLER
        arguments = state, self._newcomers, places
        state = self._timed(self._programs.get(moving.insert, *arguments, donate=(0,)), *arguments)
        return state, live | np.isin(np.arange(len(live)), free)

    def _switch(self, decoder: loop.Decoder) -> None:
        if decoder.gamma != self.decoder.gamma:
            self.decoder, self._loop = decoder, None

    def _prefill(self, batch: Batch, before_loop: bool = False) -> PyTree:
        request, before, known = self._request(batch), self.seconds, self._programs.count
        arguments = self.decoder.for_start(), request
        program = self._programs.get(loop.start, *arguments, capacity=self._capacity(request))
        if before_loop and self._programs.count > known:
            # The loop will be new too. Compiling it before the caches exist lowers the peak memory.
            self._compile()
        state = self._timed(program, *arguments)
        self.prefill_seconds += self.seconds - before
        return state

    def _request(self, batch: Batch) -> Request:
        prompts: Sequence[Prompt] = batch.prompts[: batch.size]
        indices = _filled([prompt.index for prompt in prompts], batch.size)
        limits = _filled([prompt.limit(self._options) for prompt in prompts], batch.size).clip(0)
        inputs, seed = to_inputs(batch, self._target), np.uint32(self._options.seed or 0)
        return Request(inputs, limits, seed, indices)  # type: ignore[arg-type]

    def _row_numbers(self, first_prompt: int, places: int) -> np.ndarray:
        samples = self._options.samples
        numbers = np.arange(first_prompt * samples, (first_prompt + places) * samples)
        return np.where(numbers < len(self.rows), numbers, _FILLER)

    def _capacity(self, request: Request) -> int:
        return request.inputs.prefix.shape[1] + self._room + self.decoder.spare_slots

    def _timed(self, program: Callable, *arguments: object) -> PyTree:
        wait_for_other_hosts()
        began = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self.seconds += time.perf_counter() - began
        return result


def _filled(values: np.ndarray | list[int], size: int) -> np.ndarray:
    return np.pad(np.asarray(values, np.int32), (0, size - len(values)), constant_values=_FILLER)
