"""Calls into csrc/ through `jax.ffi`."""

import ctypes
import functools
import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from speculative.errors import Error, first_line
from speculative.hardware import host
from speculative.kernels.native import build
from speculative.kernels.operands import (
    Activation,
    KVCache,
    Norm,
    PackedMatrix,
    PanelCache,
    Scoring,
    Span,
    Window,
)

_ABSENT = np.zeros(0, np.float32)
_NO_TREE = (np.zeros(0, bool), np.zeros(0, np.int32))
_NO_WINDOW = Window(2**31 - 1, 2**31 - 1)
_OPERATIONS = ("linear", "normalize", "write", "fill", "keep", "rotate", "attend", "allocate")
# XLA:CPU would widen a true bfloat16 cache whenever it moved rows.
_CACHE_TYPES = {"float32": np.float32, "bfloat16": np.uint16}


@functools.cache
def library() -> ctypes.CDLL:
    """Builds, loads and registers the kernels, once a process."""
    path = build.library_path()
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"they could not be loaded ({first_line(error)}); delete {path}") from error
    loaded.speculative_start(host.thread_count())
    address = ctypes.c_void_p
    number = ctypes.c_int64
    loaded.speculative_pack.argtypes = [address, *[number] * 5, address, number]
    loaded.speculative_pack.restype = ctypes.c_bool
    loaded.speculative_repack.argtypes = [address, *[number] * 3, address, number]
    loaded.speculative_panel_bytes.argtypes = [number, number]
    loaded.speculative_panel_bytes.restype = number
    for operation in _OPERATIONS:
        name = f"speculative_{operation}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(loaded[name]), platform="cpu")
    return loaded


def panel_count(columns: int) -> tuple[int, int]:
    """How many panels hold `columns`, and their width on this CPU."""
    width = library().speculative_panel_width()
    return -(-columns // width), width


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _or_absent(operand: Array | None) -> Array | np.ndarray:
    return _ABSENT if operand is None else operand


def linear(
    x: Array,
    weights: Sequence[PackedMatrix],
    count: Array,
    norm: Norm | None,
    biases: Sequence[Array | None],
    activation: Activation,
    gated: bool,
    residual: Array | None,
) -> Sequence[Array]:
    if len({min(weight.bits, 16) for weight in weights}) > 1:
        raise ValueError("Matrices that share a pass must be quantized alike, or not at all.")
    with_output = weights[:1] if gated else weights
    outputs = [_floats(*x.shape[:2], weight.columns) for weight in with_output]
    matrices = [(w.panels, bias) for w, bias in zip(weights, biases, strict=True)]
    scale, epsilon, shift = norm or (None, 0.0, None)
    return jax.ffi.ffi_call("speculative_linear", outputs)(
        x,
        count,
        *map(_or_absent, (scale, shift, residual)),
        *(_or_absent(array) for matrix in matrices for array in matrix),
        epsilon=np.float32(epsilon),
        activation=np.int32(typing.get_args(Activation).index(activation)),
        gated=np.bool_(gated),
    )


def normalize(x: Array, norm: Norm, count: Array, residual: Array | None) -> Array:
    return jax.ffi.ffi_call("speculative_normalize", _floats(*x.shape))(
        x,
        count,
        *map(_or_absent, (norm.scale, norm.bias, residual)),
        epsilon=np.float32(norm.epsilon),
    )


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """XLA:CPU would work the sines out again for every head of every layer."""
    cos, sin = (jnp.broadcast_to(part, (*x.shape[:2], part.shape[-1])) for part in (cos, sin))
    return jax.ffi.ffi_call("speculative_rotate", _floats(*x.shape))(x, cos, sin)


def _cache_shapes(shape: Sequence[int], dtype: str) -> list[jax.ShapeDtypeStruct]:
    batch, capacity, heads, size = shape
    key_panels, width = panel_count(capacity)
    keys = batch, heads, key_panels, size, width
    values = batch, heads, panel_count(size)[0], key_panels * width, width
    return [jax.ShapeDtypeStruct(part, _CACHE_TYPES[dtype]) for part in (keys, values)]


def fill_cache(keys: Array, values: Array, count: Array, dtype: str) -> KVCache:
    shapes = _cache_shapes(keys.shape, dtype)
    filled = jax.ffi.ffi_call("speculative_fill", shapes)(keys, values, count)
    return PanelCache(filled[0], filled[1])


def empty_caches(layers: int, shape: Sequence[int], dtype: str) -> list[KVCache]:
    keys, values = _cache_shapes(shape, dtype)
    return allocate([PanelCache(keys, values)] * layers)  # type: ignore[arg-type]


def allocate(like: list[KVCache]) -> list[KVCache]:
    """Unwritten caches of these shapes."""
    shapes, structure = jax.tree.flatten(like)
    # One call for all layers: XLA would merge equal calls and then copy the result.
    buffers = jax.ffi.ffi_call("speculative_allocate", shapes)() if like else []
    return jax.tree.unflatten(structure, buffers)


def _extent(span: Span) -> tuple[Array, Array]:
    return jnp.broadcast_to(span.position, span.count.shape), span.count


def _update(operation: str, cache: KVCache, *operands: Array) -> KVCache:
    shapes = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in jax.tree.leaves(cache)]
    call = jax.ffi.ffi_call(f"speculative_{operation}", shapes, input_output_aliases={0: 0, 1: 1})
    keys, values = call(cache.keys, cache.values, *operands)
    return PanelCache(keys, values)


def write(cache: KVCache, keys: Array, values: Array, span: Span) -> KVCache:
    return _update("write", cache, keys, values, *_extent(span))


def keep(cache: KVCache, slots: Array, span: Span) -> KVCache:
    return _update("keep", cache, slots, *_extent(span))


def attend(
    queries: Array,
    cache: KVCache,
    span: Span,
    length: Array | None,
    bias: Array | None,
    scoring: Scoring,
    with_totals: bool = False,
) -> tuple[Array, Array | None]:
    window = scoring.window or _NO_WINDOW
    tree = span.tree if length is None else None
    shapes = _floats(*queries.shape), _floats(*queries.shape[:-1], int(with_totals))
    attended, log_totals = jax.ffi.ffi_call("speculative_attend", shapes)(
        queries,
        cache.keys,
        cache.values,
        *_extent(span),
        span.count if length is None else length,
        _or_absent(bias),
        *(_NO_TREE if tree is None else (tree.mask, tree.positions)),
        causal=np.bool_(length is None),
        scale=np.float32(scoring.scale),
        before=np.int32(window.before),
        after=np.int32(window.after),
        soft_cap=np.float32(scoring.soft_cap or 0),
    )
    return attended, log_totals if with_totals else None
