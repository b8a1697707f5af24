"""Compiles ahead of running, so that compilation is shown, cached and timed apart."""

import collections
import threading
from collections.abc import Callable, Hashable

import jax
from jaxtyping import PyTree

from speculative import kernels
from speculative.engine import saved_programs
from speculative.hardware import clock, host
from speculative.io import progress
from speculative.kernels import Backend
from speculative.kernels.partitioning import wait_for_other_hosts

# A program holds hundreds of memory mappings, of which a process may have 65,530 by default.
MAX_PROGRAMS = 64
# An LRU cache. Programs hold no weights, so models of equal shapes share them.
_compiled: collections.OrderedDict[Hashable, jax.stages.Compiled] = collections.OrderedDict()
_lock = threading.Lock()
_compiling = threading.RLock()  # Apart from `_lock`, so that a ready program waits for no other.


class Programs:
    """On a mesh, arguments from the host are replicated and outputs are split by their rows."""

    def __init__(self, backend: Backend) -> None:
        self.seconds = 0.0  # Spent tracing and compiling, or reading the disk cache.
        self.count = 0  # Programs compiled or loaded.
        self._backend = backend
        self._thread = threading.local()

    @property
    def thread_seconds(self) -> float:
        """What this thread has spent compiling, or waiting for its turn to."""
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
        program = self.compile(function, *arguments, donate=donate, **static)
        if (partitioner := self._backend.partitioner) is None:
            return program
        return lambda *given: program(*partitioner.replicate(given))

    def compile(
        self,
        function: Callable,
        *arguments: PyTree,
        donate: tuple[int, ...] = (),
        **static: Hashable,
    ) -> jax.stages.Compiled:
        """`function` for arguments like these, with the `static` ones bound."""
        host.require_unforked()
        arrays, structure = jax.tree.flatten(arguments)
        types = tuple((getattr(a, "shape", ()), getattr(a, "dtype", type(a))) for a in arrays)
        partitioner = self._backend.partitioner
        key: tuple = (function, structure, types, donate, tuple(static.items()), partitioner)

        def program(*arguments: PyTree) -> PyTree:
            outputs = function(*arguments, **static)
            return kernels.constrain_outputs(outputs, partitioner) if partitioner else outputs

        def build() -> jax.stages.Compiled:
            placed = partitioner.abstract(arguments) if partitioner else arguments
            shapes = jax.tree.map(_abstract, placed)
            with progress.bar("Compiling"):
                lowered = jax.jit(program, donate_argnums=donate).lower(*shapes)
                return lowered.compile(dict(self._backend.compiler_options))

        if (found := _look_up(key)) is not None:
            return found
        asked = clock.now()
        with _compiling:
            if (found := _look_up(key)) is None:
                began = clock.now()
                found = saved_programs.load_or_build(key, self._backend, build)
                _keep(key, found)
                host.release_freed_memory()
                wait_for_other_hosts()
                self.seconds += clock.now() - began
                self.count += 1
        self._thread.seconds = self.thread_seconds + clock.now() - asked
        return found


def _look_up(key: Hashable) -> jax.stages.Compiled | None:
    with _lock:
        if (program := _compiled.get(key)) is not None:
            _compiled.move_to_end(key)
        return program


def _keep(key: Hashable, program: jax.stages.Compiled) -> None:
    with _lock:
        _compiled[key] = program
        if len(_compiled) > MAX_PROGRAMS:
            _compiled.popitem(last=False)


def _abstract(leaf: object) -> object:
    """JAX 0.12.2 cannot trace a loop over the very arrays that a program from the disk gave."""
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(
        leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=leaf.weak_type
    )
