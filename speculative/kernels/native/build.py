"""Compiles the native kernels on first use, because the FFI headers belong to the local jaxlib."""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import filelock
import jax
import jaxlib

from speculative.errors import Error, first_line
from speculative.hardware import host
from speculative.io import cache

SOURCES = Path(__file__).parent / "csrc"
_CACHE_BYTES = 16 << 20  # Room for a few dozen builds.

# Contraction is off so that a sum is rounded the same way in every shape of tile. -O3 is no
# faster, since the loops that matter are vectorised and unrolled by hand. On ARM, g++'s early
# scheduling of instructions would push a tile's sums out of the registers.
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing",
         "-fno-schedule-insns", "-DNDEBUG", "-pthread", "-w")  # fmt: skip


class Variant(NamedTuple):
    """One way to compile the kernels."""

    instruction_set: str  # As SPECULATIVE_ISA names it.
    features: tuple[str, ...]  # What it needs of the CPU, by the names in /proc/cpuinfo.
    flags: tuple[str, ...]

    @property
    def has_dot_product(self) -> bool:
        return not {"avx512_vnni", "avx_vnni", "asimddp"}.isdisjoint(self.features)


def _x86(instruction_set: str, *features: str) -> Variant:
    flags = tuple("-m" + feature.replace("_", "") for feature in features)
    return Variant(instruction_set, features, flags)


# Best first.
VARIANTS = (
    _x86("avx512", "avx2", "fma", "avx512f", "avx512bw", "avx512_vnni"),
    _x86("avx512", "avx2", "fma", "avx512f", "avx512bw"),
    _x86("avx2", "avx2", "fma", "avx_vnni"),
    _x86("avx2", "avx2", "fma"),
    Variant("neon", ("asimddp",), ("-march=armv8.2-a+dotprod",)),
    Variant("portable", (), ()),
)


def supported_variants() -> list[Variant]:
    features = host.cpu_features()
    if "avx_vnni" in features and _refuses(os.environ.get("CXX"), "-mavxvnni"):
        features -= {"avx_vnni"}  # It came with g++ 11 and clang 12.
    return [variant for variant in VARIANTS if features.issuperset(variant.features)]


def supported_instruction_sets() -> list[str]:
    return list(dict.fromkeys(variant.instruction_set for variant in supported_variants()))


def chosen_variant() -> Variant:
    """The best that this CPU has, within SPECULATIVE_ISA if that is set."""
    wanted = os.environ.get("SPECULATIVE_ISA")
    for variant in supported_variants():
        if not wanted or wanted == variant.instruction_set:
            return variant
    supported = ", ".join(supported_instruction_sets())
    raise Error(f"SPECULATIVE_ISA is {wanted!r}, but this CPU has {supported}")


def instruction_set() -> str:
    return chosen_variant().instruction_set


def library_name() -> str:
    """Changes with the sources, jaxlib, CXX and the CPU."""
    system = (platform.system(), platform.machine(), platform.libc_ver(), os.environ.get("CXX"))
    digest = hashlib.sha256(repr((FLAGS, chosen_variant(), jaxlib.__version__, system)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return f"{digest.hexdigest()[:24]}.so"


def library_path() -> Path:
    """The compiled library, which is built if it is missing or damaged."""
    path = cache.folder("kernels") / library_name()
    if cache.fetch(path) is not None:
        return path
    path = cache.writable(path.parent) / path.name
    # Of several first runs at once, one compiles and the others wait for it.
    with filelock.FileLock(path.with_suffix(".lock")):
        if cache.fetch(path) is None:
            # The loader ignores the checksum that this appends.
            cache.store(path, _compile_library(), _CACHE_BYTES)
    if cache.fetch(path) is None:
        raise Error(f"they could not be saved in {path.parent}; is the disk full?")
    return path


def compile_source(source: Path, output: Path, *flags: str, compiler: str | None = None) -> None:
    """Compiles C++ that may include the kernels' headers and XLA's."""
    command = _compiler(compiler or os.environ.get("CXX"))
    includes = "-I", str(SOURCES), "-I", jax.ffi.include_dir()
    arguments = [*command, *FLAGS, *flags, *includes, str(source), "-o", str(output)]
    try:
        subprocess.run(arguments, check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        causes = [line for line in error.stderr.splitlines() if "error" in line]
        cause = causes[0] if causes else f"exit status {error.returncode}"
        raise Error(f"{command[0]} could not compile them ({cause})") from error
    except OSError as error:
        raise Error(f"{command[0]} could not be run ({first_line(error)})") from error


def _compiler(named: str | None) -> list[str]:
    for command in [shlex.split(named)] if named else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    raise Error("no C++ compiler was found; install g++ or clang++, or name one in CXX")


@functools.cache
def _refuses(compiler: str | None, flag: str) -> bool:
    """A compiler that cannot be run refuses nothing, so that a cached library is still found."""
    with contextlib.suppress(Error, OSError):
        command = [*_compiler(compiler), flag, "-E", "-x", "c++", os.devnull]
        return subprocess.run(command, capture_output=True, check=False).returncode != 0
    return False


def _compile_library() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so")
        compile_source(SOURCES / "library.cc", output, "-shared", "-fPIC", *chosen_variant().flags)
        return output.read_bytes()
