"""How long a model's passes take: guessed from its shapes, or timed on the native kernels."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from speculative.decoding.costs import Number, PassTime
from speculative.decoding.protocols import Inputs
from speculative.kernels import Backend, matrix_bits
from speculative.models.config import ModelCache, ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import OUTPUT

_TYPICAL_CONTEXT = 96  # Tokens that a step attends to: a sentence and half of its translation.
# A multiply-add in a step's attention takes this many times as long as one in a matrix product.
_ATTENTION_SLOWDOWN = 8
_SCALE_BITS = {4: 0.5}  # Extra bits per weight, where small groups have their own scales.
_TIMED_TOKENS = (1, 2, 4, 8, 16, 64)  # Past the last, each further token costs alike.
_MIN_ROUNDS, _MAX_ROUNDS = 3, 9
# A pass's time per token falls as tokens are added. If it rises by this factor, other work on the
# machine disturbed the timing.
_DISTURBED_RISE = 1.1
# The measured cost of padding counts as at least this share of the guessed cost. For T5-large on an
# idle Zen 5, it was 0.8 of the guess.
_MIN_PADDING_SHARE = 0.5

# A case is (slots, used slots, passes). With no passes, it times only the overhead of the call.
Case: TypeAlias = tuple[int, int, int]


class PassTimes(NamedTuple):
    decoding: PassTime
    padding: float  # The seconds for each unused slot.


Timed: TypeAlias = Mapping[tuple[ModelConfig, int], PassTimes]  # By the model and its bits.


def roofline(reading: Number, arithmetic: Number) -> Number:
    """Reading the weights and multiplying by them overlap, though not perfectly."""
    return (reading**4 + arithmetic**4) ** 0.25


class UnknownTiming:
    """For a user's own model: at 16 tokens, arithmetic takes as long as reading the weights."""

    decoding = PassTime.of(lambda tokens: roofline(1, tokens / 16))
    padding = None

    def tree_nodes(self, rows: int) -> int:
        return 0


class ModelTiming(NamedTuple):
    """A model with `bits` for each weight of its matrices. What is not in `timed` is a guess."""

    config: ModelConfig
    backend: Backend
    bits: int
    output_bits: int | None = None  # Set if the output matrix has a different precision.
    timed: Timed = {}
    cached_tokens: int = 0  # The total over all rows, if the inputs' lengths are known.

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        return cls(model.config, model.backend, model.bits, matrix_bits(model.params[OUTPUT]))

    def tree_nodes(self, rows: int) -> int:
        """The most nodes of a default draft tree. Only a lone sequence has room for one."""
        return self.backend.profile.tree_nodes if rows <= self.backend.replicas else 0

    @property
    def step_bytes(self) -> float:
        """The bytes of weights that a step reads on one device."""
        total = sum(n * (bits + _SCALE_BITS.get(bits, 0)) for n, bits in self._step_weights)
        return total / 8 / self._model_shards

    @property
    def decoding(self) -> PassTime:
        if passes := self.timed.get((self.config, self.bits)):
            return passes.decoding
        config = self.config
        profile = self.backend.profile
        overhead = config.sizes.step_calls * profile.call_seconds
        reading = self.step_bytes / profile.bandwidth
        caches = self._cache_bytes / profile.bandwidth
        for_one_token, for_several = profile.quantized_slowdowns if self.bits < 16 else (1, 1)
        products = sum(n / self._multiply_adds(bits) for n, bits in self._step_weights)
        attention = 2 * _TYPICAL_CONTEXT * config.decoder_layers * config.heads * config.head_size
        attending = attention * _ATTENTION_SLOWDOWN / profile.multiply_adds[32] / self._model_shards
        rest = (attending + config.vocab_size * profile.logit_seconds) / self.backend.replicas
        combined: Callable = roofline if profile.overlaps_reading else np.add

        def seconds(tokens: Number) -> Number:
            slowdown = np.where(tokens == 1, for_one_token, for_several)
            weights = combined(reading * slowdown, products * tokens)
            return overhead + weights + caches + rest * tokens

        return PassTime.of(seconds)

    @property
    def padding(self) -> float | None:
        """See `Costs.padding`. The guess is the time to clear a slot's logits."""
        profile = self.backend.profile
        if not profile.skips_unused:
            return None
        guess = self.config.vocab_size * profile.logit_seconds / 3
        passes = self.timed.get((self.config, self.bits))
        # Padding is timed as a small difference, which other work on the machine can wipe out.
        return max(passes.padding, _MIN_PADDING_SHARE * guess) if passes else guess

    @property
    def prefill(self) -> float:
        """The seconds for each token of an input."""
        return self.config.sizes.prefill / self._multiply_adds(self.bits)

    @property
    def _step_weights(self) -> list[tuple[int, int]]:
        """How many weights a step reads, and their bits: the layers', and the output matrix's."""
        size = self.config.sizes
        return [(size.step - size.output, self.bits), (size.output, self.output_bits or self.bits)]

    @property
    def _cache_bytes(self) -> float:
        """The keys and values that a pass reads on one device."""
        config = self.config
        entries = 2 * config.decoder_layers * config.key_value_heads * config.head_size
        size = entries * jnp.dtype(self.backend.float_dtype).itemsize
        return self.cached_tokens * size / self._model_shards / self.backend.replicas

    def _multiply_adds(self, bits: int) -> float:
        devices = self._model_shards * self.backend.replicas
        return self.backend.profile.multiply_adds[bits] * devices

    @property
    def _model_shards(self) -> int:
        partitioner = self.backend.partitioner
        return partitioner.mesh.shape["model"] if partitioner and partitioner.split else 1


