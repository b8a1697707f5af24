"""The back end for every device, in plain JAX."""
