"""One module for each way to run a model. None samples. All go from token ids to token ids."""

import abc
import os
import time
from collections.abc import Callable
from typing import Any

EOS = 1

Rows = list[list[int]]


class Engine(abc.ABC):
    packages: tuple[str, ...] = ()  # Whose versions are reported.
    pid = os.getpid()  # Of the process that holds the model.
    options: dict[str, Any] = {}  # The request's, under our own names: batch_size, num_beams.

    @abc.abstractmethod
    def generate(self, inputs: Rows, limit: int) -> Rows: ...

    def warm_up(self, inputs: Rows, limit: int) -> None:  # noqa: B027
        """Untimed work before a request, such as compilation."""

    def decode(self, inputs: Rows, limit: int, warm: bool = True, **options: Any) -> dict[str, Any]:
        self.options = options
        if warm:
            self.warm_up(inputs, limit)
        outputs, seconds = timed(lambda: self.generate(inputs, limit))
        return {"outputs": outputs, "seconds": seconds}

    def first_token(self, inputs: Rows) -> float:
        self.warm_up(inputs, 1)
        return timed(lambda: self.generate(inputs, 1))[1]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def through_eos(tokens: list[int], eos: int = EOS) -> list[int]:
    return tokens[: tokens.index(eos) + 1] if eos in tokens else tokens
