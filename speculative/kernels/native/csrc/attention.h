// Attention over a cache whose keys and values are already panels.
#pragma once

#include <cmath>

#include "cache.h"
#include "softmax.h"

namespace speculative {

struct Tree {
  const bool* mask;          // [batch, width, slots]
  const int32_t* positions;  // [batch, slots]
  int64_t slots;             // 0 when the cache holds a plain sequence.
};

// A query sees only the keys that are at most this many positions before it, and after it.
struct Window {
  int64_t before = INT32_MAX, after = INT32_MAX;
};

template <typename Entry>
struct Attention {
  Cache<Entry> cache;
  const float* queries;  // [batch, width, heads, head_size], as is `out`.
  float* out;
  int64_t width;
  int64_t group;  // Query heads for each head of the cache.
  const int32_t *position, *count, *length;  // [batch]: first query, queries in use, keys in use.
  bool causal;
  float scale;
  const float* bias;  // [heads, 2 * reach + 1] by key minus query position, clipped; or null.
  int64_t reach;
  Tree tree;
  Window window;
  float soft_cap;     // Scores are squeezed into (-soft_cap, soft_cap), unless it is 0.
  float* log_totals;  // [batch, width, heads]: the logarithms of softmax's denominators; or null.

  void Run() const {
    const int64_t row_size = group * cache.heads * cache.head_size;
    for (int64_t b = 0; b < cache.batch; ++b) {
      std::fill_n(out + (b * width + Used(b)) * row_size, (width - Used(b)) * row_size, 0.0f);
    }
    if (log_totals) std::fill_n(log_totals, cache.batch * width * cache.heads * group, 0.0f);
    pool->Run(cache.batch * cache.heads, [&](int64_t item) {
      const Tiling bands(Used(item / cache.heads) * group, kBandRows);
      for (int64_t band = 0; band < bands.tiles; ++band) {
        Attend(item, bands.First(band), bands.Size(band));
      }
    });
  }

 private:
  using Format = FloatFormat<Entry>;
  static constexpr int kBandTiles = 6, kBandRows = kBandTiles * kTileRows;
  static constexpr int kSliceKeys = Format::kSliceDepth / 2;  // Leaves room for the scores beside it.

  // One head of one query. Its offset is into `queries` and `out`.
  struct Row {
    int64_t query, head, offset;
  };

  // The tiles of rows that share one pass over a head's keys and values.
  struct Band {
    int tiles, sizes[kBandTiles];
    Row rows[kBandTiles][kTileRows];

    template <typename Action>
    void ForEachRow(const Action& action) const {
      for (int tile = 0; tile < tiles; ++tile) {
        for (int row = 0; row < sizes[tile]; ++row) action(rows[tile][row], tile, row);
      }
    }

    // products = inputs @ panel. In both, the tiles are `stride` apart.
    void Multiply(const float* inputs, const Entry* panel, int64_t depth, float* products,
                  int64_t stride) const {
      const int64_t most = tiles == 1 ? depth : kSliceKeys;
      int64_t start = 0;
      do {
        const int length = std::min(most, depth - start);
        const char* const slice = reinterpret_cast<const char*>(panel + start * kPanel);
        Prefetcher prefetcher{slice + kPrefetchBytes, tiles};
        for (int tile = 0; tile < tiles; ++tile) {
          Format::Multiply(inputs + tile * stride + InTile(start), sizes[tile], slice, length,
                           prefetcher, start > 0, products + tile * stride);
          prefetcher.next += prefetcher.Stride(Format::WeightBytes(length));
        }
      } while ((start += most) < depth);
    }
  };

  int64_t Used(int64_t b) const { return std::clamp<int64_t>(count[b], 0, width); }

  // The end of the slots that a query may see.
  int64_t Visible(int64_t b, int64_t query) const {
    const int64_t next = position[b] + query + 1;
    const int64_t keys = causal ? next : std::min<int64_t>(length[b], next + window.after);
    return std::clamp<int64_t>(keys, 0, tree.slots ? std::min(tree.slots, cache.capacity) : cache.capacity);
  }

  // A query's position in its sequence. In a tree that may be less than its slot, but never more.
  int64_t Position(int64_t b, int64_t query) const {
    if (!tree.slots) return position[b] + query;
    const int64_t slot = std::max<int64_t>(Visible(b, query) - 1, 0);
    return std::clamp<int64_t>(tree.positions[b * tree.slots + slot], 0, slot);
  }

  // The whole panels of keys that lie before the windows of these queries are skipped.
  Range KeysToRead(int64_t b, int64_t first_query, int64_t last_query) const {
    const int64_t end = Visible(b, last_query);
    int64_t start = end;
    for (int64_t query = first_query; query <= last_query; ++query) {
      start = std::min(start, Position(b, query) - window.before);
    }
    return {std::max<int64_t>(start, 0) / kPanel * kPanel, end};
  }

