"""The back end that `--kernels native` selects."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Array

from speculative.hardware import profiles
from speculative.kernels.backend import Backend
from speculative.kernels.native import operations, packing
from speculative.kernels.operands import KVCache, Matrix, Norm, Scoring, Source, Span
from speculative.kernels.xla.operations import attend_with_source


@dataclasses.dataclass(frozen=True, kw_only=True)
class NativeBackend(Backend):
    name: ClassVar[str] = "native"
    skips_unused: ClassVar[bool] = True
    holds_all_scores: ClassVar[bool] = False
    narrows_weights: ClassVar[bool] = True
    rounds_activations: ClassVar[bool] = True
    caches_quantized_weights: ClassVar[bool] = True
    draft_bits: ClassVar[int | None] = 8
    # Each call uses every core, so XLA gains nothing from running several at once. Its default
    # schedule would hold the projected keys and values of all layers together.
    compiler_options: ClassVar[Mapping[str, str | bool]] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    }

    @property
    def profile(self) -> profiles.Profile:
        return profiles.native_cpu()

    @property
    def _cache_dtype(self) -> str:
        return "bfloat16" if self.integer_bits else "float32"

    def store_matrix(self, matrix: np.ndarray, bits: int | None = None) -> Matrix:
        return self.store_and_check(matrix, bits)[0]

    def store_and_check(self, matrix: np.ndarray, bits: int | None = None) -> tuple[Matrix, bool]:
        return packing.pack_and_check(matrix, bits or (16 if self.dtype == "bfloat16" else None))

    def empty_caches(
        self, layers: int, batch: int, capacity: int, heads: int, size: int
    ) -> list[KVCache]:
        return operations.empty_caches(layers, (batch, capacity, heads, size), self._cache_dtype)

    def fill_cache(self, keys: Array, values: Array, count: Array) -> KVCache:
        return operations.fill_cache(keys, values, count, self._cache_dtype)

    def keep(self, caches: Sequence[KVCache], slots: Array, span: Span) -> list[KVCache]:
        return [operations.keep(cache, slots, span) for cache in caches]

    def normalize(self, x: Array, norm: Norm, count: Array, residual: Array | None = None) -> Array:
        return operations.normalize(x, norm, count, residual)

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        return operations.rotate(x, cos, sin)

    def write(self, cache: KVCache, keys: Array, values: Array, span: Span) -> KVCache:
        return operations.write(cache, keys, values, span)

    _linear = staticmethod(operations.linear)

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
        operands = queries, cache, span, length, bias, scoring
        return attend_with_source(operations.attend, *operands, source)
