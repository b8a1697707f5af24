"""T5 and GPT-2 in Flax Linen, built from the operations in `kernels`."""
