"""The algorithm, over arrays only. p is the target, q the draft and γ the block length."""
