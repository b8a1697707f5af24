"""The shapes that suit each kind of device, and a first guess at its speed."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from speculative.hardware import host
from speculative.hardware.gpus import CARDS, Card
from speculative.hardware.tpus import CHIPS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """A device's costs and shapes.

    The costs choose the default drafts and a first strategy. Measured timings then replace them.
    """

    # What a pass of a model costs on one device.
    bandwidth: float  # Bytes of weights read in a second.
    multiply_adds: Mapping[int, float]  # In a second, by the bits of a stored weight.
    call_seconds: float  # The overhead of one matrix product or attention.
    logit_seconds: float  # Sampling, for each token of the vocabulary.
    overlaps_reading: bool = True  # Whether arithmetic mostly hides behind reading the weights.
    # The slowdown in reading a byte of quantized weights, in a pass of one token and of several.
    quantized_slowdowns: tuple[float, float] = (1, 1)
    skips_unused: bool = False  # Whether padding, finished rows and unused slots are left out.
    widens_weights: bool = False  # Whether each call of a loop first copies narrow weights wider.

    # The shapes that programs are compiled for.
    batch_size: int = 32  # The default, for one copy of the model.
    batch_tokens: int = 32 * 512  # The most input tokens in a default batch, padding included.
    batch_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32)  # A small batch is padded to one of these.
    input_widths: tuple[int, ...] = (32,)  # Inputs are padded to these, and then to doubles.
    first_capacity: int = 128  # Output tokens that the buffers hold before they have to grow.
    tree_nodes: int = 0  # The most nodes in a single sequence's default draft tree. 0 is a chain.

    # `self` is a default only if its expected speed beats the other drafts' by this factor.
    least_self_gain: float = 1.0


# One core of an ordinary x86 or ARM processor, in round figures.
_CORE_BANDWIDTH = 12e9
_NATIVE_MULTIPLY_ADDS = {32: 35e9, 16: 35e9, 8: 60e9, 4: 60e9}
# XLA's products on a few rows are slow, and it widens narrower weights before each.
_XLA_MULTIPLY_ADDS = {32: 7e9, 16: 1e9, 8: 1e9, 4: 1e9}
_BANDWIDTH_SATURATING_CORES = 4  # On a laptop, more cores add arithmetic and no bandwidth.

# A TPU's bfloat16 matrix unit takes this many passes for one product at the highest precision.
_FLOAT32_PASSES = 6
# The compiler's estimate for checking and choosing among 8 × 32,128 logits on v4 is 9,300 cycles.
_TPU_LOGIT_CYCLES = 0.04
# The overhead of one product or attention. It is `plan`'s estimate for a step of T5 1.1 small,
# minus the time to read the weights, divided by the step's products and attentions. We assume that
# it holds for every chip.
_TPU_CALL_SECONDS = 3.2e-6


class _GpuKernels(NamedTuple):
    """Figures fitted to one H100. Each comment gives the timings behind one, in ms for a pass.

    tests/policy/test_gpu_costs.py has all of the measurements.
    """

    bandwidth_share: float  # A share of the data sheet's bandwidth.
    arithmetic_share: float  # A share of the data sheet's FLOP/s. It also covers attention.
    call_cycles: int
    int8_slowdowns: tuple[float, float]


_XLA_GPU = _GpuKernels(
    bandwidth_share=0.92,  # Flan-T5-XXL takes 4.71, and Llama 8B 5.68.
    arithmetic_share=0.45,  # XXL takes 5.64 for 32 rows, and 9.21 for 128.
    call_cycles=7700,  # Flan-T5-small takes 0.33, and T5-large 1.09.
    int8_slowdowns=(1.85, 1.1),  # XXL takes 4.31 for a token, and about 3.6 for a tree's level.
)
_CUDA_GPU = _GpuKernels(
    bandwidth_share=0.92,  # XXL takes 4.07, and Llama 8B 5.15.
    arithmetic_share=0.3,  # XXL takes 5.78 for 32 rows.
    call_cycles=2800,  # Flan-T5-small takes 0.13 to 0.16, and T5-large 0.51.
    int8_slowdowns=(1.3, 1.3),  # XXL takes 2.69.
)
# Before compute capability 9.0 our kernels cannot overlap, which saved a third of a draft's pass.
_NO_OVERLAP_SLOWDOWN = 1.5
_GPU_LOGIT_SECONDS = 2.5e-10  # From the levels of XXL's trees. The sampling is XLA's on both.
# On a GPU, `self` must be clearly faster. Its int8 copy takes half of the target's memory from the
# batch's caches and is the slowest draft to compile, yet its pass costs over half of the target's.
_GPU_SELF_GAIN = 1.5


def for_xla(platform: str, device_kind: str, hosts: int) -> Profile:
    if platform == "cpu":  # Hosts with unlike cores must still make the same first guess.
        return xla_cpu(host.thread_count() if hosts == 1 else _BANDWIDTH_SATURATING_CORES)
    return tpu(device_kind) if platform == "tpu" else gpu(device_kind)


def native_cpu() -> Profile:
    """Padding costs these kernels next to nothing, so a few wide shapes serve all inputs."""
    cores = host.thread_count()
    return Profile(
        bandwidth=_CORE_BANDWIDTH * min(cores, _BANDWIDTH_SATURATING_CORES),
        multiply_adds={bits: rate * cores for bits, rate in _NATIVE_MULTIPLY_ADDS.items()},
        call_seconds=5e-6,
        logit_seconds=3e-9,
        skips_unused=True,
        batch_size=64,
        batch_tokens=4096,
        batch_sizes=(1, 4, 16, 64),
        input_widths=(128, 512),
        first_capacity=256,
    )


def xla_cpu(cores: int) -> Profile:
    return Profile(
        bandwidth=_CORE_BANDWIDTH * min(cores, _BANDWIDTH_SATURATING_CORES),
        multiply_adds={bits: rate * cores for bits, rate in _XLA_MULTIPLY_ADDS.items()},
        call_seconds=30e-6,
        logit_seconds=3e-9,
        widens_weights=True,
        batch_size=16,
        batch_tokens=2048,
        batch_sizes=(1, 2, 4, 8, 16),
    )


def gpu(device_kind: str, kernels: _GpuKernels = _XLA_GPU) -> Profile:
    """The H100's figures, scaled by the card's data sheet, or by an A100's if it is unknown."""
    card = _card(device_kind)
    # Quantized weights are multiplied as floats.
    rate = kernels.arithmetic_share * card.operations / 2
    return Profile(
        bandwidth=kernels.bandwidth_share * card.bandwidth,
        multiply_adds=dict.fromkeys((16, 8, 4), rate) | {32: card.float32_rate},
        call_seconds=kernels.call_cycles / (card.clock_ghz * 1e9),
        logit_seconds=_GPU_LOGIT_SECONDS * CARDS["h100"].clock_ghz / card.clock_ghz,
        overlaps_reading=False,
        quantized_slowdowns=kernels.int8_slowdowns,
        tree_nodes=63,
        least_self_gain=_GPU_SELF_GAIN,
    )


def cuda_gpu(device_kind: str) -> Profile:
    profile = gpu(device_kind, _CUDA_GPU)
    if float(_card(device_kind).compute_capability) >= 9:
        return profile
    return dataclasses.replace(profile, call_seconds=_NO_OVERLAP_SLOWDOWN * profile.call_seconds)


def _card(device_kind: str) -> Card:
    return next((card for card in CARDS.values() if card.kind == device_kind), CARDS["a100"])


def tpu(device_kind: str) -> Profile:
    """No figure was measured: each is published, or the TPU compiler's estimate."""
    chip = next((chip for chip in CHIPS.values() if device_kind in chip.kinds), CHIPS["v4"])
    rate = chip.operations / 2 / chip.devices
    return Profile(
        bandwidth=chip.bandwidth / chip.devices,
        # Quantized weights are dequantized to bfloat16 inside the product.
        multiply_adds={32: rate / _FLOAT32_PASSES, 16: rate, 8: rate, 4: rate},
        call_seconds=_TPU_CALL_SECONDS,
        logit_seconds=_TPU_LOGIT_CYCLES / chip.clock,
        # On each chip, the compiler's estimate for a product of 64 rows is within 5% of that for 8.
        tree_nodes=63,
    )