  // An item's rows go through its queries, and for each through the heads of its group.
  Band MakeBand(int64_t item, int64_t first_row, int rows) const {
    const int64_t b = item / cache.heads, first_head = item % cache.heads * group;
    const Tiling tiling(rows);
    int64_t query = first_row / group, head = first_head + first_row % group;
    Band band;
    band.tiles = tiling.tiles;
    for (int tile = 0; tile < band.tiles; ++tile) {
      band.sizes[tile] = tiling.Size(tile);
      for (int row = 0; row < band.sizes[tile]; ++row) {
        const int64_t offset = ((b * width + query) * cache.heads * group + head) * cache.head_size;
        band.rows[tile][row] = {query, head, offset};
        if (++head == first_head + group) head = first_head, ++query;
      }
    }
    return band;
  }

  void Attend(int64_t item, int64_t first_row, int rows) const {
    static thread_local Scratch scratch;
    const int64_t b = item / cache.heads, size = cache.head_size;
    const Band band = MakeBand(item, first_row, rows);
    const Range keys = KeysToRead(b, first_row / group, (first_row + rows - 1) / group);
    // Each tile has its queries, which its results later replace, and then its scores.
    const int64_t stride = TileSize(size) + TileSize(keys.end);
    float* const tiles = scratch.Get(band.tiles * stride + TileSize(keys.end));
    float *const scores = tiles + TileSize(size), *const path = tiles + band.tiles * stride;

    band.ForEachRow([&](const Row& own, int tile, int row) {
      CopyIntoTile(queries + own.offset, size, tiles + tile * stride + row * kPanel);
    });
    for (int64_t key = keys.start; key < keys.end; key += kPanel) {
      band.Multiply(tiles, cache.Keys(item, key / kPanel), size, scores + InTile(key), stride);
    }
    float inverse_sums[kBandTiles][kTileRows];
    band.ForEachRow([&](const Row& own, int tile, int row) {
      RequestRow(out + own.offset);
      RequestRow(queries + own.offset + group * size);  // The next item's.
      float* const at = scores + tile * stride + row * kPanel;
      const Denominator total = tree.slots
          ? ExponentiatePath(at, keys, b, own, path)
          : Exponentiate(at, keys, Visible(b, own.query), own.head, Position(b, own.query));
      inverse_sums[tile][row] = total.sum == 0 ? 0 : 1 / total.sum;
      if (log_totals) log_totals[own.offset / size] = total.peak + std::log(total.sum);
    });
    for (int64_t d = 0; d < size; d += kPanel) {
      const Entry* const values = cache.Values(item, d / kPanel) + keys.start * kPanel;
      band.Multiply(scores + InTile(keys.start), values, keys.end - keys.start, tiles + InTile(d), stride);
    }
    band.ForEachRow([&](const Row& own, int tile, int row) {
      for (int64_t d = 0; d < size; d += kPanel) {
        Floats sums[kVectors];
        Widen(tiles + tile * stride + InTile(d) + row * kPanel, sums);
        UNROLLED for (Floats& sum : sums) sum *= inverse_sums[tile][row];
        CopyColumns((const float*)sums, size - d, out + own.offset + d);
      }
    });
  }

  // Rows lie too far apart for a core's own prefetcher.
  void RequestRow(const float* row) const {
    for (int64_t d = 0; d < cache.head_size; d += kCacheLine / sizeof(float)) Request<kCacheLine>(row + d);
  }

  // Turns one query's scores into softmax's numerators, zero before its window and past `visible`.
  Denominator Exponentiate(float* scores, Range keys, int64_t visible, int64_t head, int64_t query) const {
    const Softmax softmax{scale, soft_cap, bias ? bias + head * (2 * reach + 1) : nullptr, reach};
    return softmax.Exponentiate(scores, keys, {std::max<int64_t>(query - window.before, 0), visible}, query);
  }

  // The same for a node of a tree. Its ancestors' scores are lined up in `path` first, so that it
  // gets the very bits that it would get in a plain sequence.
  Denominator ExponentiatePath(float* scores, Range keys, int64_t b, const Row& row, float* path) const {
    if (keys.end == 0) return {};
    const bool* const mask = tree.mask + (b * width + row.query) * tree.slots;
    const int32_t* const at = tree.positions + b * tree.slots;
    const int64_t depth = Position(b, row.query);
    const auto on_path = [&](int64_t key) { return mask[key] && at[key] >= keys.start && at[key] <= depth; };
    for (int64_t key = keys.start; key < keys.end; ++key) {
      if (on_path(key)) path[InTile(at[key])] = scores[InTile(key)];
    }
    const Denominator total = Exponentiate(path, {keys.start, depth + 1}, depth + 1, row.head, depth);
    for (int64_t key = keys.start; key < keys.end; ++key) {
      scores[InTile(key)] = on_path(key) ? path[InTile(at[key])] : 0.0f;
    }
    return total;
  }
};

}  // namespace speculative
