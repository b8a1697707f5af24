"""Runs compilations on the cores that decoding leaves idle."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from speculative.hardware import host

_T = TypeVar("_T")

_THREAD_NAME = "speculative compiler"
_DRIVING_CORES = 2  # They keep an accelerator busy: one runs Python, and one launches kernels.


def count(platform: str) -> int:
    busy = host.thread_count() if platform == "cpu" else 0
    return max(0, host.usable_cores() - max(busy, _DRIVING_CORES))


def start(work: Callable[[], _T]) -> Future[_T]:
    """Python waits for it at the exit, since XLA cannot be torn down while it compiles."""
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
