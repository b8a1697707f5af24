"""The shapes that suit each kind of device, and a first guess at its speed."""

import dataclasses
from collections.abc import Mapping

from speculative.hardware import host
from speculative.hardware.gpus import CARDS
from speculative.hardware.tpus import CHIPS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """Its costs choose the default's drafts and a first strategy. Timings then replace them."""

    # What a pass of a model costs on one device.
    bandwidth: float  # Bytes of weights read in a second.
    multiply_adds: Mapping[int, float]  # In a second, by the bits of a stored weight.
    call_seconds: float  # The overhead of one matrix product or attention.
    logit_seconds: float  # Sampling, for each token of the vocabulary.
    skips_unused: bool = False  # Whether padding, finished rows and unused slots are left out.
    widens_weights: bool = False  # Whether each call of a loop first copies narrow weights wider.

    # The shapes that programs are compiled for.
    batch_size: int = 32  # The default, for one copy of the model.
    batch_tokens: int = 32 * 512  # The most input tokens in a default batch, padding included.
    batch_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32)  # A small batch is padded to one of these.
    input_widths: tuple[int, ...] = (32,)  # Inputs are padded to these, and then to doubles.
    first_capacity: int = 128  # Output tokens that the buffers hold before they have to grow.
    tree_nodes: int = 0  # The default size of a single sequence's draft tree; 0 is a chain.


# One core of an ordinary x86 or ARM processor, in round figures.
_CORE_BANDWIDTH = 12e9
_NATIVE_MULTIPLY_ADDS = {32: 35e9, 16: 35e9, 8: 60e9, 4: 60e9}
# XLA's products on a few rows are slow, and it widens narrower weights before each.
_XLA_MULTIPLY_ADDS = {32: 7e9, 16: 1e9, 8: 1e9, 4: 1e9}
_CORES_THAT_FILL_THE_BUS = 4  # On a laptop, more cores add arithmetic and no bandwidth.

_FLOAT32_PASSES = 6  # Of a TPU's bfloat16 matrix unit, for one product at the highest precision.
# The compiler's estimate for checking and choosing among 8 × 32,128 logits on v4 is 9,300 cycles.
_TPU_LOGIT_CYCLES = 0.04
# What `plan` estimates for a step of T5 1.1 small, less the reading of its weights, for each of the
# step's products and attentions. It is taken to hold for every chip.
_TPU_CALL_SECONDS = 3.2e-6

_GPU_LAUNCH_SECONDS = 5e-6  # A guess, for a product or attention with the small kernels around it.
_CUDA_LAUNCH_SECONDS = 1.7e-6  # From flan_t5_small's pass on an H100.


def for_xla(platform: str, device_kind: str, hosts: int) -> Profile:
    if platform == "cpu":  # Hosts with unlike cores must still make the same first guess.
        return xla_cpu(host.thread_count() if hosts == 1 else _CORES_THAT_FILL_THE_BUS)
    return tpu(device_kind) if platform == "tpu" else gpu(device_kind)


def native_cpu() -> Profile:
    """Padding costs these kernels next to nothing, so a few wide shapes serve all inputs."""
    cores = host.thread_count()
    return Profile(
        bandwidth=_CORE_BANDWIDTH * min(cores, _CORES_THAT_FILL_THE_BUS),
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
        bandwidth=_CORE_BANDWIDTH * min(cores, _CORES_THAT_FILL_THE_BUS),
        multiply_adds={bits: rate * cores for bits, rate in _XLA_MULTIPLY_ADDS.items()},
        call_seconds=30e-6,
        logit_seconds=3e-9,
        widens_weights=True,
        batch_size=16,
        batch_tokens=2048,
        batch_sizes=(1, 2, 4, 8, 16),
    )


def gpu(device_kind: str) -> Profile:
    """From the card's data sheet, or an A100's. Quantized weights are multiplied as floats."""
    card = next((card for card in CARDS.values() if card.kind == device_kind), CARDS["a100"])
    return Profile(
        bandwidth=card.bandwidth,
        multiply_adds=dict.fromkeys((16, 8, 4), card.operations / 2) | {32: card.float32_rate},
        call_seconds=_GPU_LAUNCH_SECONDS,
        logit_seconds=5e-10,
        tree_nodes=31,
    )


def cuda_gpu(device_kind: str) -> Profile:
    return dataclasses.replace(gpu(device_kind), call_seconds=_CUDA_LAUNCH_SECONDS)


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
