"""The loop inside another program's `jit`, where the host cannot step in between blocks."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
from jaxtyping import Array, PyTree

from speculative.decoding import loop
from speculative.decoding.rules import FAULTS
from speculative.decoding.state import BatchInputs
from speculative.errors import Error
from speculative.kernels import Backend
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.sharding import bytes_per_device
from speculative.models.model import LoadedModel

_LARGEST_CONSTANTS = 1.9e9  # A program is serialised as one message of under 2 GiB.


def run_to_the_end(decoder: loop.Stepper, request: BatchInputs, new_tokens: int) -> PyTree:
    """The final state, in buffers with room for that many tokens after the widest prefix."""
    capacity = request.inputs.prefix.shape[1] + new_tokens + decoder.spare_slots
    _, state = loop.run(decoder, decoder.start(request, capacity))
    _stop_on_fault(state.fault.max())
    return state


def _stop_on_fault(fault: Array) -> None:
    """The host is called only then, and its error ends the surrounding program."""

    def fail(fault: Array) -> None:
        raise Error(FAULTS[fault.item()])

    jax.lax.cond(fault > 0, lambda: jax.debug.callback(fail, fault), lambda: None)


@functools.lru_cache(maxsize=2)
def read_constants(checkpoint: Checkpoint, backend: Backend, bits: int | None) -> LoadedModel:
    """A draft's weights, to be built into a program that has no argument for them."""
    if (size := bytes_per_device(checkpoint.config, backend)) > _LARGEST_CONSTANTS:
        raise Error(
            f"The draft {checkpoint.name} takes {size / 1e9:.1f} GB, and T5X's program can hold "
            f"{_LARGEST_CONSTANTS / 1e9} GB; use a smaller draft, or `speculative evaluate`."
        )
    # In a thread of its own, because this one is tracing.
    with ThreadPoolExecutor(1) as pool:
        return jax.device_get(pool.submit(checkpoint.load, backend).result())
