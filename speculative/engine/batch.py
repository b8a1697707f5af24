"""A running batch: the host's side of the compiled loop.

It starts with room for a typical output, so a large length limit costs nothing. Between calls of
the loop, queued requests take free slots, and the rows move to a larger or smaller batch or to
longer caches as they need.
"""

import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from speculative.decoding import loop
from speculative.decoding.rules import FAULTS, Fault
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import BatchInputs
from speculative.engine import shapes
from speculative.engine.programs import Programs
from speculative.engine.request import Request, read_completion
from speculative.errors import Error
from speculative.kernels.layout import to_host, wait_for_other_hosts
from speculative.models.model import LoadedModel
from speculative.policy import Choice, GammaController
from speculative.timing import ModelTiming, profile_of

# Of the target's estimated work in one call of the loop, which cannot be interrupted. A call for
# each block would cost a tenth of the speed.
_CALL_SECONDS = 0.8
_USUAL_GAMMA = 7  # Where unused draft slots are free, γ is only a cap.
_CAPACITY_GROWTH = 4
_STRAGGLER_SHARE = 8  # One row in so many may be left when the others have ended …
_BLOCKS_BEFORE_SHRINKING = 24  # … for this many blocks, before a smaller program is compiled.
_IDLE_SHARE = 16  # While requests are queued, one slot in so many may stand empty.
_PREFILL_SHARE = 4  # Queued requests are prefilled in groups of the batch's size over this.
_WIDTH_RANGE = 4  # Inputs this many times narrower than a batch's get a batch of their own.


@dataclasses.dataclass
class Stats:
    """Totals over a scheduler's batches. Times leave compilation out."""

    seconds: float = 0.0
    prefill_seconds: float = 0.0
    slots: int = 0  # Rows in the target's passes, padding included.
    live_slots: int = 0


@dataclasses.dataclass
class _Sequence:
    """One sample of a request, and what the host last saw of it."""

    request: Request
    sample: int
    tokens: int = 0
    calls: int = 0
    seconds: float = 0.0
    has_drafted: bool = False


