"""One batch, from its prompts to its tokens.

The loop starts with room for a typical output, so a large length limit costs nothing. Rows that
outgrow it, or outlast the rest of their batch, move on to a loop of a shape that suits them.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from speculative.decoding import loop, state
from speculative.errors import Error
from speculative.models.network import Network
from speculative.running.batching import Batch, bucket, to_inputs
from speculative.running.programs import Programs

_NATIVE_ROOM, _XLA_ROOM = 256, 128  # New tokens. XLA attends to all of it, filled or not.
_ROOM_GROWTH = 4
_STRAGGLER_SHARE = 8  # One row in so many may be left when the others have ended …
_PATIENCE = 24  # … for this many blocks, before a smaller program is worth compiling.
_UNLIMITED = 2**31 - 1


class Row(NamedTuple):
    """What has been generated for one prompt."""

    tokens: list[int]
    origin: list[int]
    calls: int
    drafted: int


class Job:
    def __init__(
        self,
        programs: Programs,
        decoder_for: Callable[[int], loop.Decoder],
        batch: Batch,
        max_new_tokens: int,
        seed: int,
    ) -> None:
        self.seconds = self.prefill_seconds = 0.0  # Without compilation.
        self.rows = [Row([], [], 0, 0)] * len(batch.prompts)
        self._programs, self._decoder_for = programs, decoder_for
        self._decoder = decoder_for(batch.size)
        self._max_new_tokens = max_new_tokens
        target = self._decoder.target
        assert isinstance(target, Network)
        self._room = _NATIVE_ROOM if target.backend.native else _XLA_ROOM
        self._inputs = to_inputs(batch, target)
        # For each row of the state, its place in the batch, or −1 for a filler.
        self._places = _padded(np.arange(len(batch.prompts)), batch.size, -1)
        limits = np.where(self._places >= 0, max_new_tokens, 0).astype(np.int32)
        indices = _padded([prompt.index for prompt in batch.prompts], batch.size, 0)
        self._row_arguments = (self._inputs, limits, np.uint32(seed), indices)

    def start(self, room: int = 0) -> state.State:
        """Reads the prompts, into buffers that hold at least `room` new tokens."""
        self._room = max(self._room, room)
        arguments = (self._decoder.target, self._decoder.drafter, *self._row_arguments)
        start = self._programs.get(state.start, *arguments, capacity=self._capacity())
        current = self._timed(start, *arguments)
        self.prefill_seconds = self.seconds
        return current

    def finish(self) -> None:
        for _ in self.run(block_by_block=False):
            pass

    def run(self, block_by_block: bool) -> Iterator[None]:
        """Decodes, yielding whenever `rows` has grown."""
        current = self.start()
        while True:
            stragglers = len(self._places) // _STRAGGLER_SHARE
            current = self._advance(current, 1 if block_by_block else _UNLIMITED, stragglers)
            if stragglers:
                current = self._advance(current, _PATIENCE, 0)
            view = self._read(current)
            yield
            if not view.live.any():
                return
            cramped = bool(state.is_cramped(view, self._decoder.gamma))
            if cramped or view.live.sum() <= stragglers:
                current = self._move(current, np.flatnonzero(view.live), grow=cramped)

    def _capacity(self) -> int:
        return self._inputs.prefix.shape[1] + self._room

    def _timed(self, program: Callable, *arguments: object) -> state.State:
        began = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self.seconds += time.perf_counter() - began
        return result

    def _advance(self, current: state.State, max_blocks: int, stragglers: int) -> state.State:
        arguments = (self._decoder, current, np.int32(max_blocks), np.int32(stragglers))
        return self._timed(self._programs.get(loop.run, *arguments, donate=(1,)), *arguments)

    def _read(self, current: state.State) -> state.State:
        """Fills `rows`, and returns the state's small arrays on the host."""
        # Copies, because a view of a buffer would keep it from being donated.
        small = current.replace(key=None, target=None, drafter=None, record=None)
        view = jax.tree.map(np.array, small)
        if view.broken.any():
            raise Error(
                "The target's logits are not numbers, so its weights are damaged or overflow; "
                "download them again, or use dtype float32."
            )
        for row, place in enumerate(self._places):
            if place >= 0:
                output = slice(self._inputs.prefix_length[place], view.length[row])
                tokens, origin = (
                    view.tokens[row, output].tolist(),
                    view.origin[row, output].tolist(),
                )
                self.rows[place] = Row(tokens, origin, int(view.calls[row]), int(view.drafted[row]))
        return view

    def _move(self, current: state.State, live: np.ndarray, grow: bool) -> state.State:
        if grow:
            self._room = min(self._room * _ROOM_GROWTH, bucket(self._max_new_tokens))
        size = min(bucket(len(live)), len(self._places))
        if self._decoder.drafter is not None:  # Fewer rows leave room for a longer draft.
            self._decoder = self._decoder_for(size)
        rows = _padded(live, size, -1)
        self._places = np.where(rows >= 0, self._places[rows], -1)
        like = jax.tree.map(lambda a: a[:size] if a.ndim else a, self._row_arguments)
        start = functools.partial(state.start, capacity=self._capacity())
        shapes = jax.eval_shape(start, self._decoder.target, self._decoder.drafter, *like)
        shapes = tuple(array.shape for array in jax.tree.leaves(shapes))
        return self._timed(
            self._programs.get(state.move, current, rows, shapes=shapes), current, rows
        )


def _padded(values: np.ndarray | list[int], size: int, filler: int) -> np.ndarray:
    return np.pad(np.asarray(values, np.int32), (0, size - len(values)), constant_values=filler)
