"""How long a model's passes take: a guess from its shapes, and timings of the passes themselves."""
