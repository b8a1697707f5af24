"""The back end that `--kernels cuda` selects."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from speculative.hardware import profiles
from speculative.kernels.backend import Backend
from speculative.kernels.cuda import attention, binaries, chain, matrices, products, rows
from speculative.kernels.cuda.toolchain import Card
from speculative.kernels.operands import (
    Activation,
    KVCache,
    Matrix,
    Norm,
    Rotation,
    Scoring,
    Source,
    Span,
    TransposedMatrix,
    Window,
)
from speculative.kernels.xla import operations
from speculative.kernels.xla.backend import XlaBackend

_T = TypeVar("_T")

# On an H100, XLA's plain step is as fast as ours at 32 rows, where a draft still pays on these
# kernels. At 64 rows, even the shortest block, of two tokens a row, is expected to cost too much.
LARGE_BATCH = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class XlaOnCudaLayout(XlaBackend):
    """XLA's operations, on the weights and the caches of the CUDA kernels."""

    dtype: str = "bfloat16"

    @property
    def float_dtype(self) -> str:
        return "bfloat16"

    @property
    def fewest_bits(self) -> int:
        return 8

    def lay_out(self, matrix: Array) -> Matrix:
        return matrices.transposed(matrix)

    def store_matrix(self, matrix: np.ndarray, bits: int | None = None) -> Matrix:
        stored = TransposedMatrix(jax.device_put(matrix.T.astype(jnp.bfloat16)))
        return jax.block_until_ready(matrices.quantize(stored, bits) if bits else stored)

    def empty_caches(
        self, layers: int, batch: int, capacity: int, heads: int, size: int
    ) -> list[KVCache]:
        shape = batch, capacity, heads, size
        return [operations.empty_cache(shape, "bfloat16", "gpu", self.partitioner)] * layers


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudaBackend(XlaOnCudaLayout):
    """Decoding passes are chains of our kernels. They give a token the same bits in any pass."""

    card: Card
    large_batch: int | None = LARGE_BATCH  # A batch of this many rows or more stays on XLA.

    name: ClassVar[str] = "cuda"
    needs_check: ClassVar[bool] = True

    @property
    def profile(self) -> profiles.Profile:
        return profiles.cuda_gpu(self.device.device_kind)

    def unsupported(self, depths: Iterable[int], head_size: int) -> str | None:
        most = attention.PADDED_HEAD_SIZES[-1]
        if head_size % attention.HEAD_MULTIPLE or head_size > most:
            return (
                f"a head has {head_size} entries, and they take multiples of "
                f"{attention.HEAD_MULTIPLE} up to {most}"
            )
        if odd := [depth for depth in depths if depth % products.DEPTH_MULTIPLE]:
            return (
                f"a matrix has {odd[0]} rows, and they take multiples of {products.DEPTH_MULTIPLE}"
            )
        return None

    def for_prefill(self) -> Backend:
        return XlaOnCudaLayout(dtype=self.dtype, partitioner=self.partitioner)

    def for_batch(self, rows: int) -> Backend:
        return self.for_prefill() if self.large_batch and rows >= self.large_batch else self

    def kernels_of(self, program: jax.stages.Compiled) -> list:
        return list(dict.fromkeys(chain.kernels_in(program.as_text() or "")))

    def load_kernels(self, kernels: list) -> None:
        binaries.load(kernels)

    def run_pass(self, operations: Callable[[], _T]) -> _T:
        return chain.chained(operations)

    def keep(self, caches: Sequence[KVCache], slots: Array, span: Span) -> list[KVCache]:
        return self.run_pass(lambda: [attention.keep(self.card, c, slots, span) for c in caches])

    def logits(
        self,
        x: Array,
        matrix: Any,
        count: Array,
        norm: Norm | None,
        bias: Array | None,
        soft_cap: float | None,
    ) -> Array:
        return products.linear(self.card, x, [matrix], count, norm, [bias], soft_cap=soft_cap)[0]

    def normalize(self, x: Array, norm: Norm, count: Array, residual: Array | None = None) -> Array:
        return rows.normalize(self.card, x, norm, residual)

    def self_attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        cache: KVCache,
        span: Span,
        *,
        rotation: Rotation | None = None,
        bias: Array | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
        window: Window | None = None,
        source: Source | None = None,
        length: Array | None = None,
    ) -> tuple[Array, KVCache]:
        scoring = Scoring(scale, soft_cap, window)
        new = keys, values
        return attention.self_attend(
            self.card, queries, new, cache, span, rotation, bias, scoring, source, length
        )

    def write_rotated(
        self, cache: KVCache, keys: Array, values: Array, span: Span, rotation: Rotation
    ) -> KVCache:
        return attention.write(self.card, cache, keys, values, span, rotation)

    def split_heads(self, x: Array, parts: int) -> Sequence[Array]:
        return rows.split_heads(self.card, x, parts)

    def last_token(self, x: Array, count: Array) -> Array:
        return rows.last_token(self.card, x, count)

    def _linear(
        self,
        x: Array,
        weights: Sequence[Any],
        count: Array,
        norm: Norm | None,
        biases: Sequence[Array | None],
        activation: Activation,
        gated: bool,
        residual: Array | None,
    ) -> Sequence[Array]:
        return products.linear(
            self.card, x, weights, count, norm, biases, activation, gated, residual
        )

    def _attend(
        self,
        queries: Array,
        cache: KVCache,
        span: Span,
        length: Array | None,
        bias: Array | None,
        scoring: Scoring,
        source: Source | None,
    ) -> Array:
        return attention.attend(self.card, queries, cache, span, length, bias, scoring, source)[0]
