"""Lets one thread at a time step a scheduler, and one at a time run programs on a mesh."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from speculative.kernels import Backend

_mesh = threading.Lock()
_next_on_mesh = threading.Lock()


class Turns:
    """A lock that a thread stops waiting for when it no longer needs it."""

    def __init__(self) -> None:
        self.waiters = 0
        self._changed = threading.Condition()
        self._holder: object = None  # The token of the thread that has the turn.

    @property
    def is_taken(self) -> bool:
        return self._holder is not None

    @contextlib.contextmanager
    def take(self, unless: Callable[[], bool]) -> Iterator[bool]:
        """Waits until no other thread has the turn. Gives False if `unless` came true first."""
        token = object()
        try:
            with self._changed:
                self.waiters += 1
                try:
                    self._changed.wait_for(lambda: self._holder is None or unless())
                finally:
                    self.waiters -= 1
                if self._holder is None and not unless():
                    self._holder = token
            yield self._holder is token
        finally:
            with self._changed:
                if self._holder is token:
                    self._holder = None
                    self._changed.notify_all()

    def wake_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()


@contextlib.contextmanager
def alone_on_mesh(backend: Backend) -> Iterator[None]:
    """A mesh can deadlock if two threads start programs at once, even for different generators."""
    with contextlib.ExitStack() as held:
        if backend.partitioner is not None:
            with _next_on_mesh:  # A thread that has just had the mesh cannot overtake a waiter.
                held.enter_context(_mesh)
        yield
