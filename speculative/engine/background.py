"""Compiles programs that a batch may want later, on spare cores and while it decodes.

The hosts of a pod must find the same programs in memory at the same point of their work. So a job
keeps what it compiles to itself, until every host has finished it.
"""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from jaxtyping import PyTree

from speculative.engine import programs
from speculative.engine.programs import Call, Program, Programs
from speculative.hardware import spare_cores
from speculative.io import progress
from speculative.kernels import Backend
from speculative.loading import hosts

# Few jobs run at once, since each holds a compiler's memory and takes the GIL to trace.
_MOST_JOBS = 3

Job = Callable[[Programs], object]  # It prepares programs, and runs none.


class Background:
    """A job's key says what it compiles. A job that fails leaves its error to the foreground."""

    def __init__(self, foreground: Programs) -> None:
        self._foreground = foreground
        self._lock = threading.Lock()
        self._running: dict[Hashable, tuple[Future, _JobPrograms]] = {}
        self._finished: set[Hashable] = set()
        self.jobs = 0  # How many jobs have begun.

    @property
    def is_available(self) -> bool:
        return self._foreground.spare_cores > 0

    def is_done(self, key: Hashable, job: Job) -> bool:
        """Whether the job has finished. If not, starts it, unless it or too many are running."""
        with self._lock:
            if key in self._finished:
                return True
            ended = hosts.from_every_host([future.done() for future, _ in self._running.values()])
            for running, *by_host in zip(list(self._running), *ended, strict=True):
                if all(by_host):
                    self._adopt(running)
            is_new = key not in self._running and key not in self._finished
            if is_new and len(self._running) < min(_MOST_JOBS, self._foreground.spare_cores):
                job_programs = _JobPrograms(self._foreground.backend)
                self._running[key] = spare_cores.start(lambda: job(job_programs)), job_programs
                self.jobs += 1
            return key in self._finished

    def finish(self, key: Hashable) -> None:
        """Waits for that job, if it is under way."""
        if running := self._running.get(key):
            with self._foreground.waiting(), progress.bar("Compiling"):
                running[0].exception()
            with self._lock:
                self._adopt(key)

    def finish_all(self) -> None:
        for key in list(self._running):
            self.finish(key)

    def _adopt(self, key: Hashable) -> None:
        if running := self._running.pop(key, None):
            programs.keep(running[1].new)
            self._finished.add(key)


class _JobPrograms(Programs):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.new: dict[Hashable, Program] = {}
        self._known = programs.in_memory()

    def prepare(
        self,
        function: Callable,
        *arguments: PyTree,
        donate: tuple[int, ...] = (),
        **static: Hashable,
    ) -> Program:
        if not threading.main_thread().is_alive():
            raise SystemExit  # Python is waiting for this thread.
        call = Call(function, arguments, donate, static, self.backend)
        if (key := call.key) not in self._known:
            # Hosts would have to agree on a hit on the disk, which only the foreground may ask.
            self._known[key] = self.new[key] = call.program(key, may_load=not hosts.are_several())
        return self._known[key]
