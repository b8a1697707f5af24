"""This package, through its public interface. Compilation is taken off the clock."""

from collections.abc import Callable
from typing import Any

import speculative
from bench.engines import MAX_NEW_TOKENS, Engine, Rows, timed
from speculative.drafters.copy import CopyOr
from speculative.drafters.model import ModelDrafter


class Runner(Engine):
    packages = ("jax", "flax")

    def __init__(self, **settings: Any) -> None:
        self._generator = speculative.load(**settings)
        self._results: list[speculative.Result] = []
        self._target_bytes = self._generator._target.step_bytes()

    def generate(self, inputs: Rows, limit: int) -> Rows:
        self._results = self._generator.generate(inputs, max_new_tokens=limit, **self.options)
        return [result.tokens for result in self._results]

    def decode(self, inputs: Rows, warm: bool = True, **options: Any) -> dict[str, Any]:
        self.options = options
        outputs, seconds = self._timed(lambda: self.generate(inputs, MAX_NEW_TOKENS))
        calls = sum(result.target_calls for result in self._results)
        return {
            "outputs": outputs,
            "seconds": seconds,
            "calls": calls,
            "accepted": sum(result.accepted for result in self._results),
            "bytes_read": self._bytes(calls),
        }

    def first_token(self, inputs: Rows) -> float:
        """A whole first block, which is what a user waits for."""
        return self._timed(lambda: next(self._generator.stream(inputs[0]), None))[1]

    def compile_seconds(self) -> float:
        return self._generator._programs.seconds

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        before = self.compile_seconds()
        answer, seconds = timed(work)
        return answer, seconds - (self.compile_seconds() - before)

    def _bytes(self, calls: int) -> int:
        """The decoder weights that the steps read, with copied tokens counted as the model's."""
        drafter = self._generator._drafter
        drafter = drafter.other if isinstance(drafter, CopyOr) else drafter
        model: Any = drafter.model if isinstance(drafter, ModelDrafter) else None
        drafted = sum(result.drafted for result in self._results)
        return calls * self._target_bytes + (drafted * model.step_bytes() if model else 0)
