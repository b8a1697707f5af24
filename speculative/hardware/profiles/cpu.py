"""A CPU, with the native kernels or with XLA's."""

from collections.abc import Mapping
from typing import NamedTuple

from speculative.hardware import host
from speculative.hardware.profiles.profile import Profile


class _Core(NamedTuple):
    """From scripts/bench_kernels.py. Only the ratios between one core's figures matter."""

    bandwidth: float
    call_seconds: float
    multiply_adds: Mapping[str, Mapping[int, float]]  # By instruction set, with no dot product.


# A Xeon (Skylake). It stands in for every maker but AMD.
_INTEL = _Core(
    bandwidth=8.4e9,
    call_seconds=7e-6,
    multiply_adds={
        "avx512": {32: 32e9, 16: 31e9, 8: 51e9, 4: 44e9},
        "avx2": {32: 17e9, 16: 16e9, 8: 32e9, 4: 28e9},
    },
)
# An EPYC (Zen 4). It reads memory twice as fast, and runs AVX-512 in two halves, so fewer extra
# tokens are free.
_AMD = _Core(
    bandwidth=17e9,
    call_seconds=3e-6,
    multiply_adds={
        "avx512": {32: 43e9, 16: 39e9, 8: 60e9, 4: 48e9},
        "avx2": {32: 41e9, 16: 38e9, 8: 62e9, 4: 62e9},
    },
)
_SLOWEST = "avx2"  # Stands in for the instruction sets that were never timed.
_DOT_PRODUCT_GAIN = 2  # Assumed for VNNI and NEON, which take one instruction in place of two.
# XLA dequantizes weights before each product, and its products on a few rows are slow.
_XLA_MULTIPLY_ADDS = {32: 7e9, 16: 1.2e9, 8: 0.6e9, 4: 0.6e9}
_CORES_THAT_FILL_THE_BUS = 4  # On a laptop, more cores add arithmetic and no bandwidth.


def native(instruction_set: str, has_dot_product: bool) -> Profile:
    """Padding costs these kernels next to nothing, so a few wide shapes serve all inputs."""
    cores, core = host.thread_count(), _AMD if host.is_amd() else _INTEL
    rates = dict(core.multiply_adds.get(instruction_set, core.multiply_adds[_SLOWEST]))
    if has_dot_product:
        rates |= {bits: rates[bits] * _DOT_PRODUCT_GAIN for bits in (8, 4)}
    return Profile(
        bandwidth=core.bandwidth * min(cores, _CORES_THAT_FILL_THE_BUS),
        multiply_adds={bits: rate * cores for bits, rate in rates.items()},
        call_seconds=core.call_seconds,
        logit_seconds=3e-9,
        skips_unused=True,
        padding_seconds=1e-9,
        batch_size=64,
        batch_tokens=4096,
        batch_sizes=(1, 4, 16, 64),
        input_widths=(128, 512),
        first_capacity=256,
        tree_nodes=0,
    )


def xla() -> Profile:
    cores = host.thread_count()
    return Profile(
        bandwidth=_INTEL.bandwidth * min(cores, _CORES_THAT_FILL_THE_BUS),
        multiply_adds={bits: rate * cores for bits, rate in _XLA_MULTIPLY_ADDS.items()},
        call_seconds=30e-6,
        logit_seconds=3e-9,
        skips_unused=False,
        batch_size=16,
        batch_tokens=2048,
        batch_sizes=(1, 2, 4, 8, 16),
        input_widths=(32,),
        first_capacity=128,
        tree_nodes=0,
    )
