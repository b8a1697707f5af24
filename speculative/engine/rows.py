"""A batch's sequences with their state on the device, and the moves that rearrange them."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from speculative.engine import slots
from speculative.engine.programs import Programs
from speculative.engine.request import Request
from speculative.engine.shapes import padded_column
from speculative.hardware import clock
from speculative.kernels.partitioning import wait_for_other_hosts
from speculative.policy.strategies import PLAIN


@dataclasses.dataclass
class Stats:
    """Totals over a scheduler's batches. Times leave compilation out."""

    seconds: float = 0.0
    prefill_seconds: float = 0.0
    slots: int = 0  # Rows in the target's passes, padding included.
    live_slots: int = 0


@dataclasses.dataclass
class Stopwatch:
    """Times one batch's programs."""

    programs: Programs
    stats: Stats
    unshared_seconds: float = 0.0  # The time that has not been shared among sequences yet.

    @contextlib.contextmanager
    def timing(self) -> Iterator[Callable[[], float]]:
        """Adds the time, less this thread's compiling, to the totals. Its value gives that time."""
        wait_for_other_hosts()
        began = clock.now() - self.programs.thread_seconds
        seconds = 0.0
        yield lambda: seconds
        seconds = clock.now() - self.programs.thread_seconds - began
        self.unshared_seconds += seconds
        self.stats.seconds += seconds

    def run(self, function: Callable, *arguments: PyTree, **keywords: Any) -> PyTree:
        with self.timing():
            return jax.block_until_ready(self.programs.run(function, *arguments, **keywords))


@dataclasses.dataclass
class Sample:
    """One sequence of a request, and what the host last saw of it."""

    request: Request
    number: int
    tokens: int = 0
    calls: int = 0
    seconds: float = 0.0
    draft: str = PLAIN.draft  # The latest draft that proposed tokens for it.


@dataclasses.dataclass
class Rows:
    samples: list[Sample | None]  # None marks a free slot.
    widths: tuple[int, ...]  # The widths of the padded source and prefix.
    state: PyTree = None
    draft: str = PLAIN.draft  # The draft whose state is in `state.drafter`.

    @classmethod
    def of(cls, requests: Sequence[Request], size: int, widths: tuple[int, ...]) -> "Rows":
        """Rows for `size` requests, of which these are the first."""
        copies = requests[0].options.samples
        samples = [Sample(request, number) for request in requests for number in range(copies)]
        return cls([*samples, *[None] * (size * copies - len(samples))], widths)

    @property
    def size(self) -> int:
        return len(self.samples)

    @property
    def count(self) -> int:
        return sum(map(bool, self.samples))

    def keep(self, requests: Container[Request]) -> bool:
        """Frees the slots of all other requests, and says whether there were any."""
        before = self.count
        self.samples = [
            sample if sample and sample.request in requests else None for sample in self.samples
        ]
        return self.count < before

    def stop_free_rows(self, watch: Stopwatch) -> None:
        occupied = np.array([sample is not None for sample in self.samples])
        self.state = watch.run(slots.keep_live, self.state, occupied, donate=(0,))

    def resize(self, size: int, like: PyTree, watch: Stopwatch) -> None:
        """Moves the live rows to a state of that size, with rows as large as those of `like`."""
        new_shapes = tuple((size, *array.shape[1:]) for array in jax.tree.leaves(like))
        kept = [place for place, sample in enumerate(self.samples) if sample]
        order = padded_column(kept, size, filler=-1)
        self.state = watch.run(slots.gather_rows, self.state, order, new_shapes=new_shapes)
        self.samples = [self.samples[place] for place in kept] + [None] * (size - len(kept))

    def take(self, new: "Rows", most: int, watch: Stopwatch) -> None:
        """Moves up to `most` of the new rows into free slots."""
        ready = [row for row, sample in enumerate(new.samples) if sample][:most]
        free = [place for place, sample in enumerate(self.samples) if not sample]
        places = np.full(new.size, self.size, np.int32)
        for row, place in zip(ready, free, strict=False):
            places[row] = place
            self.samples[place] = new.samples[row]
            new.samples[row] = None
        arguments = self.state, new.state, places
        self.state = watch.run(slots.insert_rows, *arguments, donate=(0,), written=new.widths[1])
        if not new.count:
            new.state = None
