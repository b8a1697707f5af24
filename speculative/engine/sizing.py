"""How large a batch and its caches should be. These functions need no model.

A row's caches have a slot for each token of the batch's widest input and longest output. Two
rules bound the waste: a row is at most `ROW_RANGE` times what it would take alone, and a batch
shrinks once it holds `MEMORY_FACTOR` times what its live rows would take alone.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from speculative.hardware.profiles import Profile

ROW_RANGE = 4
MEMORY_FACTOR = 16  # `ROW_RANGE`, times the largest step between a profile's batch sizes.
BLOCKS_BEFORE_SHRINKING = 24  # The last rows may end first, which saves compiling a smaller loop.

_STRAGGLER_RATIO = 8  # A batch also shrinks when only one row in this many is live.
_CAPACITY_GROWTH = 4
_FORCED_WIDTH = 16  # The narrowest padding of a start token with a forced output behind it.
# On an H100, 128 rows give 2.4 times the tokens a second of 32. That is more than a draft adds to
# 32 rows, so it is worth having even where so large a batch cannot draft.
LARGE_SIZES = (64, 128)
_RIGID_WIDTHS = (128, 512)
_RIGID_CAPACITY = 256
# A batch may take this share of the free memory. Drafts, the prefix cache and moving rows need the
# rest.
_BATCH_SHARE = 0.5
_PASS_QUERIES = 256  # The queries in a decoder's short pass. A long pass has memory of its own.


class Room(NamedTuple):
    """An accelerator's free memory, and what a row takes of it. All are bytes on one device."""

    free: float
    slot: float  # A token's keys and values.
    activation: float  # A token, while a pass reads it.
    score: float  # An attention score, for one query and one key.

    def rows(self, source: int, prefix: int, output: int) -> int:
        queries = max(source, min(prefix, _PASS_QUERIES))
        reading = queries * (self.activation + self.score * max(source, prefix))
        return int(_BATCH_SHARE * self.free / (self.slot * (source + prefix + output) + reading))


class Geometry(NamedTuple):
    """All that sizing needs to know of a model and its device."""

    profile: Profile
    replicas: int
    has_encoder: bool
    max_positions: int
    room: Room | None = None  # None on a CPU, where a larger batch is no faster.
    is_rigid: bool = False  # Whether every batch is full-sized from its start to its end.

    def with_few_shapes(self) -> "Geometry":
        """For work that would take longer to compile than its padding takes to run."""
        capacity = max(self.profile.first_capacity, _RIGID_CAPACITY)
        profile = dataclasses.replace(
            self.profile, input_widths=_RIGID_WIDTHS, first_capacity=capacity
        )
        return self._replace(profile=profile, is_rigid=True)


class Footprint(NamedTuple):
    """The room that a request takes in a batch, or that a batch has for each of its requests."""

    source: int  # Tokens, with padding.
    prefix: int
    output: int  # The capacity that the output's buffers may grow to.
    max_size: int  # How many such requests a batch may run at once.

    @property
    def widths(self) -> tuple[int, int]:
        return self.source, self.prefix

    @property
    def slots(self) -> int:
        return self.source + self.prefix + self.output

    def covering(self, other: "Footprint") -> "Footprint":
        """The smallest footprint that suits the requests of both."""
        return Footprint(
            source=max(self.source, other.source),
            prefix=max(self.prefix, other.prefix),
            output=max(self.output, other.output),
            max_size=min(self.max_size, other.max_size),
        )


def bucket(needed: int, smallest: int = 1, growth: int = 2) -> int:
    size = smallest
    while size < needed:
        size *= growth
    return size


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def padded_widths(geometry: Geometry, tokens: int, forced: int) -> tuple[int, int]:
    """The widths of the source and the prefix, for an input and the forced start of its output."""
    widths = geometry.profile.input_widths
    if not geometry.has_encoder:
        return 1, _first_enough(tokens + forced, widths)
    return _first_enough(tokens, widths), bucket(1 + forced, _FORCED_WIDTH) if forced else 1


def footprint(
    geometry: Geometry,
    tokens: int,
    forced: int,
    limit: int,
    rows: int,
    batch_size: int | None,
    follows_memory: bool = False,
) -> Footprint:
    """`rows` counts the request's samples or beams.

    Without a `batch_size`, a batch holds the profile's number of rows and of input tokens, or
    with `follows_memory` what an accelerator has room for.
    """
    profile = geometry.profile
    source, prefix = padded_widths(geometry, tokens, forced)
    output = max(profile.first_capacity, bucket(min(limit, geometry.max_positions)))
    if not profile.skips_unused:
        tokens = source if geometry.has_encoder else prefix
    most = min(profile.batch_size // rows, profile.batch_tokens // max(1, tokens))
    sizes = profile.batch_sizes
    if follows_memory and geometry.room:
        sizes += LARGE_SIZES
        most = min(sizes[-1], geometry.room.rows(source, prefix, output)) // rows
    if not profile.skips_unused:  # Padding rows cost time, so the size is one that needs none.
        most = max((size for size in sizes if size <= most), default=1)
    return Footprint(source, prefix, output, batch_size or max(1, most) * geometry.replicas)


def padded_size(geometry: Geometry, needed: int, most: int | None = None) -> int:
    size = _first_enough(needed, geometry.profile.batch_sizes)
    return round_up(min(size, most or size), geometry.replicas)


def next_size(geometry: Geometry, size: int, live: int, wanted: int, may_shrink: bool) -> int:
    """The rows of a batch that now has `size`, of which `live` are in use.

    Queued requests would bring it to `wanted` rows, with padding.
    """
    may_shrink &= not geometry.is_rigid
    return max(wanted, padded_size(geometry, live, most=size) if may_shrink else size)


def stragglers(geometry: Geometry, size: int, row_slots: int, least_need: int) -> int:
    """A batch of `size` rows is too large once only this many are live.

    Each row has `row_slots`, and none would take fewer than `least_need` alone.
    """
    if size <= geometry.replicas or geometry.is_rigid:
        return 0
    return max(size // _STRAGGLER_RATIO, size * row_slots // (MEMORY_FACTOR * least_need))


def grown_capacity(capacity: int, batch: Footprint) -> int:
    """The next capacity of the output's buffers, when they are full."""
    return min(capacity * _CAPACITY_GROWTH, batch.output)


def _first_enough(needed: int, sizes: Sequence[int]) -> int:
    """Past the last of a profile's sizes, they double."""
    return next((size for size in sizes if size >= needed), bucket(needed, sizes[-1]))
