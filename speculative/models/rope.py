"""Rotary positions, and the ways of stretching them over a longer context."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from speculative.formats.hub import Json
from speculative.kernels import Rotation
from speculative.models.config_json import ConfigJson


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    """How fast each pair of a head's entries turns with the position. Names are transformers'."""

    rope_theta: float = 10_000.0
    factor: float = 1.0  # Stretches the context, by slowing the pairs down.
    attention_factor: float = 1.0  # Multiplies queries and keys.

    def rotation(self, positions: Int[Array, "batch n"], head_size: int) -> Rotation:
        """In float32 throughout, as in transformers: a far position magnifies the last bit."""
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        plain = 1 / np.float32(self.rope_theta) ** exponents
        kept = self.unscaled_share(plain)
        frequencies = kept * plain + (1 - kept) * plain / self.factor
        angles = positions.astype(jnp.float32)[..., None] * frequencies
        return jnp.cos(angles) * self.attention_factor, jnp.sin(angles) * self.attention_factor

    def unscaled_share(self, frequencies: np.ndarray) -> np.ndarray:
        """For each pair, from 0 if `factor` slows it down in full, to 1 if it is left alone."""
        return np.zeros_like(frequencies)

    @property
    def context(self) -> int:
        """The positions that the scaling is meant for, if they may exceed the config's own."""
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Rope(Rope):
    """Slows only the pairs that turned few times within the original context."""

    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float

    def unscaled_share(self, frequencies: np.ndarray) -> np.ndarray:
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        low = self.low_freq_factor
        high = self.high_freq_factor
        return np.clip((turns - low) / (high - low), 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class YarnRope(Rope):
    """YaRN (arXiv 2309.00071). As Llama 3's, but the blend is linear in a pair's index."""

    original_max_position_embeddings: int
    beta_fast: float  # A pair that turned more often than this is left alone.
    beta_slow: float  # A pair that turned less often than this is slowed in full.
    truncate: bool  # Whether the blend starts and ends at whole pairs.

    def unscaled_share(self, frequencies: np.ndarray) -> np.ndarray:
        pairs = len(frequencies)
        most_turns = self.original_max_position_embeddings / (2 * math.pi)
        first, last = (
            pairs * math.log(most_turns / turns, self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        slowed = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
        return 1 - np.clip(slowed, 0, 1)

    @property
    def context(self) -> int:
        """Qwen's instructions for YaRN leave `max_position_embeddings` as it was."""
        return int(self.factor * self.original_max_position_embeddings)


def read_rope(settings: ConfigJson) -> Rope:
    """transformers 5 gathers in `rope_parameters` what were `rope_scaling` and `rope_theta`."""
    given = settings.get("rope_scaling", dict, {}) or settings.get("rope_parameters", dict, {})
    return parse_rope(given, settings, settings.number("rope_theta", Rope.rope_theta))


def parse_rope(given: Json, settings: ConfigJson, usual_theta: float) -> Rope:
    """`given` is one set of `rope_parameters`, from the model with these `settings`."""
    rope = ConfigJson({"rope_type": given.get("type")} | given)
    for source in (settings, rope):
        source.require(partial_rotary_factor=1)
    theta = rope.number("rope_theta", usual_theta, above=1)
    kinds = {kind: kind for kind in ("default", "linear", "llama3", "yarn")}
    if (kind := rope.choice("rope_type", kinds, "default")) == "default":
        return Rope(rope_theta=theta)
    if kind == "linear":
        return Rope(rope_theta=theta, factor=rope.number("factor", above=0))
    positions = settings.size("max_position_embeddings")
    key = "original_max_position_embeddings"
    original = settings.size(key, rope.size(key, positions))
    if kind == "llama3":
        low = rope.number("low_freq_factor")
        return Llama3Rope(
            rope_theta=theta,
            factor=rope.number("factor", above=0),
            original_max_position_embeddings=original,
            low_freq_factor=low,
            high_freq_factor=rope.number("high_freq_factor", above=low),
        )
    factor = rope.number("factor", positions / original, above=0)
    return YarnRope(
        rope_theta=theta,
        factor=factor,
        attention_factor=rope.number("attention_factor", _yarn_attention_factor(rope, factor)),
        original_max_position_embeddings=original,
        beta_fast=rope.number("beta_fast", 0) or 32,
        beta_slow=rope.number("beta_slow", 0) or 1,
        truncate=rope.get("truncate", bool, True),
    )


def _yarn_attention_factor(rope: ConfigJson, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above = rope.number("mscale", 0)
    below = rope.number("mscale_all_dim", 0)
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
