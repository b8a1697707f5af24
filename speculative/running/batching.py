"""Groups prompts into a few padded shapes, so that a mixed file compiles a handful of times."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from speculative.decoding.protocols import Inputs
from speculative.models.network import Network

# Padding costs the native kernels next to nothing, so their buckets are few and wide.
_NATIVE_WIDTH, _NATIVE_GROWTH = 128, 4
_XLA_WIDTH, _XLA_GROWTH = 32, 2
_CPU_BATCH, _ACCELERATOR_BATCH = 16, 32
_CPU_BATCH_TOKENS = 2048  # Bounds the memory of a default batch of long inputs.


class Prompt(NamedTuple):
    index: int  # type: ignore[assignment]  # Among the inputs; it seeds the row.
    tokens: list[int]
    truncated: bool


class Batch(NamedTuple):
    prompts: Sequence[Prompt]
    size: int  # Rows, fillers included.
    width: int


def bucket(needed: int, smallest: int = 1, growth: int = 2) -> int:
    size = smallest
    while size < needed:
        size *= growth
    return size


def input_width(length: int, target: Network) -> int:
    if target.backend.native and length <= _NATIVE_WIDTH * _NATIVE_GROWTH:
        return bucket(length, _NATIVE_WIDTH, _NATIVE_GROWTH)
    return bucket(length, _XLA_WIDTH, _XLA_GROWTH)


def default_batch_size(width: int) -> int:
    if jax.default_backend() != "cpu":
        return _ACCELERATOR_BATCH
    return min(_CPU_BATCH, max(1, _CPU_BATCH_TOKENS // width))


def batches(prompts: Sequence[Prompt], batch_size: int | None, target: Network) -> Iterator[Batch]:
    """Longest first: rows of like length end together, and a lack of memory shows at once."""
    ordered = list(prompts)
    if batch_size != 1:
        ordered.sort(key=lambda prompt: -len(prompt.tokens))
    while ordered:
        width = input_width(len(ordered[0].tokens), target)
        size = min(batch_size or default_batch_size(width), bucket(len(prompts)))
        yield Batch(ordered[:size], size, width)
        del ordered[:size]


def to_inputs(batch: Batch, target: Network) -> Inputs:
    tokens = np.zeros((batch.size, batch.width), np.int32)
    length = np.zeros(batch.size, np.int32)
    for row, prompt in enumerate(batch.prompts):
        tokens[row, : len(prompt.tokens)] = prompt.tokens
        length[row] = len(prompt.tokens)
    start = np.full((batch.size, 1), target.config.start, np.int32)
    if target.config.decoder_only:
        return Inputs(start, np.zeros_like(length), tokens, np.maximum(length, 1))  # type: ignore[arg-type]
    return Inputs(tokens, length, start, np.ones_like(length))  # type: ignore[arg-type]