class Batch:
    """Its requests share all settings but their sampling, seed and limit.

    It starts with `size` slots for requests, and may grow to `max_size`.
    """

    def __init__(
        self,
        programs: Programs,
        target: LoadedModel,
        choice: Choice,
        requests: Sequence[Request],
        size: int,
        max_size: int,
        stats: Stats,
    ) -> None:
        self._programs, self._target, self._choice, self._stats = programs, target, choice, stats
        self._profile, self._options = profile_of(target.backend), requests[0].options
        self._step_seconds = ModelTiming.of(target).decoding
        self.draft, self._gamma = choice.draft, GammaController(choice.decoder)
        self._size, self._max_size = size, max_size
        self._first_inputs = self._inputs(requests, size)  # Their shapes bound all later ones'.
        self.width = shapes.input_width([request.prompt for request in requests], target)
        self._longest_output = max(request.limit for request in requests)
        self._room = self._profile.first_capacity  # For new tokens.

        self._state: PyTree = None
        self._slots = self._sequences(requests, size)  # None marks a free slot.
        self._queue: collections.deque[Request] = collections.deque()
        self._prefilled_state: PyTree = None  # Of sequences that have no slot yet.
        self._prefilled: list[_Sequence | None] = []
        self._loops: dict[tuple, Callable] = {}
        self._straggling_blocks, self._unshared_seconds = 0, 0.0
        self._is_cache_full = self._has_removed = False

    @property
    def decoder(self) -> Any:
        """With the current γ, and a row of sampling settings for each slot."""
        decoder: Any = self._choice.decoder
        if decoder.gamma != self._gamma.gamma:
            decoder = decoder.replace(gamma=self._gamma.gamma)
        rows = [slot and slot.request.options.sampling for slot in self._slots]
        if not any(row and row.temperature for row in rows):
            return decoder
        settings = np.array([row or (0, 0, 1, 0) for row in rows], np.float32)
        return decoder.with_sampling(Sampling(*settings.T))

    @property
    def is_finished(self) -> bool:
        return not (any(self._slots) or self._is_queued)

    def fits(self, request: Request) -> bool:
        width = shapes.input_width([request.prompt], self._target)
        return width <= self.width < width * _WIDTH_RANGE

    def add(self, request: Request) -> None:
        self._queue.append(request)
        self._longest_output = max(self._longest_output, request.limit)

    def remove(self, request: Request) -> None:
        if request in self._queue:
            self._queue.remove(request)
        for sequences in (self._slots, self._prefilled):
            for place, sequence in enumerate(sequences):
                if sequence and sequence.request is request:
                    sequences[place], self._has_removed = None, True

    def prefill(self) -> PyTree:
        """The state of the first requests."""
        return self._prefill(self._first_inputs)

    def compile(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        """The prefill and the loop, with room for the longest output. Shapes are enough."""
        self._room = self._longest_output
        return self._compile()

    def step(self, stream: bool) -> list[Request]:
        """One call of the loop. Gives the requests that it finished."""
        if self._state is None:
            self._state = self._prefill(self._first_inputs, before_loop=True)
        self._arrange_slots()
        live, size = self._live_count, len(self._slots)
        stragglers = size // _STRAGGLER_SHARE * self._can_shrink
        max_blocks = 1 if stream else self._blocks_in_a_call()
        if self._is_queued:
            min_live = min(live, size - size // _IDLE_SHARE)
        elif live > stragglers:
            min_live = stragglers + 1
        else:
            patience = max(1, _BLOCKS_BEFORE_SHRINKING - self._straggling_blocks)
            min_live, max_blocks = 1, min(max_blocks, patience)

        decoder = self.decoder
        arguments = decoder, self._state, np.int32(max_blocks), np.int32(min_live)
        shape = size, self._room, decoder.gamma, decoder.is_greedy
        if shape not in self._loops:
            self._loops[shape] = self._programs.get(loop.run, *arguments, donate=(1,))
        blocks, self._state = self._timed(self._loops[shape], *arguments)
        blocks, view = to_host((blocks, self._state.without_caches()))

        self._is_cache_full = bool(loop.cache_is_full(decoder, view))
        self._straggling_blocks = (self._straggling_blocks + int(blocks)) * (live <= stragglers)
        return self._collect(view, int(blocks), stream)

    @property
    def _live_count(self) -> int:
        return sum(map(bool, self._slots))

    @property
    def _is_queued(self) -> bool:
        return bool(self._queue) or any(self._prefilled)

    @property
    def _can_shrink(self) -> bool:
        return not self._is_queued and len(self._slots) > self._target.backend.replicas

    def _blocks_in_a_call(self) -> int:
        """From estimates and not from a clock, so that all hosts of a pod agree."""
        rows, gamma = len(self._slots), self._gamma.gamma
        if self._profile.skips_unused:
            rows, gamma = self._live_count, min(gamma, _USUAL_GAMMA)
        tokens = rows * self._options.num_beams * (gamma + 1)
        blocks = max(1, int(_CALL_SECONDS / self._step_seconds(tokens)))
        return min(blocks, self._gamma.blocks_until_review)

    def _collect(self, view: PyTree, blocks: int, stream: bool) -> list[Request]:
        """Hands each ended sequence to its request, and with `stream` the others too."""
        occupied = [(place, slot) for place, slot in enumerate(self._slots) if slot]
        lengths, calls, gamma = (
            (view.length - view.start).tolist(),
            view.calls.tolist(),
            self._gamma.gamma,
        )
        new_tokens = sum(lengths[place] - sequence.tokens for place, sequence in occupied)
        new_calls = sum(calls[place] - sequence.calls for place, sequence in occupied)
        token_seconds, self._unshared_seconds = self._unshared_seconds / max(1, new_tokens), 0.0
        finished = []
        for place, sequence in occupied:
            sequence.seconds += token_seconds * (lengths[place] - sequence.tokens)
            sequence.tokens, sequence.calls = lengths[place], calls[place]
            sequence.has_drafted |= gamma > 0
            request, has_ended = sequence.request, not view.live[place]
            if stream or has_ended:
                draft = self.draft if sequence.has_drafted else "none"
                completion = read_completion(view, place, gamma, sequence.seconds, draft)
                request.completions[sequence.sample] = completion
            if fault := view.fault[place]:
                request.error = Error(FAULTS[Fault(fault)])
            if has_ended:
                self._slots[place], request.unfinished = None, request.unfinished - 1
                finished += [request] * request.is_finished
        self._stats.slots += blocks * len(self._slots)
        self._stats.live_slots += new_calls
        self._gamma.observe(len(self._slots), blocks, new_tokens, new_calls)
        return finished

    def _arrange_slots(self) -> None:
        """Stops removed rows, resizes the batch and its caches, and fills free slots."""
        if self._has_removed:
            occupied = np.array([slot is not None for slot in self._slots])
            self._state, self._has_removed = self._run(_keep_live, self._state, occupied), False
        size, samples = len(self._slots), self._options.samples
        is_straggling = self._straggling_blocks >= _BLOCKS_BEFORE_SHRINKING
        if self._can_shrink and (self._is_cache_full or is_straggling):
            size = shapes.padded_batch_size(self._live_count, self._target, most=size)
            self._straggling_blocks = 0
        elif self._is_queued:
            rows = self._live_count + sum(map(bool, self._prefilled))
            wanted = min(-(-rows // samples) + len(self._queue), self._max_size)
            needed = shapes.padded_batch_size(wanted, self._target, self._options.batch_size)
            size = max(size, needed * samples)
        if self._is_cache_full:
            self._room = min(self._room * _CAPACITY_GROWTH, shapes.bucket(self._longest_output))
        if self._is_cache_full or size != len(self._slots):
            self._resize(size)
        while self._is_queued and not all(self._slots):
            self._fill_slots()

    def _resize(self, size: int) -> None:
        """Moves the live rows to a state of that size and of the current capacity."""
        if size != len(self._slots):
            self._gamma.resize(size)
        kept = [place for place, slot in enumerate(self._slots) if slot]
        self._slots = [self._slots[place] for place in kept] + [None] * (size - len(kept))
        inputs, capacity = self._first_inputs, self._capacity(self._first_inputs)
        abstract = jax.eval_shape(lambda decoder: decoder.start(inputs, capacity), self.decoder)
        new_shapes = tuple((size, *array.shape[1:]) for array in jax.tree.leaves(abstract))
        arguments = self._state, _padded(kept, size, -1)
        program = self._programs.get(_gather_rows, *arguments, new_shapes=new_shapes)
        self._state, self._is_cache_full = self._timed(program, *arguments), False

    def _fill_slots(self) -> None:
        if not any(self._prefilled):
            size = max(1, self._size // _PREFILL_SHARE)
            size = shapes.round_up(size, self._target.backend.replicas)
            requests = [self._queue.popleft() for _ in range(min(size, len(self._queue)))]
            self._prefilled_state = self._prefill(self._inputs(requests, size))
            self._prefilled = self._sequences(requests, size)
        ready = (row for row, sequence in enumerate(self._prefilled) if sequence)
        free = (place for place, slot in enumerate(self._slots) if not slot)
        places = np.full(len(self._prefilled), len(self._slots), np.int32)
        for row, place in list(zip(ready, free, strict=False)):
            places[row], self._slots[place], self._prefilled[row] = (
                place,
                self._prefilled[row],
                None,
            )
        self._state = self._run(_insert_rows, self._state, self._prefilled_state, places)

    def _prefill(self, inputs: BatchInputs, before_loop: bool = False) -> PyTree:
        began, known = self._stats.seconds, self._programs.count
        arguments = self._choice.decoder.for_start(), inputs
        program = self._programs.get(loop.start, *arguments, capacity=self._capacity(inputs))
        if before_loop and self._programs.count > known:
            # The loop will be new too. Compiling it before the caches exist lowers the peak memory.
            self._compile()
        state = self._timed(program, *arguments)
        self._stats.prefill_seconds += self._stats.seconds - began
        return state

    def _compile(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        inputs, decoder = self._first_inputs, self.decoder
        arguments, capacity = (decoder.for_start(), inputs), self._capacity(inputs)
        prefill = self._programs.compile(loop.start, *arguments, capacity=capacity)
        limits = np.int32(0), np.int32(0)
        run = self._programs.compile(loop.run, decoder, prefill.out_info, *limits, donate=(1,))
        return prefill, run

    def _inputs(self, requests: Sequence[Request], size: int) -> BatchInputs:
        return BatchInputs(
            shapes.to_inputs([request.prompt for request in requests], size, self._target),
            max_new_tokens=_padded([request.limit for request in requests], size),
            seed=_padded([request.options.seed or 0 for request in requests], size, 0, np.uint32),
            index=_padded([request.prompt.index for request in requests], size),
        )

    def _sequences(self, requests: Sequence[Request], size: int) -> list[_Sequence | None]:
        samples = self._options.samples
        sequences = [_Sequence(request, i) for request in requests for i in range(samples)]
        return [*sequences, *[None] * (size * samples - len(sequences))]

    def _capacity(self, inputs: BatchInputs) -> int:
        return inputs.inputs.prefix.shape[1] + self._room + self._choice.decoder.spare_slots

    def _run(self, function: Callable, *arguments: PyTree) -> PyTree:
        """The first argument is a state, which is updated in place."""
        return self._timed(self._programs.get(function, *arguments, donate=(0,)), *arguments)

    def _timed(self, program: Callable, *arguments: object) -> PyTree:
        wait_for_other_hosts()
        began = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self._unshared_seconds += (seconds := time.perf_counter() - began)
        self._stats.seconds += seconds
        return result


def _padded(values: list[int], size: int, filler: int = 0, dtype: type = np.int32) -> Any:
    return np.array(values + [filler] * (size - len(values)), dtype)


def _keep_live(state: PyTree, rows: Bool[Array, " batch"]) -> PyTree:
    return state.replace(live=state.live & rows)


def _gather_rows(state: PyTree, rows: Int[Array, " batch"], *, new_shapes: tuple) -> PyTree:
    """A row of −1 is padding. Axes that grow are padded with zeros."""
    arrays, structure = jax.tree.flatten(state)
    moved = [_pad_to(array[rows], shape) for array, shape in zip(arrays, new_shapes, strict=True)]
    return _keep_live(jax.tree.unflatten(structure, moved), rows >= 0)


def _insert_rows(state: PyTree, new: PyTree, places: Int[Array, " new"]) -> PyTree:
    """Writes each new row at its place, unless that is past the end."""

    def put(array: Array, rows: Array) -> Array:
        return array.at[places].set(_pad_to(rows, (len(rows), *array.shape[1:])), mode="drop")

    return jax.tree.map(put, state, new)


def _pad_to(array: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
