"""The back end that `--kernels xla` selects."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from speculative.hardware import gpus, profiles, tpus
from speculative.kernels.backend import Backend
from speculative.kernels.operands import Activation, KVCache, Matrix, Norm, Scoring, Source, Span
from speculative.kernels.xla import long_passes, operations, quantization

_LONG_PASS_SHARE = 0.05  # A long pass over a prompt may take this share of a device's memory.


@dataclasses.dataclass(frozen=True, kw_only=True)
class XlaBackend(Backend):
    name: ClassVar[str] = "xla"

    @classmethod
    def for_training(cls, like: Backend) -> Self:
        """A float back end. On a CPU bfloat16 is slow, and its cache writes have no gradient."""
        dtype = "float32" if like.platform == "cpu" else like.float_dtype
        return cls(dtype=dtype, partitioner=like.partitioner)

    @property
    def profile(self) -> profiles.Profile:
        return profiles.for_xla(self.platform, self.device.device_kind, jax.process_count())

    @property
    def fewest_bits(self) -> int:
        """A GPU would widen 4-bit matrices in memory. On a mesh of CPUs, JAX 0.10 gives them a
        layout that its own programs refuse."""
        is_cpu_mesh = self.platform == "cpu" and self.partitioner is not None
        return 8 if self.platform == "gpu" or is_cpu_mesh else 4

    @property
    def long_pass_bytes(self) -> float:
        """A share of the memory on the device's data sheet, or on the smallest known one. Free
        memory is not used, since it would vary with the draft."""
        if self.platform == "cpu":
            return 0
        memory = {card.kind: card.memory_gib << 30 for card in gpus.CARDS.values()}
        for chip in tpus.CHIPS.values():
            memory |= dict.fromkeys(chip.kinds, chip.memory // chip.devices)
        return _LONG_PASS_SHARE * memory.get(self.device.device_kind, min(memory.values()))

    def store_matrix(self, matrix: np.ndarray, bits: int | None = None) -> Matrix:
        array = jax.device_put(np.array(matrix, jnp.dtype(self.float_dtype), order="C"))
        return jax.block_until_ready(quantization.quantize(array, bits) if bits else array)

    def empty_caches(
        self, layers: int, batch: int, capacity: int, heads: int, size: int
    ) -> list[KVCache]:
        shape = batch, capacity, heads, size
        cache = operations.empty_cache(shape, self.float_dtype, self.platform, self.partitioner)
        return [cache] * layers

    def fill_cache(self, keys: Array, values: Array, count: Array) -> KVCache:
        where = self.platform, self.partitioner
        return operations.filled_cache(keys, values, self.float_dtype, *where)

    def keep(self, caches: Sequence[KVCache], slots: Array, span: Span) -> list[KVCache]:
        return [operations.keep(cache, slots, span) for cache in caches]

    def normalize(self, x: Array, norm: Norm, count: Array, residual: Array | None = None) -> Array:
        x = operations.normalize(x, norm, in_fixed_order=self.float_dtype == "bfloat16")
        return x if residual is None else residual + x

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        return operations.rotate(x, cos, sin)

    def write(self, cache: KVCache, keys: Array, values: Array, span: Span) -> KVCache:
        return operations.write(cache, keys, values, span)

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
        return operations.linear(x, weights, norm, biases, activation, gated, residual)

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
        def attend(queries: Array, span: Span) -> Array:
            operands = queries, cache, span, length, bias, scoring
            return operations.attend_with_source(operations.attend, *operands, source)

        if length is not None or not span.slot_limit:
            return attend(queries, span)
        cache = cache.first_slots(span.slot_limit)
        n = queries.shape[1]
        if n <= long_passes.QUERIES:
            return attend(queries, span)
        is_plain = bias is None and source is None and scoring == Scoring(scoring.scale)
        is_whole = span.is_first and n == span.slot_limit and self.partitioner is None
        if is_plain and is_whole and long_passes.can_fuse(self.device, queries, cache):
            return long_passes.fused(queries, cache, scoring.scale)
        return long_passes.in_parts(attend, queries, span)
