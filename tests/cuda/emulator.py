"""Runs the CUDA kernels' own sources on a CPU, through the package's own Python and launcher.

`python -m tests.cuda.emulator generate …` is `speculative generate …` on an emulated H100.
"""

import contextlib
import ctypes
import functools
import os
import platform
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax

from speculative.kernels import cxx
from speculative.kernels.cuda import binaries, toolchain
from speculative.kernels.cuda.toolchain import Card

HERE = Path(__file__).parent
H100, A100, L4 = Card(90, 132, 232448), Card(80, 108, 166912), Card(89, 58, 101376)
IS_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")

# AddressSanitizer's library has to be loaded before Python starts.
SANITIZERS = ("-fsanitize=address,alignment", "-fno-sanitize-recover=all", "-g")
FLAGS = (
    "-std=c++17", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fcf-protection=none",
    *(SANITIZERS if "asan" in os.environ.pop("LD_PRELOAD", "") else ()),  # Not for g++ itself.
)  # fmt: skip
REAL = {name: getattr(toolchain, name).__wrapped__ for name in ("compiler_version", "launcher")}


def sanitizer_environment():
    """For a process that runs under AddressSanitizer. Python itself frees little at its exit."""
    libraries = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so", "libubsan.so")
    )
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


@functools.cache
def library():
    source = HERE / "emulator.cc"
    flags = (*FLAGS, "-O2", "-march=native", "-ftree-vectorize", f"-I{toolchain.SOURCES}")
    name = cxx.library_name([source, HERE / "device.cuh", toolchain.SOURCES / "launcher.cc"], flags)
    path = str(cxx.cached_library(name, lambda: cxx.compile_library(source, *flags)))
    loaded = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # The kernels link against it.
    assert loaded.speculative_open_driver(path.encode(), 0)
    handler = jax.ffi.pycapsule(loaded.emulated_launch)
    jax.ffi.register_ffi_target(toolchain.CALL_TARGET, handler, platform="cpu")
    return loaded


def compile_kernel(file, texts, card):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (texts | {"device.cuh": (HERE / "device.cuh").read_text()}).items():
            Path(folder, name).write_text(text)
        built = cxx.compile_library(Path(folder, file), *FLAGS, "-O1", "-nostdlib", "-x", "c++")
    return struct.pack("q", len(built)) + built


@contextlib.contextmanager
def emulating(card=H100):
    """Within it, the CPU is that card, and g++ is NVRTC."""
    library().emulate_card(card.shared_bytes, card.overlaps_kernels)
    version = f"emulated {cxx.library_name([HERE / 'device.cuh'], FLAGS)}"
    with mock.patch.multiple(
        toolchain,
        card_of=lambda device: card,
        has_card=lambda: True,
        compiler_version=lambda: version,
        compile_kernel=compile_kernel,
        launcher=library,
    ):
        yield


@contextlib.contextmanager
def mutated(file, old, new):
    """With a fault written into one of the kernels' sources."""
    sources = binaries.sources()
    assert old in sources[file]
    jax.clear_caches()
    try:
        with mock.patch.dict(sources, {file: sources[file].replace(old, new)}):
            yield
    finally:
        jax.clear_caches()


if __name__ == "__main__":
    from speculative.cli.main import main

    with emulating():
        sys.exit(main(sys.argv[1:]))
