"""Times the native kernels on real shapes, against this CPU's measured limits.

SPECULATIVE_ISA and SPECULATIVE_THREADS apply. Every figure is the best of several runs.
"""

import argparse
import ctypes
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from speculative import kernels
from speculative.hardware import host
from speculative.kernels import KVCache, Matrix, NativeBackend, Norm, Span
from speculative.kernels.native import build, packing

_BACKEND = NativeBackend()
_BEYOND_CACHES = 384 << 20  # Bytes.
_HEADS, _HEAD_SIZE, _ATTENTION_LAYERS = 16, 64, 24  # As in t5-large.


class Shape(NamedTuple):
    embed: int
    mlp: int
    gated: bool


SHAPES = {
    "t5-large": Shape(1024, 4096, gated=False),
    "flan-t5-large": Shape(1024, 2816, gated=True),
    "t5-small": Shape(512, 2048, gated=False),
    "SmolLM2-1.7B": Shape(2048, 8192, gated=True),
}


class Limits(NamedTuple):
    """In a second, on all threads together."""

    bytes: float
    floats: float  # Multiply-adds.
    integers: float


def best_seconds(run: Callable[[], object], budget: float = 1.0) -> float:
    jax.block_until_ready(run())
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        began = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - began)
    return min(times)


def measure_limits() -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).parent / "bench" / "peak.cc"
        path = Path(folder, "peak.so")
        build.compile_source(source, path, "-shared", "-fPIC", *build.chosen_variant().flags)
        peak = ctypes.CDLL(str(path))
    parts = np.array_split(np.ones(_BEYOND_CACHES, np.uint8), host.thread_count())

    def rate(name: str) -> float:
        function = peak[name]
        function.argtypes = [ctypes.c_void_p, ctypes.c_int64]
        function.restype = ctypes.c_int64

        def run() -> int:
            return sum(pool.map(lambda part: function(part.ctypes.data, part.size - 64), parts))

        # New threads may share a core for a second, which would halve the limit.
        return run() / best_seconds(run, budget=2.0)

    with ThreadPoolExecutor(len(parts)) as pool:
        return Limits(*map(rate, ("read_bytes", "float_multiply_adds", "integer_multiply_adds")))


def make_layers(shape: Shape, bits: int) -> list[list[Matrix]]:
    """Each has attention's four matrices, and then an MLP's."""
    embed, mlp, gated = shape
    sizes = [(embed, embed)] * 4 + [(embed, mlp)] * (1 + gated) + [(mlp, embed)]
    floats = [np.random.default_rng(0).standard_normal(size, np.float32) / 100 for size in sizes]
    count = 1 + 8 * _BEYOND_CACHES // (bits * sum(matrix.size for matrix in floats))
    return [[packing.pack(matrix, bits) for matrix in floats] for _ in range(count)]


@jax.jit
def products(layers: Sequence[Sequence[Matrix]], x: jax.Array, count: jax.Array) -> jax.Array:
    linear = functools.partial(_BACKEND.linear, count=count)
    norm = Norm(jax.numpy.ones(x.shape[-1]), 1e-6)
    for layer in layers:
        (x,) = linear(linear(x, layer[:3], norm=norm)[0], layer[3:4], residual=x)
        gated = len(layer[4:-1]) == 2
        activation: kernels.Activation = "gelu" if gated else "relu"
        (hidden,) = linear(x, layer[4:-1], norm=norm, gated=gated, activation=activation)
        (x,) = linear(hidden, layer[-1:], residual=x)
    return x


def time_products(layers: Sequence[Sequence[Matrix]], rows: int) -> float:
    shape = 1, rows, kernels.matrix_shape(layers[0][0])[0]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return best_seconds(functools.partial(products, layers, *jax.device_put((x, np.full(1, rows)))))


def report_products(name: str, bits: int, rows: Sequence[int], limits: Limits) -> None:
    """Prints the share of whichever limit binds."""
    layers = make_layers(SHAPES[name], bits)
    matrices = [matrix for layer in layers for matrix in layer]
    weights = sum(int(np.prod(kernels.matrix_shape(matrix))) for matrix in matrices)
    reading = sum(map(kernels.matrix_bytes, matrices)) / limits.bytes
    peak = limits.floats if bits > 8 else limits.integers
    seconds = {n: time_products(layers, n) for n in rows}
    cells = (
        f"{n * weights / s / 1e9:7.0f} {max(reading, n * weights / peak) / s:4.0%}"
        for n, s in seconds.items()
    )
    print(f"{name:14}{bits:5}", *cells, sep="", flush=True)


@jax.jit
def attentions(x: jax.Array, caches: Sequence[KVCache], span: Span, length: jax.Array) -> jax.Array:
    for cache in caches:
        x = _BACKEND.attend(x, cache, span, length=length, bias=jax.numpy.ones((_HEADS, 257)))
    return x


def report_attention(batch: int, queries: int, keys: int, limits: Limits) -> None:
    shape = (batch, keys, _HEADS, _HEAD_SIZE)
    length = np.full(batch, keys)
    x = np.random.default_rng(0).standard_normal(shape, np.float32) / 8
    caches = [jax.jit(_BACKEND.fill_cache)(x, x, length) for _ in range(_ATTENTION_LAYERS)]
    span = Span(jax.numpy.zeros(batch, int), jax.numpy.full(batch, queries))
    operands = jax.device_put((x[:, :queries], caches, span, length))
    rate = 2 * x.size * len(caches) / best_seconds(lambda: attentions(*operands))
    share = max(rate * queries / limits.floats, rate * x.itemsize / limits.bytes)
    label = f"attention, {batch} x {queries} queries, {keys} keys"
    print(f"{label:43}{rate * queries / 1e9:7.0f} {share:4.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--bits", nargs="+", type=int, choices=(32, 16, 8, 4), default=[32, 16, 8, 4]
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 8, 16, 32, 512])
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    limits = measure_limits()
    threads = host.thread_count()
    print(f"{host.cpu_name()}, {build.instruction_set()}, {threads} threads")
    print("Limits: {:.1f} GB/s; {:.0f} G float32 and {:.0f} G int8 multiply-adds a second".format(
        *(limit / 1e9 for limit in limits)
    ))  # fmt: skip
    print("G multiply-adds a second, and the share of the limit that binds:")
    print(f"{'':14} bits", *(f"{n:7} rows" for n in arguments.rows), sep="")
    for bits in arguments.bits:
        for model in arguments.models:
            report_products(model, bits, arguments.rows, limits)
    for case in (1, 512, 512), (1, 8, 512), (1, 1, 512), (32, 32, 32), (32, 1, 32):
        report_attention(*case, limits)


if __name__ == "__main__":
    main()
