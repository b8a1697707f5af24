"""Compiles ahead of running, so that compilation is shown, cached and timed apart."""

import functools
import hashlib
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax

from speculative import host, progress


@functools.cache
def _cache_on_disk() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up already."""
    if jax.config.jax_compilation_cache_dir is None:
        # Machine code for one CPU may not run on another that shares the home folder.
        cpu = hashlib.sha256(repr(sorted(host.cpu_features())).encode()).hexdigest()[:12]
        folder = host.writable(host.cache_folder("programs") / cpu)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


class Programs:
    def __init__(self) -> None:
        _cache_on_disk()
        self.seconds = 0.0  # Spent tracing, and compiling or reading the disk cache.
        self._compiled: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self._compiled)

    def get(
        self, function: Callable, *arguments: Any, donate: tuple[int, ...] = (), **static: Hashable
    ) -> Callable:
        """`function` compiled for arguments like these, and with the `static` ones bound."""
        arrays, structure = jax.tree.flatten(arguments)
        key = (function, structure, *static.items(), *(getattr(a, "shape", ()) for a in arrays))
        if key not in self._compiled:
            began = time.perf_counter()
            with progress.bar("Compiling"):
                jitted = jax.jit(functools.partial(function, **static), donate_argnums=donate)
                self._compiled[key] = jitted.lower(*arguments).compile()
            self.seconds += time.perf_counter() - began
        return self._compiled[key]
