"""Compiles ahead of running, so that compilation is shown, cached and timed apart."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from speculative import kernels
from speculative.engine.saved_programs import SavedProgram
from speculative.engine.signatures import is_model, signature
from speculative.hardware import clock, host, spare_cores
from speculative.io import progress
from speculative.kernels import Backend
from speculative.kernels.partitioning import wait_for_other_hosts
from speculative.loading import hosts


@dataclasses.dataclass(eq=False)
class Program:
    """A program that has been traced. It may still be compiling."""

    key: Hashable
    out_info: PyTree
    compiled: Future[jax.stages.Compiled]
    is_awaited: bool = False
    has_run: bool = False


class _ThisThread(threading.local):
    first_runs = 0


# A program holds hundreds of memory mappings, of which a process may have 65,530 by default.
MAX_PROGRAMS = 64
# An LRU cache. Programs hold no weights, so models of equal shapes share them.
_compiled: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
_lock = threading.Lock()
# It is separate from `_lock`, so that a ready program waits for no compilation.
_compiling = threading.RLock()
_this_thread = _ThisThread()


def first_runs() -> int:
    """How many programs this thread was the first to run. Such a run loads kernels, and is slow."""
    return _this_thread.first_runs


class Programs:
    """On a mesh, arguments from the host are replicated and outputs are split by their rows."""

    def __init__(self, backend: Backend) -> None:
        self.seconds = 0.0  # Spent waiting for tracing and compiling, or for the disk cache.
        self.count = 0  # Programs compiled or loaded.
        self.backend = backend
        self._thread = threading.local()

    @property
    def thread_seconds(self) -> float:
        """The seconds that this thread has spent compiling, or waiting for its turn to."""
        return getattr(self._thread, "seconds", 0.0)

    def run(
        self,
        function: Callable,
        *arguments: PyTree,
        donate: tuple[int, ...] = (),
        **static: Hashable,
    ) -> PyTree:
        return self.get(function, *arguments, donate=donate, **static)(*arguments)

    def get(
        self,
        function: Callable,
        *arguments: PyTree,
        donate: tuple[int, ...] = (),
        **static: Hashable,
    ) -> Callable:
        """`compile`'s program, ready to be called."""
        return self.runner(self.prepare(function, *arguments, donate=donate, **static))

    def runner(self, program: Program) -> Callable:
        compiled = self._wait_for(program)

        def call(*given: PyTree) -> PyTree:
            if not program.has_run:
                program.has_run = True
                _this_thread.first_runs += 1
            return compiled(*(self.place(given) if self.backend.partitioner else given))

        return call

    def compile(
        self,
        function: Callable,
        *arguments: PyTree,
        donate: tuple[int, ...] = (),
        **static: Hashable,
    ) -> jax.stages.Compiled:
        """`function` for arguments like these, with the `static` ones bound."""
        return self._wait_for(self.prepare(function, *arguments, donate=donate, **static))

    def prepare(
        self,
        function: Callable,
        *arguments: PyTree,
        donate: tuple[int, ...] = (),
        **static: Hashable,
    ) -> Program:
        """Begins `compile`. With spare cores it returns once the program has been traced."""
        host.require_unforked()
        call = Call(function, arguments, donate, static, self.backend)
        key = call.key
        if (found := _look_up(key)) is not None:
            return found
        with self.waiting(), _compiling:
            if (found := _look_up(key)) is None:
                with progress.bar("Compiling"):
                    found = call.program(key, in_thread=self.spare_cores > 0)
                keep({key: found})
                self.count += 1
        return found

    def place(self, arguments: PyTree) -> PyTree:
        """Copies the host's arrays to the devices, for arguments that many calls will take."""
        partitioner = self.backend.partitioner

        def placed(leaf: PyTree) -> PyTree:
            if partitioner and not is_model(leaf):
                return partitioner.replicate(leaf)
            return jax.device_put(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

        return jax.tree.map(placed, arguments, is_leaf=is_model)

    @functools.cached_property
    def spare_cores(self) -> int:
        return min(hosts.from_every_host(spare_cores.count(self.backend.platform)))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts the time as compilation."""
        began = clock.now()
        yield
        waited = clock.now() - began
        self.seconds += waited
        self._thread.seconds = self.thread_seconds + waited

    def _wait_for(self, program: Program) -> jax.stages.Compiled:
        if not program.is_awaited:
            with self.waiting(), progress.bar("Compiling", shown=not program.compiled.done()):
                if program.compiled.exception():
                    with _lock:  # The cause, such as a lack of memory, may pass.
                        _compiled.pop(program.key, None)
                wait_for_other_hosts()
            program.is_awaited = True
        return program.compiled.result()


class Call(NamedTuple):
    """All that a program is made from."""

    function: Callable
    arguments: tuple[PyTree, ...]
    donate: tuple[int, ...]
    static: Mapping[str, Hashable]
    backend: Backend

    @property
    def key(self) -> Hashable:
        bound = self.donate, tuple(self.static.items()), self.backend.partitioner
        return self.function, signature(self.arguments), *bound

    def program(self, key: Hashable, in_thread: bool = False, may_load: bool = True) -> Program:
        """Loads the program from the disk, or else compiles it and saves it there."""
        saved = SavedProgram(key, self.backend)
        compiled: Future[jax.stages.Compiled] = Future()
        if may_load and (loaded := saved.load()) is not None:
            compiled.set_result(loaded)
            return Program(key, loaded.out_info, compiled)
        lowered = self._lower()

        def build() -> jax.stages.Compiled:
            built = lowered.compile(dict(self.backend.compiler_options))
            saved.store(built)
            host.release_freed_memory()
            return built

        if in_thread:
            compiled = spare_cores.start(build)
        else:
            compiled.set_result(build())
        return Program(key, as_outputs(lowered.out_info, self.backend), compiled)

    def _lower(self) -> jax.stages.Lowered:
        partitioner = self.backend.partitioner

        def program(*arguments: PyTree) -> PyTree:
            outputs = self.function(*arguments, **self.static)
            return kernels.constrain_outputs(outputs, partitioner) if partitioner else outputs

        placed = partitioner.abstract(self.arguments) if partitioner else self.arguments
        return jax.jit(program, donate_argnums=self.donate).lower(*jax.tree.map(_abstract, placed))


def as_outputs(arrays: PyTree, backend: Backend) -> PyTree:
    """The arrays' shapes, with the shardings that a program would give them."""
    shapes = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), arrays)
    return kernels.constrain_outputs(shapes, backend.partitioner) if backend.partitioner else shapes


def in_memory() -> dict[Hashable, Program]:
    with _lock:
        return dict(_compiled)


def keep(programs: Mapping[Hashable, Program]) -> None:
    with _lock:
        for key, program in programs.items():
            _compiled.setdefault(key, program)
        while len(_compiled) > MAX_PROGRAMS:
            _compiled.popitem(last=False)


def _look_up(key: Hashable) -> Program | None:
    with _lock:
        if (program := _compiled.get(key)) is not None:
            _compiled.move_to_end(key)
        return program


def _abstract(leaf: object) -> object:
    """JAX 0.12.2 cannot trace a loop over the very arrays that a program from the disk gave."""
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(
        leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=leaf.weak_type
    )
