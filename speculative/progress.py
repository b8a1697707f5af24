"""Progress on standard error, shown only when that is a terminal."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@functools.cache
def _display() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )


@contextlib.contextmanager
def bar(
    description: str, total: int | None = None, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Shows a bar, and gives the function that advances it. Without a total it only pulses."""
    display = _display()
    if not shown or not sys.stderr.isatty():
        yield lambda count=1: None
        return
    task = display.add_task(description, total=total)
    display.start()
    try:
        yield functools.partial(display.advance, task)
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
