"""Describes one launch of a kernel in csrc/: its buffers and its constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from speculative.errors import Error
from speculative.kernels.cuda import chain
from speculative.kernels.cuda.binaries import Kernel
from speculative.kernels.cuda.toolchain import Card

WARPS = 8
THREADS = 32 * WARPS

_MOST_BUFFERS = 16
_MOST_BLOCKS = 2**16 - 1  # CUDA's limit for a grid's second and third axes.
# A kernel's constant for the type of such a buffer may be either float type.
_TYPE_NAMES = {jnp.dtype(jnp.float32): "float", jnp.dtype(jnp.bfloat16): "bf16"}

Buffers = Mapping[str, Array | Sequence[Array] | None]


def launch(
    name: str,
    card: Card,
    *,
    early: Buffers | None = None,
    late: Buffers,
    results: Sequence[jax.ShapeDtypeStruct],
    constants: Mapping[str, Any],
    grid: tuple[int, int, int],
    shared_bytes: int = 0,
    in_place: str | None = None,
    has_scratch: bool = False,
) -> list[Array]:
    """Operands are keyed by the kernel's names for them. A list gives consecutive buffers.

    The kernel reads those in `early` before it waits for the previous one, and the others only
    after. The operand named `in_place` is also the last result. `Launch` explains `has_scratch`.
    """
    if shared_bytes > card.shared_bytes:
        raise Error(
            f"{name}.cu needs {shared_bytes} bytes of shared memory for this model, and the card "
            f"has {card.shared_bytes}; use kernels=xla"
        )
    if max(grid[1:]) > _MOST_BLOCKS:
        raise Error(f"{name}.cu cannot take a batch or a matrix this large; use kernels=xla")
    operands: list[Array] = []
    is_read_early: list[bool] = []
    indices = {}
    for buffers, is_early in ((early or {}, True), (late, False)):
        for key, given in buffers.items():
            arrays = jax.tree.leaves(given)
            indices[key] = len(operands) if arrays else -1
            operands += arrays
            is_read_early += [is_early] * len(arrays)
    assert len(operands) + len(results) <= _MOST_BUFFERS

    declared = {**constants, **indices, "OUT": len(operands)}
    header = "".join(_declaration(key, value) for key, value in declared.items())
    kernel = Kernel(name, header, grid, shared_bytes, card)
    overwritten = indices[in_place] if in_place else None
    return chain.run(
        chain.Launch(kernel, tuple(is_read_early), tuple(results), overwritten, has_scratch),
        operands,
    )


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def bfloat16s(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def as_floats(arrays: Any) -> Any:
    """A kernel reads a buffer's bytes as they are, so its type must be the one expected."""
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), arrays)


def as_ints(arrays: Any) -> Any:
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.int32), arrays)


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _declaration(key: str, value: Any) -> str:
    if key.endswith("Type"):
        return f"using {key} = {_TYPE_NAMES[jnp.dtype(value)]};\n"
    if isinstance(value, float):
        return f"constexpr float {key} = {value};\n"
    return f"constexpr int {key} = {int(value)};\n"
