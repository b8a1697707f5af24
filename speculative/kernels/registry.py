"""Resolves the `kernels` and `dtype` options to a back end."""

import functools
from collections.abc import Callable
from typing import Any

from speculative.errors import Error, logger
from speculative.kernels.backend import Backend, default_dtype
from speculative.kernels.cuda import toolchain
from speculative.kernels.cuda.backend import LARGE_BATCH, CudaBackend
from speculative.kernels.native import operations
from speculative.kernels.native.backend import NativeBackend
from speculative.kernels.xla.backend import XlaBackend

_LABELS = {"native": "native", "cuda": "CUDA"}
_LOSSES = {
    "native": "is slower on a CPU than the native kernels",
    "cuda": "is slower than the CUDA kernels, and lets a draft flip a near tie",
}


def choose_backend(
    kernels: str, dtype: str | None, device: Any, check: Callable[[Backend], None] | None = None
) -> Backend:
    """A back end for one such device. `check` raises an `Error` if it cannot run the model.

    Kernels that were named and cannot run are an error. `auto` warns, and takes XLA.
    """
    name = _best_for(device, dtype) if kernels == "auto" else kernels
    xla = XlaBackend(dtype=dtype or default_dtype(device))
    if name == "xla":
        return xla
    _require_suitable(name, device, dtype)
    try:
        backend = (
            _native(xla.dtype) if name == "native" else _cuda(device, dtype, kernels == "auto")
        )
        if check is not None:
            check(backend)
    except Error as error:
        if kernels != "auto":
            raise Error(f"The {_LABELS[name]} kernels are unavailable: {error}.") from error
        _warn_once(f"Using XLA, which {_LOSSES[name]}: {error}.")
        return xla
    return backend


def _best_for(device: Any, dtype: str | None) -> str:
    if _has_bfloat16_card(device) and dtype != "float32":
        return "cuda"
    return "native" if device.platform == "cpu" else "xla"


def _has_bfloat16_card(device: Any) -> bool:
    card = toolchain.card_of(device)
    return card is not None and card.capability >= toolchain.LEAST_CAPABILITY


def _require_suitable(name: str, device: Any, dtype: str | None) -> None:
    if name == "native" and device.platform != "cpu":
        raise Error(f"kernels=native runs on a CPU, not on a {device.platform}; use auto or xla.")
    if name == "cuda" and not _has_bfloat16_card(device):
        raise Error(
            "kernels=cuda runs on an NVIDIA GPU of compute capability 8.0 or later, not on a "
            f"{device.device_kind}; use auto or xla."
        )
    if name == "cuda" and dtype == "float32":
        raise Error("kernels=cuda runs in bfloat16 or int8; use one of those, or kernels=xla.")


def _native(dtype: str) -> Backend:
    operations.library()
    return NativeBackend(dtype=dtype)


def _cuda(device: Any, dtype: str | None, is_auto: bool) -> Backend:
    """Whoever names these kernels gets them for batches of any size."""
    card = toolchain.card_of(device)
    assert card is not None
    toolchain.compiler_version()
    toolchain.launcher()
    large_batch = LARGE_BATCH if is_auto else None
    return CudaBackend(dtype=dtype or "bfloat16", card=card, large_batch=large_batch)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
