"""Pads prompts to a few shapes, so that a mixed file compiles a handful of programs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from speculative.decoding.protocols import Inputs
from speculative.decoding.state import BatchInputs
from speculative.engine import sizing
from speculative.engine.request import Prompt, Request
from speculative.engine.sizing import Geometry, Room
from speculative.models.model import LoadedModel


def geometry_of(target: LoadedModel) -> Geometry:
    backend = target.backend
    return Geometry(backend.profile, backend.replicas, target.has_encoder, target.max_positions)


def room_of(target: LoadedModel, free_bytes: float) -> Room:
    config = target.config
    partitioner = target.backend.partitioner
    parts = partitioner.mesh.shape["model"] if partitioner and "heads" in partitioner.split else 1
    entries = 2 * config.decoder_layers * config.key_value_heads * config.head_size
    slot = entries * jnp.dtype(target.backend.float_dtype).itemsize
    # A score and its weight are both held, in float32.
    return Room(free_bytes, slot / parts, target.activation_bytes, 8 * config.heads / parts)


def padded_batch_size(needed: int, target: LoadedModel, most: int | None = None) -> int:
    return sizing.padded_size(geometry_of(target), needed, most)


def to_inputs(
    prompts: Sequence[Prompt], size: int, target: LoadedModel, geometry: Geometry | None = None
) -> Inputs:
    """The prompts as a batch, padded to `size` rows."""
    start = target.special.start
    geometry = geometry or geometry_of(target)
    widths = (sizing.padded_widths(geometry, len(p.tokens), len(p.forced)) for p in prompts)
    source_width, prefix_width = map(max, zip(*widths, strict=True))
    if target.has_encoder:
        source = _padded([prompt.tokens for prompt in prompts], size, source_width)
        prefixes = [[start if p.start is None else p.start, *p.forced] for p in prompts]
    else:
        source = np.full((size, 1), start, np.int32), np.zeros(size, np.int32)
        prefixes = [[*prompt.tokens, *prompt.forced] for prompt in prompts]
    prefix, length = _padded(prefixes, size, prefix_width)
    return Inputs(*source, prefix, np.maximum(length, 1))  # type: ignore[arg-type]


def batch_inputs(
    requests: Sequence[Request], size: int, target: LoadedModel, geometry: Geometry | None = None
) -> BatchInputs:
    seeds = [request.options.seed or 0 for request in requests]
    return BatchInputs(
        to_inputs([request.prompt for request in requests], size, target, geometry),
        max_new_tokens=padded_column([request.limit for request in requests], size),
        seed=padded_column(seeds, size, dtype=np.uint32),
        index=padded_column([request.seed_index for request in requests], size),
    )


def padded_column(values: list[int], size: int, filler: int = 0, dtype: type = np.int32) -> Any:
    return np.array(values + [filler] * (size - len(values)), dtype)


def widths_of(inputs: Inputs) -> tuple[int, int]:
    return inputs.source.shape[1], inputs.prefix.shape[1]


def widened(inputs: Inputs, widths: Sequence[int]) -> Inputs:
    source, prefix = (
        np.pad(array, ((0, 0), (0, width - array.shape[1])))
        for array, width in zip((inputs.source, inputs.prefix), widths, strict=True)
    )
    return inputs._replace(source=source, prefix=prefix)  # type: ignore[arg-type]


def _padded(rows: Sequence[Sequence[int]], size: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.zeros((size, width), np.int32)
    lengths = np.zeros(size, np.int32)
    for place, row in enumerate(rows):
        tokens[place, : len(row)], lengths[place] = row, len(row)
    return tokens, lengths
