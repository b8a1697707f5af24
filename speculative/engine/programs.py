"""Compiles ahead of running, so that compilation is shown, cached and timed apart."""

import collections
import functools
import time
from collections.abc import Callable, Hashable

import jax
from jaxtyping import PyTree

from speculative import kernels, progress
from speculative.engine import saved_programs
from speculative.hardware import host
from speculative.kernels import Layout

# Each holds hundreds of memory mappings, of which a process may have 65,530 by default.
MOST_PROGRAMS = 48
# They hold no weights, so models of equal shapes share them. The latest used comes last.
_compiled: collections.OrderedDict[Hashable, jax.stages.Compiled] = collections.OrderedDict()


class Programs:
    """On a mesh, arguments from the host are replicated and outputs are split by their rows."""

    def __init__(self, layout: Layout | None, native: bool = False) -> None:
        self.seconds = 0.0  # Spent tracing and compiling, or reading the disk cache.
        self.count = 0  # Of the programs that this took.
        self._layout, self._native = layout, native

    def get(
        self,
        function: Callable,
        *arguments: PyTree,
        donate: tuple[int, ...] = (),
        **static: Hashable,
    ) -> Callable:
        """`compile`'s program, ready to be called."""
        program, layout = self.compile(function, *arguments, donate=donate, **static), self._layout
        return program if layout is None else lambda *given: program(*layout.replicate(given))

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
        key: tuple = (function, structure, types, donate, tuple(static.items()), self._layout)
        if key not in _compiled:

            def program(*arguments: PyTree) -> PyTree:
                outputs = function(*arguments, **static)
                return outputs if self._layout is None else kernels.pin(outputs, self._layout)

            def build() -> jax.stages.Compiled:
                placed = arguments if self._layout is None else self._layout.abstract(arguments)
                shapes = jax.tree.map(_without_values, placed)
                with progress.bar("Compiling"):
                    lowered = jax.jit(program, donate_argnums=donate).lower(*shapes)
                    return lowered.compile(_native_options() if self._native else None)

            began = time.perf_counter()
            _compiled[key] = saved_programs.load_or_build(key, self._layout, build)
            host.release_freed_memory()
            self.seconds, self.count = self.seconds + time.perf_counter() - began, self.count + 1
            if len(_compiled) > MOST_PROGRAMS:
                _compiled.popitem(last=False)
        _compiled.move_to_end(key)
        return _compiled[key]


@functools.cache
def _native_options() -> dict[str, str | bool]:
    """Each native call uses every core, so XLA gains nothing from running several at once. In that
    order it would hold the projected keys and values of all layers together."""
    options: dict[str, str | bool] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    }
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # XLA drops options without notice.
        return {}
    return options


def _without_values(leaf: object) -> object:
    """JAX 0.12.2 cannot trace a loop over the very arrays that a program from the disk gave."""
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(
        leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=leaf.weak_type
    )
