"""The TPU chips. No figure was measured: each is published, or the TPU compiler's estimate."""

from typing import NamedTuple

from speculative.hardware.profiles.profile import Profile


class Chip(NamedTuple):
    """Memory, bandwidth and operations are Cloud TPU's figures; TPU7x's bandwidth is JAX's."""

    kinds: tuple[str, ...]  # JAX's names for it.
    memory: int  # Bytes.
    bandwidth: float  # Bytes in a second.
    operations: float  # On bfloat16, in a second. A multiply-add is two.
    # Cycles in a second: `operations` over the most that the matrix units do in one cycle.
    clock: float
    # What `plan` estimates for a step of T5 1.1 small, less the reading of its weights, for each
    # of the step's products and attentions.
    call_seconds: float
    devices: int = 1  # That JAX shows for one chip. They share its figures evenly.


CHIPS = {
    "v4": Chip(("TPU v4",), 32 << 30, 1200e9, 275e12, 1.05e9, 3.2e-6),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 16 << 30, 819e9, 197e12, 1.5e9, 3.2e-6),
    "v5p": Chip(("TPU v5", "TPU v5p"), 95 << 30, 2765e9, 459e12, 1.75e9, 3.2e-6),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 32 << 30, 1640e9, 918e12, 1.75e9, 3.2e-6),
    "tpu7x": Chip(("TPU7x",), 192 << 30, 7400e9, 2307e12, 2.2e9, 3.2e-6, devices=2),
}
_FOR_OTHER_KINDS = "v4"
_FLOAT32_PASSES = 6  # Of the bfloat16 matrix unit, for one product at the highest precision.
# The compiler's estimate for checking and choosing among 8 × 32,128 logits on v4 is 9,300 cycles.
_LOGIT_CYCLES = 0.04


def profile(device_kind: str) -> Profile:
    chip = next((c for c in CHIPS.values() if device_kind in c.kinds), CHIPS[_FOR_OTHER_KINDS])
    multiply_adds = chip.operations / 2 / chip.devices
    return Profile(
        bandwidth=chip.bandwidth / chip.devices,
        # Quantized weights are dequantized to bfloat16 inside the product.
        multiply_adds={32: multiply_adds / _FLOAT32_PASSES}
        | dict.fromkeys((16, 8, 4), multiply_adds),
        call_seconds=chip.call_seconds,
        logit_seconds=_LOGIT_CYCLES / chip.clock,
        skips_unused=False,
        batch_size=32,
        batch_tokens=32 * 512,
        batch_sizes=(1, 2, 4, 8, 16, 32),
        input_widths=(32,),
        first_capacity=128,
        # On each chip, the compiler's estimate for a product of 64 rows is within 5% of that for 8.
        tree_nodes=63,
    )
