"""Chooses the instruction set of the native kernels, and builds their library."""

import os
from pathlib import Path
from typing import NamedTuple

from speculative.errors import Error
from speculative.hardware import host
from speculative.kernels import cxx

SOURCES = Path(__file__).parent / "csrc"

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
    if "avx_vnni" in features and cxx.refuses(os.environ.get("CXX"), "-mavxvnni"):
        features -= {"avx_vnni"}  # It came with g++ 11 and clang 12.
    return [variant for variant in VARIANTS if features.issuperset(variant.features)]


def supported_instruction_sets() -> list[str]:
    return list(dict.fromkeys(variant.instruction_set for variant in supported_variants()))


def chosen_variant() -> Variant:
    """The best variant that this CPU supports, within SPECULATIVE_ISA if that is set."""
    wanted = os.environ.get("SPECULATIVE_ISA")
    for variant in supported_variants():
        if not wanted or wanted == variant.instruction_set:
            return variant
    supported = ", ".join(supported_instruction_sets())
    raise Error(f"SPECULATIVE_ISA is {wanted!r}, but this CPU has {supported}")


def instruction_set() -> str:
    return chosen_variant().instruction_set


def library_name() -> str:
    """A file name that changes with the sources, jaxlib, CXX and the CPU."""
    return cxx.library_name(SOURCES.iterdir(), (FLAGS, chosen_variant()))


def library_path() -> Path:
    """The compiled library, which is built if it is missing or damaged."""
    return cxx.cached_library(library_name(), _compile_library)


def compile_source(source: Path, output: Path, *flags: str, compiler: str | None = None) -> None:
    """Compiles C++ that may include the kernels' headers and XLA's."""
    cxx.compile_source(source, output, *FLAGS, *flags, "-I", str(SOURCES), compiler=compiler)


def _compile_library() -> bytes:
    return cxx.compile_library(SOURCES / "library.cc", *FLAGS, *chosen_variant().flags)
