"""Parts of the benchmark and of the exactness check."""
