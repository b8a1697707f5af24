"""Puts a checkpoint's weights where a back end wants them, one tensor at a time."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from speculative import progress
from speculative.checkpoints.huggingface import Checkpoint
from speculative.kernels import Backend
from speculative.kernels.packing import Packer
from speculative.models.network import Network

_READERS = 2  # Reading overlaps packing. More would only hold more tensors at once.


def load_network(checkpoint: Checkpoint, backend: Backend, *, as_draft: bool = False) -> Network:
    """A draft's matrices become int8 on the native back end: it only guesses."""
    config, readers = checkpoint.open_weights()
    pack = Packer(quantize=as_draft) if backend.native else None
    place = functools.partial(_place, pack=pack, dtype=jnp.dtype(backend.dtype))
    params = {}
    pool = ThreadPoolExecutor(_READERS)
    try:
        with progress.bar(f"Loading {checkpoint.name}", len(readers)) as advance:
            placed = pool.map(lambda name: place(name, readers[name]()), readers)
            for name, weights in zip(readers, placed, strict=True):
                params[name] = weights
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return Network(traverse_util.unflatten_dict(params, sep="/"), config, backend)


def _place(name: str, array: np.ndarray, pack: Packer | None, dtype: np.dtype) -> Any:
    # Norms, biases and position tables are tiny, and stay float32.
    if name.endswith(("/kernel", "/embedding")):
        array = array.astype(dtype, copy=False)
    if pack is not None:
        if name.endswith("/kernel"):
            return pack(array)
        array = array.astype(np.float32, copy=False)
    # A copy, so that the model outlives its file.
    return jax.block_until_ready(jax.device_put(array, may_alias=False))
