"""Compiles each kernel for its exact sizes, keeps the binary on disk, and loads it on the card."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from speculative.errors import Error
from speculative.hardware import host
from speculative.io import cache
from speculative.kernels.cuda import toolchain
from speculative.kernels.cuda.toolchain import Card

_DISK_BYTES = 256 << 20  # Room for a few thousand binaries.
_ID_DIGITS = 15  # With this many hexadecimal digits, an id fits in an int64.


class Kernel(NamedTuple):
    """All that a binary and its launch depend on, so a later process can make the same one."""

    name: str  # The name of its function, and of its file in csrc/.
    constants: str  # The text of constants.h.
    grid: tuple[int, int, int]
    shared_bytes: int
    card: Card

    @property
    def id(self) -> str:
        return _digest((self, sources()[f"{self.name}.cu"]))[:_ID_DIGITS]


_loaded: dict[str, Kernel] = {}
_lock = threading.Lock()


def load(kernels: Iterable[Kernel]) -> None:
    """Makes the kernels ready to launch. New ones are compiled in parallel."""
    with _lock:
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel.id not in _loaded]
        with ThreadPoolExecutor(host.thread_count()) as pool:
            for kernel, binary in zip(new, pool.map(_binary, new), strict=True):
                _load_on_card(kernel, binary)
                _loaded[kernel.id] = kernel


def loaded(kernel_id: str) -> Kernel:
    return _loaded[kernel_id]


@functools.cache
def sources() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(toolchain.SOURCES.glob("*.cu*"))}


def _binary(kernel: Kernel) -> bytes:
    file = f"{kernel.name}.cu"
    texts = {name: text for name, text in sources().items() if name == file or ".cuh" in name}
    texts["constants.h"] = kernel.constants
    key = _digest((texts, kernel.card.capability, toolchain.compiler_version()))
    path = cache.folder("cuda") / key
    if (binary := cache.fetch(path)) is None:
        binary = toolchain.compile_kernel(file, texts, kernel.card)
        cache.store(path, binary, _DISK_BYTES)
    return binary


def _load_on_card(kernel: Kernel, binary: bytes) -> None:
    launcher = toolchain.launcher()
    if not toolchain.has_card():
        return
    number = ctypes.c_int64(int(kernel.id, 16))
    sizes = *kernel.grid, kernel.shared_bytes
    if status := launcher.speculative_load_kernel(number, kernel.name.encode(), binary, *sizes):
        raise Error(f"the driver refused {kernel.name}.cu, with CUDA error {status}")


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()
