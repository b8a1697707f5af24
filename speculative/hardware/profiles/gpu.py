"""A data-centre GPU. Nothing here was measured."""

from speculative.hardware.profiles.profile import Profile

# An A100's data sheet gives 1,555 GB/s, and 156 (bfloat16) or 9.7 (float32) T multiply-adds/s.
# Quantized weights are dequantized to bfloat16. The overheads are guesses at a kernel's launch.
PROFILE = Profile(
    bandwidth=1555e9,
    multiply_adds={32: 9.7e12, 16: 156e12, 8: 156e12, 4: 156e12},
    call_seconds=5e-6,
    logit_seconds=5e-10,
    skips_unused=False,
    batch_size=32,
    batch_tokens=32 * 512,
    batch_sizes=(1, 2, 4, 8, 16, 32),
    input_widths=(32,),
    first_capacity=128,
    tree_nodes=31,
)
