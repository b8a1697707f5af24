"""The decoding loops, verifiers, sampling and logits processors, as pure functions of arrays.
Throughout, p is the target, q the draft and γ the block length."""
