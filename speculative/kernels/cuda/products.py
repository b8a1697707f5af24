"""Tiles and launches linear.cu. No choice that is made here changes a bit of the result."""

import math
import typing
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from speculative.kernels.cuda import rows
from speculative.kernels.cuda.launch import (
    THREADS,
    WARPS,
    as_floats,
    as_ints,
    bfloat16s,
    ceil_div,
    floats,
    launch,
)
from speculative.kernels.cuda.toolchain import Card
from speculative.kernels.operands import Activation, Norm, TransposedMatrix

DEPTH_MULTIPLE = 16  # A 16-byte copy of int8 weights lies within one row.

_TILE_ROWS, _TILE_TOKENS = 16, 8  # The shape of one mma instruction.
_MOST_TOKEN_TILES = 4
_LARGE_MATRIX = 2**22  # From this many weights on, a norm on many tokens gets a kernel of its own.
_RING_STEP_BYTES = 32 << 10  # The largest stage of a ring.
# The registers that a thread has for fetching activations ahead, by the blocks in a multiprocessor.
_SPARE_REGISTERS = {1: 110, 2: 40}
_MOST_AHEAD = 4


class _Tiling(NamedTuple):
    """The kernel's tiling constants, by their names in lower case."""

    row_tiles: int
    token_tiles: int
    stages: int  # The stages of the ring buffer of weights.
    resident: int  # Blocks in a multiprocessor.
    ahead: int  # Steps of activations that are fetched before they are used.

    @property
    def shared_bytes(self) -> int:
        """The ring's memory later holds the warps' sums."""
        sums = WARPS * _TILE_TOKENS * self.token_tiles * (_TILE_ROWS * self.row_tiles + 4) * 4
        return max(self.stages * _stage_bytes(self.row_tiles), sums)


def linear(
    card: Card,
    x: Array,
    weights: Sequence[TransposedMatrix],
    count: Array,
    norm: Norm | None,
    biases: Sequence[Array | None],
    activation: Activation = "none",
    gated: bool = False,
    residual: Array | None = None,
    soft_cap: float | None = None,
) -> list[Array]:
    """After an activation the result is bfloat16, as the product that reads it wants it."""
    batch, n, depth = x.shape
    tokens = batch * n
    bits = weights[0].bits
    widths = [len(matrix.values) for matrix in weights]
    factor = None
    if norm is not None and norm.bias is not None:
        x = rows.normalize(card, x, norm)
        norm = None
    elif norm is not None and tokens > _TILE_TOKENS and depth * sum(widths) >= _LARGE_MATRIX:
        (x, factor), norm = _prenorm(card, x, norm, bits), None  # Or each block would redo it.
    if any(bias is not None for bias in biases):
        biases = [jnp.zeros(w) if b is None else b for b, w in zip(biases, widths, strict=True)]

    widths = widths[:1] if gated else widths
    activation_bytes = x.dtype.itemsize, 4 * (norm is not None)
    tiling = _tiling(card, tokens, depth, widths, bits, gated, *activation_bytes)
    token_blocks = ceil_div(tokens, _TILE_TOKENS * tiling.token_tiles)
    out_type = jnp.float32 if activation == "none" else jnp.bfloat16
    constants = {
        "TOKENS": tokens, "ROW_TOKENS": n, "DEPTH": depth, "BITS": bits, "GATED": gated,
        "ACTIVATION": typing.get_args(Activation).index(activation),
        "EPSILON": float(norm.epsilon if norm else 0), "SOFT_CAP": float(soft_cap or 0),
        "XType": x.dtype, "OutType": out_type,
        **{f"WIDTH{i}": width for i, width in enumerate([*widths, 0, 0][:3])},
        **{name.upper(): value for name, value in tiling._asdict().items()},
    }  # fmt: skip
    early = {
        "WEIGHTS": [matrix.values for matrix in weights],
        "SCALES": [matrix.scales for matrix in weights],
        "NORM": as_floats(norm and norm.scale),
        "BIASES": as_floats(list(biases)),
        "COUNT": as_ints(count) if token_blocks > 1 else None,  # A lone block is seldom unused.
    }
    return launch(
        "linear",
        card,
        early=early,
        late={"X": x, "FACTOR": factor, "RESIDUAL": as_floats(residual)},
        results=[jax.ShapeDtypeStruct((batch, n, width), out_type) for width in widths],
        constants=constants,
        grid=(token_blocks, _row_blocks(widths, tiling.row_tiles, gated), 1),
        shared_bytes=tiling.shared_bytes,
    )


def _prenorm(card: Card, x: Array, norm: Norm, bits: int) -> list[Array]:
    tokens = math.prod(x.shape[:-1])
    depth = x.shape[-1]
    return launch(
        "prenorm",
        card,
        late={"X": x, "NORM": as_floats(norm.scale)},
        results=[bfloat16s(*x.shape), floats(tokens)],
        constants={"DEPTH": depth, "BITS": bits, "EPSILON": float(norm.epsilon), "XType": x.dtype},
        grid=(tokens, 1, 1),
        shared_bytes=4 * (16 + depth),
    )


def _tiling(
    card: Card,
    tokens: int,
    depth: int,
    widths: Sequence[int],
    bits: int,
    gated: bool,
    x_bytes: int,
    scale_bytes: int,
) -> _Tiling:
    token_tiles = min(_MOST_TOKEN_TILES, ceil_div(tokens, _TILE_TOKENS))
    # Each block reads all of x, so blocks are as tall as they can be and still fill the card.
    fitting = (r for r in (4, 2) if _row_blocks(widths, r, gated) >= card.busy_blocks)
    row_tiles = next(fitting, 1)

    # A full ring takes over half of a multiprocessor's memory, so that such blocks spread evenly.
    ring_bytes = (card.shared_bytes // 2 // _RING_STEP_BYTES + 1) * _RING_STEP_BYTES
    steps = ceil_div(depth * bits, 128 * 4 * WARPS)  # Four lanes of each warp copy 128 bits each.
    stages = min(steps, ring_bytes // _stage_bytes(row_tiles))
    resident = 1 if 2 * stages * _stage_bytes(row_tiles) > 1.5 * ring_bytes else 2

    step_registers = (token_tiles * x_bytes + scale_bytes) * 32 // bits
    spare_registers = _SPARE_REGISTERS[resident] - 2 * row_tiles * token_tiles
    ahead = max(1, min(_MOST_AHEAD, steps, spare_registers // step_registers))
    return _Tiling(row_tiles, token_tiles, stages, resident, ahead)


def _row_blocks(widths: Sequence[int], row_tiles: int, gated: bool) -> int:
    """Two gated matrices share each block's rows."""
    columns = row_tiles * _TILE_ROWS // (2 if gated else 1)
    return sum(ceil_div(width, columns) for width in widths)


def _stage_bytes(row_tiles: int) -> int:
    return 2 * row_tiles * THREADS * 16