def time_passes(model: LoadedModel) -> PassTimes:
    """Needs kernels that skip unused slots, so that one wide program serves every token count."""
    widest = _TIMED_TOKENS[-1]
    length = np.full(1, _TYPICAL_CONTEXT // 2, np.int32)
    tokens = np.arange(widest, dtype=np.int32)[None] * 97 % model.vocab_size
    inputs = Inputs(tokens, length, tokens[:, :1], np.ones(1, np.int32))  # type: ignore[arg-type]
    shapes = jax.eval_shape(lambda model: model.prefill(inputs, 2 * widest), model)
    cache = jax.tree.map(lambda like: jax.device_put(np.zeros(like.shape, like.dtype)), shapes)
    cache = cache._replace(source_length=length if model.has_encoder else None)

    def seconds_for(case: Case) -> float:
        nonlocal cache
        width, count, passes = case
        counts = np.full(1, count, np.int32)
        arguments = model, cache, tokens[:, :width], length, counts, np.int32(passes)
        began = time.perf_counter()
        _, cache = jax.block_until_ready(_forward(*arguments))
        return time.perf_counter() - began

    return fit_passes(seconds_for)


def fit_passes(seconds_for: Callable[[Case], float]) -> PassTimes:
    """Fits the pass times, with more rounds if other work disturbed them.

    The result is cached, and a bad one could rule out every draft.
    """
    widest = _TIMED_TOKENS[-1]
    counts = np.array(_TIMED_TOKENS)
    cases = [(1, 0, 0), (1, 0, 1), (1, 1, 1), *((widest, n, 1) for n in (0, *_TIMED_TOKENS[1:]))]
    least = dict.fromkeys(cases, math.inf)
    for rounds in range(1, _MAX_ROUNDS + 1):
        least = {case: min(seconds, seconds_for(case)) for case, seconds in least.items()}
        passes = _passes_from(least)
        per_token = passes.decoding(counts) / counts
        if rounds >= _MIN_ROUNDS and (per_token[1:] < _DISTURBED_RISE * per_token[:-1]).all():
            break
    return passes


def _passes_from(least: Mapping[Case, float]) -> PassTimes:
    widest = _TIMED_TOKENS[-1]
    call = min(least[1, 0, 0], least[1, 1, 1] / 2)  # Bounded, in case the machine was busy.
    fastest = {(width, count): least[width, count, 1] - call for width, count, _ in least}

    padding = max(0, fastest[widest, 0] - fastest[1, 0]) / (widest - 1)
    wider = [fastest[widest, count] - padding * (widest - count) for count in _TIMED_TOKENS[1:]]
    # Other work only adds time, so a count that was slower than a larger one takes that one's time.
    curve = np.maximum(fastest[1, 1], [0, *np.minimum.accumulate(wider[::-1])[::-1]])
    slope = (curve[-1] - curve[-2]) / (widest - _TIMED_TOKENS[-2])
    decoding = PassTime.of(
        lambda n: np.interp(n, _TIMED_TOKENS, curve) + slope * np.maximum(n - widest, 0)
    )
    return PassTimes(decoding, padding)


@jax.jit(donate_argnums=1)
def _forward(
    model: LoadedModel,
    cache: ModelCache,
    tokens: Array,
    position: Array,
    count: Array,
    passes: Array,
) -> tuple[Array, ModelCache]:
    def one_pass(_: Array, carry: tuple[Array, ModelCache]) -> tuple[Array, ModelCache]:
        logits, cache = model.score(carry[1], tokens, position, count)
        return logits[:, 0].max(), cache

    return jax.lax.fori_loop(0, passes, one_pass, (jnp.float32(0), cache))
