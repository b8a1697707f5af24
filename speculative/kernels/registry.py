"""Resolves the `kernels` and `dtype` options to a back end."""

import functools
from typing import Any

from speculative.errors import Error, logger
from speculative.kernels.backend import Backend, default_dtype
from speculative.kernels.native import operations
from speculative.kernels.native.backend import NativeBackend
from speculative.kernels.xla.backend import XlaBackend


def choose_backend(kernels: str, dtype: str | None, device: Any) -> Backend:
    """For one device like this one."""
    dtype = dtype or default_dtype(device)
    if kernels == "native":
        if device.platform != "cpu":
            raise Error(
                f"kernels=native runs on a CPU, not on a {device.platform}; use auto or xla."
            )
        try:
            operations.library()
        except Error as error:
            raise Error(f"The native kernels are unavailable: {error}.") from error
        return NativeBackend(dtype=dtype)
    if kernels == "auto" and device.platform == "cpu" and _native_or_warn():
        return NativeBackend(dtype=dtype)
    return XlaBackend(dtype=dtype)


@functools.cache
def _native_or_warn() -> bool:
    try:
        operations.library()
    except Error as error:
        logger.warning("Using XLA, which is slower on a CPU than the native kernels: %s.", error)
        return False
    return True
