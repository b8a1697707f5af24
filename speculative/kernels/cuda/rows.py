"""Launches the small kernels that work on whole rows of activations."""

import math

from jaxtyping import Array

from speculative.kernels.cuda.launch import WARPS, as_floats, as_ints, ceil_div, floats, launch
from speculative.kernels.cuda.toolchain import Card
from speculative.kernels.operands import Norm

_WARP_DEPTH = 512  # One warp normalizes a row of up to this many entries, and a block a longer one.


def normalize(card: Card, x: Array, norm: Norm, residual: Array | None = None) -> Array:
    count = math.prod(x.shape[:-1])
    depth = x.shape[-1]
    row_warps = 1 if depth <= _WARP_DEPTH else WARPS
    constants = {
        "ROWS": count,
        "DEPTH": depth,
        "ROW_WARPS": row_warps,
        "EPSILON": float(norm.epsilon),
    }
    return launch(
        "normalize",
        card,
        late=as_floats({"X": x, "SCALE": norm.scale, "BIAS": norm.bias, "RESIDUAL": residual}),
        results=[floats(*x.shape)],
        constants=constants,
        grid=(ceil_div(count * row_warps, WARPS), 1, 1),
        shared_bytes=2 * WARPS * 4,
    )[0]


def split_heads(card: Card, x: Array, parts: int) -> list[Array]:
    batch, n, heads, size = x.shape
    return launch(
        "copy_rows",
        card,
        late={"X": as_floats(x), "COUNT": None},
        results=[floats(batch, n, heads // parts, size)] * parts,
        constants={"TOKENS": n, "PARTS": parts, "WIDTH": heads // parts * size},
        grid=(batch * n, 1, 1),
    )


def last_token(card: Card, x: Array, count: Array) -> Array:
    batch, n, width = x.shape
    return launch(
        "copy_rows",
        card,
        late={"X": as_floats(x), "COUNT": as_ints(count)},
        results=[floats(batch, 1, width)],
        constants={"TOKENS": n, "PARTS": 1, "WIDTH": width},
        grid=(batch, 1, 1),
    )[0]
