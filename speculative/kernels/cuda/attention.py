"""Tiles and launches attention.cu, and the kernels that write, merge and move around it.

Only the length of a segment changes a result. It follows from the model and the card, and never
from the number of tokens, the form of a tree or the cache's capacity.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from speculative.decoding.protocols import Tree
from speculative.kernels.cuda.launch import (
    THREADS,
    WARPS,
    as_floats,
    as_ints,
    bfloat16s,
    ceil_div,
    floats,
    launch,
)
from speculative.kernels.cuda.toolchain import Card
from speculative.kernels.operands import KVCache, Rotation, Scoring, Source, Span

HEAD_MULTIPLE = 8  # The entries in a 16-byte copy.
PADDED_HEAD_SIZES = (64, 128, 256)

# A segment's positions times the head's size, where the card has room for them.
_SELF_SEGMENT = 256 * 64
_SOURCE_SEGMENT = 512 * 64
_CHUNK = 16  # Keys in one step of the softmax.
_TILE_ROWS = 16  # The rows of one mma instruction.
_TREE_SLOTS = 128  # A block can reorder this many of the last slots.
_MOST_FUSED_TOKENS = 64  # attention.cu holds the new keys in registers.
_KEEP_WORDS = 8192  # The words of shared memory for each block of keep.cu.
_UNBOUNDED = 2**30


class _Sizes(NamedTuple):
    """What a block's shared memory depends on."""

    size: int  # A head's size, with padding.
    sharing: int  # Query heads for each key head.
    max_distance: int  # The largest distance that the position bias tells apart.

    @classmethod
    def of(cls, queries: Array, cache: KVCache, bias: Array | None) -> "_Sizes":
        *_, heads, head_size = queries.shape
        size = next(size for size in PADDED_HEAD_SIZES if size >= head_size)
        return cls(size, heads // cache.keys.shape[1], 0 if bias is None else bias.shape[1] // 2)

    def shared_bytes(self, staged: int, rows: int) -> int:
        """At least the size of `Shared` in attention.cu."""
        slots = staged * (4 * self.size + 16)
        sums = WARPS * rows * (self.size + 4) * 4
        queries = 32 * (self.size + 32)
        bias = 4 * self.sharing * (2 * self.max_distance + 1)
        return max(slots, sums) + queries + bias + 3200

    def segment(self, card: Card, is_source: bool) -> int:
        segment = (_SOURCE_SEGMENT if is_source else _SELF_SEGMENT) // self.size
        while segment > _CHUNK and self.shared_bytes(segment, 1) > card.shared_bytes:
            segment //= 2
        return segment

    def most_rows(self, card: Card) -> int:
        return _TILE_ROWS // (1 if self.shared_bytes(0, _TILE_ROWS) <= card.shared_bytes else 2)


def self_attend(
    card: Card,
    queries: Array,
    new: tuple[Array, Array],
    cache: KVCache,
    span: Span,
    rotation: Rotation | None,
    bias: Array | None,
    scoring: Scoring,
    source: Source | None,
    length: Array | None,
) -> tuple[Array, KVCache]:
    """`new` is the block's keys and values."""
    sizes = _Sizes.of(queries, cache, bias)
    is_fused = queries.shape[1] <= _MOST_FUSED_TOKENS and not _is_scattered(card, sizes, span.tree)
    if not is_fused:
        cache = write(card, cache, *new, span, rotation)
    operands = queries, cache, span, length, bias, scoring, source
    return attend(card, *operands, rotation, new if is_fused else None)


def attend(
    card: Card,
    queries: Array,
    cache: KVCache,
    span: Span,
    length: Array | None,
    bias: Array | None,
    scoring: Scoring,
    source: Source | None,
    rotation: Rotation | None = None,
    new: tuple[Array, Array] | None = None,
) -> tuple[Array, KVCache]:
    """The result in bfloat16, and the cache with any `new` keys and values."""
    has_source = source is not None
    parts, cache = _attend_to_cache(
        card, queries, cache, span, length, bias, scoring, rotation, new, has_source
    )
    source_parts = None
    if source is not None:
        everywhere = scoring._replace(window=None)
        source_parts, _ = _attend_to_cache(
            card, queries, source[0], span, source[1], None, everywhere, rotation, None, True
        )
    if parts.dtype == jnp.bfloat16:
        return parts, cache
    return _merge(card, parts, source_parts, queries.shape), cache


def write(
    card: Card, cache: KVCache, keys: Array, values: Array, span: Span, rotation: Rotation | None
) -> KVCache:
    batch, tokens, *_ = keys.shape
    late = {"KEYS": cache.keys, "NEW_KEYS": as_floats(keys), "NEW_VALUES": as_floats(values)}
    (stored,) = launch(
        "write_cache",
        card,
        late=late | _span_buffers(span) | _rotation_buffers(rotation),
        results=[bfloat16s(*cache.keys.shape)],
        constants=_head_constants(keys, cache, rotation),
        grid=(tokens, 1, batch),
        in_place="KEYS",
    )
    return cache.replace(keys=stored)


def keep(card: Card, cache: KVCache, slots: Int[Array, "batch n"], span: Span) -> KVCache:
    batch, key_heads, capacity, slot_width = cache.keys.shape
    entries = slots.shape[1]
    slot_words = slot_width // 2
    if not entries:
        return cache
    block_words = _largest_divisor(slot_words, max(1, _KEEP_WORDS // entries))
    constants = {
        "KEY_HEADS": key_heads, "CAPACITY": capacity, "ENTRIES": entries, "SLOT_WORDS": slot_words,
        "BLOCK_WORDS": block_words,
    }  # fmt: skip
    (stored,) = launch(
        "keep",
        card,
        late={"KEYS": cache.keys, "SLOTS": as_ints(slots)} | _span_buffers(span),
        results=[bfloat16s(*cache.keys.shape)],
        constants=constants,
        grid=(slot_words // block_words, key_heads, batch),
        shared_bytes=4 * entries * block_words,
        in_place="KEYS",
    )
    return cache.replace(keys=stored)


def _attend_to_cache(
    card: Card,
    queries: Array,
    cache: KVCache,
    span: Span,
    length: Array | None,
    bias: Array | None,
    scoring: Scoring,
    rotation: Rotation | None,
    new: tuple[Array, Array] | None,
    shares_softmax: bool,
) -> tuple[Array, KVCache]:
    """The result in bfloat16, or else its parts for `_merge` in float32. Also the cache."""
    batch, tokens, heads, head_size = queries.shape
    _, key_heads, capacity, slot_width = cache.keys.shape
    assert cache.keys.dtype == jnp.bfloat16 and not cache.slots_first and cache.group_size == 1
    sizes = _Sizes.of(queries, cache, bias)
    segment = sizes.segment(card, is_source=length is not None)
    segments = ceil_div(capacity, segment)
    rows = tokens * sizes.sharing

    tree = span.tree if length is None else None
    tile = sizes.most_rows(card)
    staged = segment
    tree_buffers: dict[str, Any] = {"TREE_POSITIONS": None, "TREE_MASK": None, "SLOTS": None}
    if tree is not None:
        tree = _for_each_row(tree, batch, tokens, capacity)
        tree_buffers["TREE_POSITIONS"] = tree.positions
        if _is_scattered(card, sizes, tree):
            tree_buffers["SLOTS"] = _slots_by_position(tree)
            tile = _largest_divisor(sizes.sharing, tile)  # A block serves one token.
        else:
            tree_buffers["TREE_MASK"] = tree.mask
            staged += tree.extent or 0
            # A tile's tokens take turns, so tiles are as small as the card allows.
            others = segments * key_heads * batch
            while tile > 1 and ceil_div(2 * rows, tile) * others <= card.busy_blocks:
                tile //= 2
    staged = min(staged, capacity)

    shared_bytes = sizes.shared_bytes(staged, min(rows, tile))
    is_merged = shares_softmax or segments > 1
    before, after = scoring.window or (_UNBOUNDED, _UNBOUNDED)
    constants = _head_constants(queries, cache, rotation) | {
        "HEADS": heads, "SIZE": sizes.size, "SLOT_WIDTH": slot_width, "REACH": sizes.max_distance,
        "SCALE": float(scoring.scale), "SOFT_CAP": float(scoring.soft_cap or 0),
        "WINDOW_BEFORE": min(before, _UNBOUNDED), "WINDOW_AFTER": min(after, _UNBOUNDED),
        "TILE": tile, "SEGMENT": segment, "STAGED": staged, "TREE_SLOTS": _TREE_SLOTS,
        "SHARED_BYTES": shared_bytes, "IS_MERGED": is_merged,
    }  # fmt: skip
    early = {"KEYS": cache.keys, "VALUES": cache.values, "LENGTH": as_ints(length)}
    early |= {"BIAS": as_floats(bias)} | _span_buffers(span) | tree_buffers
    new_keys, new_values = new or (None, None)
    late = as_floats({"QUERIES": queries, "NEW_KEYS": new_keys, "NEW_VALUES": new_values})
    parts = floats(batch * tokens * heads, segments, head_size + 1)
    results = [parts if is_merged else bfloat16s(*queries.shape)]
    attended, *stored = launch(
        "attention",
        card,
        early=early,
        late=late | _rotation_buffers(rotation),
        results=results + [bfloat16s(*cache.keys.shape)] * bool(new),
        constants=constants,
        grid=(ceil_div(rows, tile) * segments, key_heads, batch),
        shared_bytes=shared_bytes,
        in_place="KEYS" if new else None,
        has_scratch=is_merged,  # With a long context, all layers' parts would take gigabytes.
    )
    return attended, cache.replace(keys=stored[0]) if new else cache


def _merge(card: Card, parts: Array, source_parts: Array | None, shape: tuple[int, ...]) -> Array:
    constants = {
        "ROWS": len(parts), "HEAD_SIZE": shape[-1], "SEGMENTS": parts.shape[1],
        "SOURCE_SEGMENTS": 0 if source_parts is None else source_parts.shape[1],
    }  # fmt: skip
    return launch(
        "merge",
        card,
        late={"PARTS": parts, "SOURCE_PARTS": source_parts},
        results=[bfloat16s(*shape)],
        constants=constants,
        grid=(ceil_div(math.prod(shape), THREADS), 1, 1),
    )[0]


def _is_scattered(card: Card, sizes: _Sizes, tree: Tree | None) -> bool:
    """Whether a block cannot stage all of the tree's slots beside its segment."""
    if tree is None:
        return False
    if tree.extent is None or tree.extent > _TREE_SLOTS:
        return True
    staged = sizes.segment(card, is_source=False) + tree.extent
    return sizes.shared_bytes(staged, 1) > card.shared_bytes


def _for_each_row(tree: Tree, batch: int, tokens: int, capacity: int) -> Tree:
    mask = jnp.broadcast_to(jnp.asarray(tree.mask, bool), (batch, tokens, capacity))
    positions = jnp.broadcast_to(as_ints(tree.positions), (batch, capacity))
    return tree.replace(mask=mask, positions=positions)


def _slots_by_position(tree: Tree) -> Int[Array, "batch n capacity"]:
    """The slot of each token's ancestor at each position. XLA shares it between the layers."""
    batch, n, capacity = tree.mask.shape
    positions = jnp.where(tree.mask, tree.positions[:, None], capacity)
    rows, tokens, slots = jnp.ogrid[:batch, :n, :capacity]
    table = jnp.zeros(tree.mask.shape, jnp.int32)
    return table.at[rows, tokens, positions].max(slots.astype(jnp.int32), mode="drop")


def _head_constants(heads: Array, cache: KVCache, rotation: Rotation | None) -> dict[str, Any]:
    _, tokens, _, head_size = heads.shape
    _, key_heads, capacity, _ = cache.keys.shape
    return {
        "TOKENS": tokens, "KEY_HEADS": key_heads, "HEAD_SIZE": head_size, "CAPACITY": capacity,
        "ANGLE_ROWS": tokens if rotation and len(rotation[0]) > 1 else 0,
    }  # fmt: skip


def _span_buffers(span: Span) -> dict[str, Array]:
    """The span as one buffer, which XLA makes with one kernel and shares between the layers."""
    return {"SPAN": as_ints(jnp.stack(jnp.broadcast_arrays(span.position, span.count), 1))}


def _rotation_buffers(rotation: Rotation | None) -> dict[str, Array | None]:
    cos, sin = rotation or (None, None)
    return as_floats({"COS": cos, "SIN": sin})


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0)
