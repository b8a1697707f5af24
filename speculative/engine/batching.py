"""Groups prompts into a few padded shapes, so that a mixed file compiles a handful of times."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from speculative.decoding.protocols import Inputs
from speculative.hardware.profiles import Profile
from speculative.models.loaded import LoadedModel
from speculative.models.timing import profile_of
from speculative.options import CONTINUATION_TOKENS, Options

_FORCED_WIDTH = 16  # The narrowest padding of a start token with a forced output behind it.
_QUEUE_WIDTH_RANGE = 4  # Inputs this many times narrower than a batch get one of their own.


class Prompt(NamedTuple):
    index: int  # type: ignore[assignment]  # Among the inputs; it seeds the row.
    tokens: list[int]
    truncated: bool
    forced: Sequence[int] = ()  # The start of the output.
    default_limit: int = CONTINUATION_TOKENS
    continues: bool = False  # Whether the output goes on from text, and so keeps its first space.
    overlap: int = 0  # Characters of the input's end that are in the first forced token.

    def limit(self, options: Options) -> int:
        """On its new tokens."""
        return options.max_new_tokens or self.default_limit


class Batch(NamedTuple):
    """Prompts past `size` wait, and take the places of those that finish."""

    prompts: Sequence[Prompt]
    size: int  # Places, fillers included.
    width: int


def bucket(needed: int, smallest: int = 1, growth: int = 2) -> int:
    size = smallest
    while size < needed:
        size *= growth
    return size


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def padded_size(needed: int, sizes: Sequence[int]) -> int:
    """The first of a profile's sizes that is enough. Past them, sizes double."""
    return next((size for size in sizes if size >= needed), bucket(needed, sizes[-1]))


def input_width(prompts: Sequence[Prompt], target: LoadedModel) -> int:
    longest = max(len(_read_first(prompt, target)) for prompt in prompts)
    return padded_size(longest, profile_of(target.backend).input_widths)


def batches(
    prompts: Sequence[Prompt],
    batch_size: int | None,
    target: LoadedModel,
    rows_per_input: int = 1,
    refills: bool = False,
) -> Iterator[Batch]:
    """Longest first: rows of like length end together, and a lack of memory shows at once."""
    profile, replicas = profile_of(target.backend), target.backend.replicas
    ordered = list(prompts)
    if batch_size != 1:
        ordered.sort(key=lambda prompt: -len(prompt.tokens))
    while ordered:
        width = input_width(ordered[:1], target)
        cost = len(ordered[0].tokens) if profile.skips_unused else width
        taken = batch_size or _default_size(profile, cost, rows_per_input) * replicas
        size = padded_size(min(taken, len(prompts)), profile.batch_sizes)
        size = round_up(min(size, batch_size or size), replicas)
        if refills and taken > 1 and not profile.skips_unused:
            alike = itertools.takewhile(
                lambda prompt, width=width: (  # type: ignore[misc]
                    input_width([prompt], target) * _QUEUE_WIDTH_RANGE > width
                ),
                ordered,
            )
            taken = max(taken, sum(1 for _ in alike))
        yield Batch(ordered[:taken], size, width)
        del ordered[:taken]


def _default_size(profile: Profile, input_tokens: int, rows_per_input: int) -> int:
    most = min(profile.batch_size // rows_per_input, profile.batch_tokens // input_tokens)
    if profile.skips_unused:  # Fillers are free, so any number will do.
        return max(1, most)
    return max((size for size in profile.batch_sizes if size <= most), default=1)


def to_inputs(batch: Batch, target: LoadedModel) -> Inputs:
    """Of the prompts that have a place in the batch."""
    prompts, start = batch.prompts[: batch.size], target.special.start
    first = _padded([_read_first(prompt, target) for prompt in prompts], batch.size, batch.width)
    if not target.has_encoder:
        no_source = np.full((batch.size, 1), start, np.int32), np.zeros(batch.size, np.int32)
        return Inputs(*no_source, first[0], np.maximum(first[1], 1))  # type: ignore[arg-type]
    longest = max(len(prompt.forced) for prompt in prompts)
    width = bucket(1 + longest, _FORCED_WIDTH) if longest else 1
    prefix, length = _padded([[start, *prompt.forced] for prompt in prompts], batch.size, width)
    return Inputs(*first, prefix, np.maximum(length, 1))  # type: ignore[arg-type]


def _read_first(prompt: Prompt, target: LoadedModel) -> Sequence[int]:
    """The encoder's input, or without an encoder the whole prefix."""
    return prompt.tokens if target.has_encoder else [*prompt.tokens, *prompt.forced]


def _padded(rows: Sequence[Sequence[int]], size: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    tokens, lengths = np.zeros((size, width), np.int32), np.zeros(size, np.int32)
    for place, row in enumerate(rows):
        tokens[place, : len(row)], lengths[place] = row, len(row)
    return tokens, lengths
