"""This package, on the wall clock. Compilation is taken off it."""

from collections.abc import Callable
from typing import Any

import speculative
from bench.engines import Engine, Rows, timed
from speculative import Result

# As every peer is run: the same samples each time, and nothing from the checkpoint.
_PINNED: dict[str, Any] = {"seed": 0, "generation_config": "none"}
_FIRST_BLOCK_LIMIT = 256


class Runner(Engine):
    packages = ("jax", "flax")

    def __init__(self, caches_prompts: bool = False, **settings: Any) -> None:
        self._generator = speculative.load(**settings)
        if not caches_prompts:  # Inputs recur, and a free prefill would flatter.
            self._generator.prefix_cache_bytes = 0
        self._results: list[Result] = []

    def generate(self, inputs: Rows, limit: int) -> Rows:
        self._results = self._generator.generate(
            inputs, max_new_tokens=limit, **_PINNED | self.options
        )
        return [result.tokens for result in self._results]

    def decode(self, inputs: Rows, limit: int, warm: bool = True, **options: Any) -> dict[str, Any]:
        self.options = options
        outputs, seconds = self._timed(lambda: self.generate(inputs, limit))
        return {
            "outputs": outputs,
            "seconds": seconds,
            "calls": sum(result.target_calls for result in self._results),
            "accepted": sum(result.accepted for result in self._results),
        }

    def first_token(self, inputs: Rows) -> float:
        """A whole first block, which is what a user waits for."""
        keywords = _PINNED | {"max_new_tokens": _FIRST_BLOCK_LIMIT}
        return self._timed(lambda: next(self._generator.stream(inputs[0], **keywords), None))[1]

    def step_seconds(self, inputs: Rows, limit: int, **options: Any) -> float:
        """The time for a token, without the prefill."""
        stats = self._generator.shared_scheduler.stats
        before = stats.seconds - stats.prefill_seconds
        outputs = self.decode(inputs, limit, **options)["outputs"]
        return (stats.seconds - stats.prefill_seconds - before) / sum(map(len, outputs))

    def compile_seconds(self) -> float:
        return self._generator.programs.seconds

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        before = self.compile_seconds()
        answer, seconds = timed(work)
        return answer, seconds - (self.compile_seconds() - before)
