"""Another checkout of this package, by its own clock, which leaves out the host's work."""

import sys
from typing import Any

from bench.engines import Engine, Rows


class Runner(Engine):
    packages = ("jax", "flax")

    def __init__(self, checkout: str, **settings: Any) -> None:
        sys.path.insert(0, checkout)
        import speculative

        self._generator = speculative.load(**settings)
        self._seconds = 0.0
        self._generator.prefix_cache_bytes = 0  # In case that checkout has one.

    def generate(self, inputs: Rows, limit: int) -> Rows:
        options = {"seed": 0} | self.options
        results = self._generator.generate(inputs, max_new_tokens=limit, **options)
        self._seconds = sum(result.seconds for result in results)
        return [result.tokens for result in results]

    def decode(self, inputs: Rows, limit: int, warm: bool = True, **options: Any) -> dict[str, Any]:
        return super().decode(inputs, limit, warm, **options) | {"seconds": self._seconds}

    def first_token(self, inputs: Rows) -> float:
        self.generate(inputs, 1)
        return self._seconds
