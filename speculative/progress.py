"""Progress on standard error, shown only when that is a terminal."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@functools.cache
def _display() -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal or console.is_jupyter,
    )


@contextlib.contextmanager
def bar(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Shows a bar, and gives the function that advances it. Without a total it only pulses."""
    display = _display()
    task = display.add_task(description, total=total)
    if not display.disable:
        display.start()
    try:
        yield functools.partial(display.advance, task)
    finally:
        display.remove_task(task)
        if not display.tasks and not display.disable:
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
