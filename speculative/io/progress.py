"""Progress on standard error: bars in a terminal, and an occasional line in a log."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from speculative.errors import logger


@functools.cache
def _display() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )


@contextlib.contextmanager
def bar(
    description: str, total: int | None = None, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Shows a bar, and yields the function that advances it. Without a total the bar pulses."""
    display = _display()
    if not shown or not logger.isEnabledFor(logging.WARNING):
        yield lambda count=1, timed=True: None
        return
    if not sys.stderr.isatty():
        estimate = TimeLeft(total)
        yield lambda count=1, timed=True: estimate.advance(description, count, timed)
        return
    task = display.add_task(description, total=total)
    display.start()
    try:
        yield lambda count=1, timed=True: display.advance(task, count)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Clears the bars while results are printed to the same terminal."""
    display = _display()
    showing = display.live.is_started
    if showing:
        display.stop()
    try:
        yield
    finally:
        if showing:
            display.start()


class TimeLeft:
    """Prints a long job's progress and remaining time at intervals, as plain lines."""

    _QUIET_SECONDS = 15

    def __init__(self, total: float | None) -> None:
        self._total = total
        self._done = 0.0
        self._timed = 0.0
        self._began = self._printed = time.monotonic()

    def advance(self, label: str, work: float, timed: bool) -> None:
        """Work that a resumed run skips is not `timed`, and stays out of the estimate."""
        self._done += work
        self._timed += work * timed
        now = time.monotonic()
        is_due = self._timed and now - self._printed >= self._QUIET_SECONDS
        if not is_due or not logger.isEnabledFor(logging.WARNING):
            return
        self._printed = now
        if self._total:
            left = max(0, self._total - self._done) * (now - self._began) / self._timed
            share = min(1, self._done / self._total)
            print(f"{share:4.0%} {label}; about {left / 60:.0f} min left", file=sys.stderr)
        else:
            print(f"{label}: {self._done:.0f} done", file=sys.stderr)
