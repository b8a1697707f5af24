"""Lets the hosts of one job agree on what each of them finds by itself.

Hosts that went different ways would wait for each other for ever, or mix two models' weights.
Every host must make these calls, in the same order.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from speculative.errors import Error

T = TypeVar("T")


def are_several() -> bool:
    """Checks `is_initialized` first, because `process_count` would start JAX's back end."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


def from_every_host(value: Any) -> list[Any]:
    """Each process's value, as JSON, in the order of the processes."""
    if not are_several():
        return [value]
    own = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(own))).max())
    # Padding keeps the compiled sizes few.
    padded = np.frombuffer(own.ljust(1 << longest.bit_length()), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def on_every_host(work: Callable[[], T]) -> T:
    """This host's result. If `work` raises an `Error` on any host, every host raises one."""
    try:
        result = work()
    except Error as error:
        from_every_host(str(error))
        raise
    for process, message in enumerate(from_every_host(None)):
        if message is not None:
            raise Error(f"In process {process}: {message}")
    return result
