"""What the CUDA kernels need of a machine: a card, NVRTC, and the driver behind launcher.cc."""

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from speculative.errors import Error, first_line
from speculative.kernels import cxx

SOURCES = Path(__file__).parent / "csrc"
CALL_TARGET = "speculative_launch"
LEAST_CAPABILITY = 80

_OVERLAP_CAPABILITY = 90
_LAUNCHER_FLAGS = ("-std=c++17", "-O1", "-w")
# Fused multiply-adds of the compiler's choosing could differ between shapes.
_NVRTC_FLAGS = ("-std=c++17", "--fmad=false", "-w")
_INSTALL = "install the cuda extra, with `pip install '.[cuda]'` in the project's folder"


class Card(NamedTuple):
    """The sizes that the kernels' tiles follow."""

    capability: int  # 90 for compute capability 9.0.
    multiprocessors: int
    shared_bytes: int  # The most that a block may have.

    @property
    def overlaps_kernels(self) -> bool:
        return self.capability >= _OVERLAP_CAPABILITY

    @property
    def busy_blocks(self) -> int:
        """The fewest blocks that keep it busy. A grid's size is often a multiple of 16."""
        return self.multiprocessors // 16 * 16


def card_of(device: Any) -> Card | None:
    """None unless it is an NVIDIA GPU."""
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    if not dot:
        return None
    return Card(int(major + minor), device.core_count, device.shared_memory_per_block_optin)


def has_card() -> bool:
    """False while `plan` compiles for a card that is not there."""
    return jax.default_backend() == "gpu"


@functools.cache
def compiler_version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise Error(f"NVRTC could not be loaded ({first_line(error)}); {_INSTALL}") from error
    return f"NVRTC {major}.{minor} {_NVRTC_FLAGS}"


def compile_kernel(file: str, texts: Mapping[str, str], card: Card) -> bytes:
    """The binary of one of `texts`, which may include the others by their names."""
    from cuda.bindings import nvrtc

    names = [name.encode() for name in texts]
    headers = [text.encode() for text in texts.values()]
    source = texts[file].encode()
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernel.cu", len(names), headers, names)
    flags = [flag.encode() for flag in (f"-arch=sm_{card.capability}", *_NVRTC_FLAGS)]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            cause = log.decode(errors="replace").partition("\n")[0].strip("\0") or status.name
            raise Error(f"NVRTC could not compile {file} ({cause})")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def launcher() -> ctypes.CDLL:
    """Builds, loads and registers the custom call, once a process."""
    source = SOURCES / "launcher.cc"
    name = cxx.library_name([source], _LAUNCHER_FLAGS)
    path = cxx.cached_library(name, lambda: cxx.compile_library(source, *_LAUNCHER_FLAGS))
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"they could not be loaded ({first_line(error)}); delete {path}") from error
    if has_card():
        ordinal = jax.local_devices()[0].local_hardware_id or 0
        if not library.speculative_open_driver(b"libcuda.so.1", ordinal):
            raise Error("libcuda.so.1 was not found, or is too old; install a newer NVIDIA driver")
    handler = jax.ffi.pycapsule(library.speculative_launch)
    jax.ffi.register_ffi_target(CALL_TARGET, handler, platform="CUDA")
    return library
