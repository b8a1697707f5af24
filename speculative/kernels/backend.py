"""The interface between the model families and the kernels. A back end is one subclass."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from speculative.hardware import gpus
from speculative.hardware.profiles import Profile
from speculative.kernels.operands import (
    Activation,
    Heads,
    KVCache,
    Matrix,
    Norm,
    Rotation,
    Scoring,
    Source,
    Span,
    Window,
)
from speculative.kernels.partitioning import Partitioner

_T = TypeVar("_T")


def default_dtype(device: Any = None) -> str:
    """bfloat16 where the device multiplies it in hardware. A T4 is faster in float32."""
    device = device or jax.devices()[0]
    return "float32" if device.platform == "cpu" or gpus.predates_ampere(device) else "bfloat16"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend(abc.ABC):
    """The kernels that run a model, the precision of its matrices, and its mesh if it has one."""

    dtype: str = "float32"
    partitioner: Partitioner | None = None

    name: ClassVar[str]  # As `--kernels` gives it.
    # Whether padding, finished rows and unused draft slots cost next to nothing.
    skips_unused: ClassVar[bool] = False
    # Whether attention holds a score for each query and key in memory.
    holds_all_scores: ClassVar[bool] = True
    # Whether float32 weights that are exactly bfloat16s are stored in 16 bits.
    narrows_weights: ClassVar[bool] = False
    # Whether a product with an integer matrix rounds its input to integers too.
    rounds_activations: ClassVar[bool] = False
    # Whether quantized weights load faster from a copy on disk than from their checkpoint.
    caches_quantized_weights: ClassVar[bool] = False
    # Whether it has not run on every kind of device, and so is checked on first use.
    needs_check: ClassVar[bool] = False
    # If set, a draft's matrices are quantized to this many bits.
    draft_bits: ClassVar[int | None] = None
    compiler_options: ClassVar[Mapping[str, str | bool]] = {}  # For XLA.

    # The devices and the types.

    @property
    def device(self) -> Any:
        """The first of its devices."""
        return self.partitioner.mesh.devices.flat[0] if self.partitioner else jax.devices()[0]

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def replicas(self) -> int:
        """The copies of the model, between which a batch is shared."""
        return self.partitioner.mesh.shape["data"] if self.partitioner else 1

    @property
    @abc.abstractmethod
    def profile(self) -> Profile: ...

    @property
    def float_dtype(self) -> str:
        """The type of the weights that are not quantized."""
        return default_dtype(self.device) if self.integer_bits else self.dtype

    @property
    def integer_bits(self) -> int | None:
        """The bits of a matrix's weights, if the dtype quantizes them."""
        return 8 if self.dtype == "int8" else None

    @property
    def fewest_bits(self) -> int:
        """The narrowest weights that it multiplies without first widening them in memory."""
        return 4

    @property
    def long_pass_bytes(self) -> float:
        """The bytes that a pass over a prompt may take on a device, if longer passes are faster."""
        return 0

    def unsupported(self, depths: Iterable[int], head_size: int) -> str | None:
        """Why it cannot run a decoder with matrices of these depths and such heads, if so."""
        return None

    def shard_batch(self, activations: Array, *axes: str) -> Array:
        """Shards the batch axis, and the logical `axes` that follow it."""
        if self.partitioner is None:
            return activations
        return self.partitioner.constrain(activations, "batch", *axes)

    # Other back ends that read the same weights and caches.

    def for_prefill(self) -> "Backend":
        """The back end for an encoder, a prompt or a whole text."""
        return self

    def for_batch(self, rows: int) -> "Backend":
        """The back end for every pass of a batch that begins with `rows` rows.

        If it is not `self`, the batch is too large to draft for, and decodes plainly.
        """
        return self

    # Saved programs.

    def kernels_of(self, program: jax.stages.Compiled) -> list:
        """The kernels that were compiled for that program and lie outside it, to be pickled."""
        return []

    def load_kernels(self, kernels: list) -> None:  # noqa: B027
        """Lets a later process run the program whose `kernels_of` these are."""

    # Weights and caches.

    @abc.abstractmethod
    def store_matrix(self, matrix: np.ndarray, bits: int | None = None) -> Matrix:
        """Copies an [in, out] matrix to one device, in `float_dtype` or quantized to `bits`.

        It may be called from several threads.
        """

    def store_and_check(self, matrix: np.ndarray, bits: int | None = None) -> tuple[Matrix, bool]:
        """`store_matrix`, and whether all the weights are finite. One pass may do both."""
        return self.store_matrix(matrix, bits), bool(np.isfinite(matrix).all())

    def lay_out(self, matrix: Array) -> Matrix:
        """An [in, out] matrix of floats that is on the devices, or its shape, as it is stored."""
        return matrix

    @abc.abstractmethod
    def empty_caches(
        self, layers: int, batch: int, capacity: int, heads: int, size: int
    ) -> list[KVCache]: ...

    @abc.abstractmethod
    def fill_cache(self, keys: Heads, values: Heads, count: Int[Array, " batch"]) -> KVCache:
        """A cache of capacity n that holds each row's first `count` keys and values."""

    @abc.abstractmethod
    def keep(
        self, caches: Sequence[KVCache], slots: Int[Array, "batch n"], span: Span
    ) -> list[KVCache]:
        """Moves the entries at `slots` to the span, in place, in each layer's cache."""

    # The operations of a pass. Only the first `count` tokens of each row matter.

    def run_pass(self, operations: Callable[[], _T]) -> _T:
        """Calls a function that is made of the operations below, which it may join."""
        return operations()

    def linear(
        self,
        x: Float[Array, "batch n depth"],
        weights: Sequence[Matrix],
        count: Int[Array, " batch"],
        *,
        norm: Norm | None = None,
        biases: Sequence[Float[Array, " columns"] | None] | None = None,
        activation: Activation = "none",
        gated: bool = False,
        residual: Float[Array, "batch n columns"] | None = None,
    ) -> Sequence[Float[Array, "batch n columns"]]:
        """residual + activation(norm(x) @ W + bias).

        Several [in, out] matrices share one pass and give an output each; they then take no
        residual. If `gated`, two give one output: activation(x @ first) * (x @ second).
        """
        biases = biases or [None] * len(weights)
        return self._linear(x, weights, count, norm, biases, activation, gated, residual)

    def logits(
        self,
        x: Float[Array, "batch n depth"],
        matrix: Matrix,
        count: Int[Array, " batch"],
        norm: Norm | None,
        bias: Float[Array, " vocab"] | None,
        soft_cap: float | None,
    ) -> Float[Array, "batch n vocab"]:
        (logits,) = self.linear(x, [matrix], count, norm=norm, biases=[bias])
        return soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits

    @abc.abstractmethod
    def normalize(
        self,
        x: Float[Array, "batch n ... size"],
        norm: Norm,
        count: Int[Array, " batch"],
        residual: Float[Array, "batch n ... size"] | None = None,
    ) -> Float[Array, "batch n ... size"]:
        """residual + norm(x), for a norm that no product can apply to its own input."""

    def self_attend(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        cache: KVCache,
        span: Span,
        *,
        rotation: Rotation | None = None,
        bias: Float[Array, "heads distances"] | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
        window: Window | None = None,
        source: Source | None = None,
        length: Int[Array, " batch"] | None = None,
    ) -> tuple[Heads, KVCache]:
        """Rotates a block's queries and keys, stores its keys and values, and attends to each
        token's ancestors and itself. Gives the result and the cache. See `attend`.

        With the block's end as `length`, each token sees the whole block.
        """
        if rotation is not None:
            queries = self.rotate(queries, *rotation)
            keys = self.rotate(keys, *rotation)
        cache = self.write(cache, keys, values, span)
        scoring = Scoring(scale, soft_cap, window)
        return self._attend(queries, cache, span, length, bias, scoring, source), cache

    def attend(
        self,
        queries: Heads,
        cache: KVCache,
        span: Span,
        *,
        length: Int[Array, " batch"] | None = None,
        bias: Float[Array, "heads distances"] | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
        window: Window | None = None,
        source: Source | None = None,
    ) -> Heads:
        """Attention to the first `length` keys, or without it to each query's ancestors and itself.

        With fewer heads in the cache, each serves a run of neighbouring query heads. `bias` is
        indexed by key position minus query position, with 0 in the middle; its ends hold for all
        greater distances. The keys of `source` join the same softmax, with no window or bias.
        """
        scoring = Scoring(scale, soft_cap, window)
        return self._attend(queries, cache, span, length, bias, scoring, source)

    @abc.abstractmethod
    def rotate(self, x: Heads, cos: Array, sin: Array) -> Heads:
        """Rotary positions: entries i and i + size / 2 of each head are turned by the angle i."""

    @abc.abstractmethod
    def write(self, cache: KVCache, keys: Heads, values: Heads, span: Span) -> KVCache:
        """Stores a block's keys and values, in place. What falls past the end is dropped."""

    def write_rotated(
        self, cache: KVCache, keys: Heads, values: Heads, span: Span, rotation: Rotation
    ) -> KVCache:
        """`write`, of keys that have not been rotated yet."""
        return self.write(cache, self.rotate(keys, *rotation), values, span)

    def split_heads(self, x: Heads, parts: int) -> Sequence[Heads]:
        """Equal runs of neighbouring heads, as from a joined query, key and value matrix."""
        return jnp.split(x, parts, axis=2)

    def last_token(
        self, x: Float[Array, "batch n embed"], count: Int[Array, " batch"]
    ) -> Float[Array, "batch 1 embed"]:
        return jnp.take_along_axis(x, jnp.maximum(count - 1, 0)[:, None, None], 1, mode="clip")

    @abc.abstractmethod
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
    ) -> Sequence[Array]: ...

    @abc.abstractmethod
    def _attend(
        self,
        queries: Array,
        cache: KVCache,
        span: Span,
        length: Array | None,
        bias: Array | None,
        scoring: Scoring,
        source: Source | None,
    ) -> Array: ...
