"""Runs compilations on the cores that decoding leaves idle."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from speculative.hardware import host

_T = TypeVar("_T")

_THREAD_NAME = "speculative compiler"
# Keeping an accelerator busy takes two cores: one runs Python, and one launches kernels.
_DRIVING_CORES = 2


def count(platform: str) -> int:
    busy = host.thread_count() if platform == "cpu" else 0
    return max(0, host.usable_cores() - max(busy, _DRIVING_CORES))


def start(work: Callable[[], _T]) -> Future[_T]:
    """Runs `work` in a thread that Python waits for at exit, as XLA cannot stop mid-compile."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=False).start()
    return result


def are_busy() -> bool:
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())
