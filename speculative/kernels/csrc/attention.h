// Attention over a cache whose keys and values are already panels.
#pragma once

#include <limits>

#include "cache.h"

namespace speculative {

struct Tree {
  const bool* mask;          // [batch, width, slots]
  const int32_t* positions;  // [batch, slots]
  int64_t slots;             // 0 when the cache holds a plain sequence.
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

  void Run() const {
    const int64_t row_size = group * cache.heads * cache.head_size;
    for (int64_t b = 0; b < cache.batch; ++b) {
      std::fill_n(out + (b * width + Used(b)) * row_size, (width - Used(b)) * row_size, 0.0f);
    }
    pool->Run(cache.batch * cache.heads, [&](int64_t item) {
      const Tiling tiling(Used(item / cache.heads) * group);
      for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
        Attend(item, tiling.First(tile), tiling.Size(tile));
      }
    });
  }

 private:
  static void Multiply(const float* tile, int rows, const Entry* panel, int64_t depth, float* chunk) {
    const char* const bytes = reinterpret_cast<const char*>(panel);
    FloatFormat<Entry>::Multiply(tile, rows, bytes, depth, {bytes + kPrefetchBytes / 2}, false, chunk);
  }

  int64_t Used(int64_t b) const { return std::clamp<int64_t>(count[b], 0, width); }

  int64_t Visible(int64_t b, int64_t query) const {
    const int64_t keys = causal ? position[b] + query + 1 : length[b];
    return std::clamp<int64_t>(keys, 0, tree.slots ? std::min(tree.slots, cache.capacity) : cache.capacity);
  }

  void Attend(int64_t item, int64_t first, int rows) const {
    static thread_local Scratch scratch;
    const int64_t b = item / cache.heads, size = cache.head_size;
    const int64_t keys = Visible(b, (first + rows - 1) / group);
    const auto head_of = [&](int row) { return item % cache.heads * group + (first + row) % group; };
    const auto offset = [&](int row) {
      return ((b * width + (first + row) / group) * cache.heads * group + head_of(row)) * size;
    };
    float* const tile = scratch.Get(TileSize(size) + 2 * TileSize(keys));
    float* const scores = tile + TileSize(size);
    for (int row = 0; row < rows; ++row) CopyIntoTile(queries + offset(row), size, tile + row * kPanel);
    for (int64_t panel = 0; panel * kPanel < keys; ++panel) {
      Multiply(tile, rows, cache.Keys(item, panel), size, scores + panel * kChunk);
    }
    float totals[kTileRows];
    for (int row = 0; row < rows; ++row) {
      const int64_t query = (first + row) / group, head = head_of(row);
      float* const own = scores + row * kPanel;
      totals[row] = tree.slots
          ? ExponentiatePath(own, keys, b, head, query, scores + TileSize(keys))
          : Exponentiate(own, keys, Visible(b, query), head, position[b] + query);
    }
    for (int64_t d = 0; d < size; d += kPanel) {
      alignas(64) float sums[kChunk];
      Multiply(scores, rows, cache.Values(item, d / kPanel), keys, sums);
      for (int row = 0; row < rows; ++row) {
        float* const sum = sums + row * kPanel;
        const float factor = totals[row] == 0 ? 0 : 1 / totals[row];
        for (int at = 0; at < kPanel; at += kLanes) Store(sum + at, Load(sum + at) * factor);
        CopyColumns(sum, size - d, out + offset(row) + d);
      }
    }
  }

  Floats Bias(int64_t head, int64_t distance) const {
    const float* const centre = bias + head * (2 * reach + 1) + reach;
    if (distance >= reach) return Splat(centre[reach]);
    if (distance + kLanes <= -reach) return Splat(centre[-reach]);
    if (distance >= -reach && distance + kLanes <= reach) return Load(centre + distance);
    float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] = centre[std::clamp(distance + lane, -reach, reach)];
    }
    return Load(lanes);
  }

  // As below, for a node of a tree. Its ancestors' scores are lined up in `path` first, so that it
  // gets the very bits that it would get in a plain sequence.
  float ExponentiatePath(float* scores, int64_t keys, int64_t b, int64_t head, int64_t query,
                         float* path) const {
    if (keys == 0) return 0;
    const bool* const mask = tree.mask + (b * width + query) * tree.slots;
    const int32_t* const at = tree.positions + b * tree.slots;
    const int64_t depth = std::clamp<int64_t>(at[std::max<int64_t>(Visible(b, query) - 1, 0)], 0, keys - 1);
    const auto on_path = [&](int64_t key) { return mask[key] && at[key] >= 0 && at[key] <= depth; };
    for (int64_t key = 0; key < keys; ++key) {
      if (on_path(key)) path[InTile(at[key])] = scores[InTile(key)];
    }
    const float total = Exponentiate(path, depth + 1, depth + 1, head, depth);
    for (int64_t key = 0; key < keys; ++key) {
      scores[InTile(key)] = on_path(key) ? path[InTile(at[key])] : 0.0f;
    }
    return total;
  }

  // Turns one query's scores into softmax's numerators, zero past `visible`; returns their sum.
  float Exponentiate(float* scores, int64_t keys, int64_t visible, int64_t head, int64_t query) const {
    const Floats masked = Splat(-std::numeric_limits<float>::infinity());
    Ints lane_index;
    for (int lane = 0; lane < kLanes; ++lane) lane_index[lane] = lane;
    Floats peaks = Splat(std::numeric_limits<float>::lowest());
    for (int64_t key = 0; key < keys; key += kLanes) {
      Floats score = Load(scores + InTile(key)) * scale;
      if (bias) score += Bias(head, key - query);
      score = lane_index < int32_t(visible - key) ? score : masked;
      peaks = Max(score, peaks);
      Store(scores + InTile(key), score);
    }
    const float peak = Reduce(peaks, Max);
    Floats totals = {};
    for (int64_t key = 0; key < keys; key += kLanes) {
      const Floats numerator = Exp(Load(scores + InTile(key)) - peak);
      totals += numerator;
      Store(scores + InTile(key), numerator);
    }
    return Reduce(totals, Plus);
  }
};

}  // namespace speculative
