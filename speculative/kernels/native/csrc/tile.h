// What the products share. Each multiplies a tile by a panel, and keeps its sums in registers.
//
// A panel is kPanel columns of a matrix, contiguous along the summed axis, which is called the
// depth. A tile is a few rows of activations. Every sum runs in the same order whatever the
// number of rows, so a token's result does not depend on what is computed beside it.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "simd.h"

namespace speculative {

// A product's result is a chunk of floats, [kTileRows][kPanel].
constexpr int kChunk = kTileRows * kPanel;
using Chunk = float[kChunk];

constexpr int kCacheLine = 64;

// How far ahead of its reads a lone tile prefetches: enough to ride out a slow answer.
constexpr int kPrefetchBytes = 12 << 10;

// Several tiles all pass over one slice of a panel, which stays near the core, before the next.
constexpr int kSliceBytes = 1024 * kPanel;

// Rows shared evenly between as few tiles as can hold them.
struct Tiling {
  explicit Tiling(int64_t rows, int most = kTileRows) : rows(rows), tiles(CeilDiv(rows, most)) {}
  int64_t First(int64_t tile) const { return rows * tile / tiles; }
  int Size(int64_t tile) const { return First(tile + 1) - First(tile); }
  int64_t rows, tiles;
};

// Requests the weights that come next while a product works on the present ones.
struct Prefetcher {
  const char* next;
  int sharers = 1;  // Tiles that read the same weights. Each requests only its share of the next.

  int Stride(int bytes_read) const { return (bytes_read + sharers - 1) / sharers; }

  template <int kBytesRead>
  void Advance(int stride) {
    UNROLLED for (int at = 0; at < kBytesRead; at += kCacheLine) __builtin_prefetch(next + at);
    next += stride;
  }
};

// Asks for bytes that will be read a little later, into the second-level cache.
template <int kBytes>
inline void Request(const void* from) {
  UNROLLED for (int at = 0; at < kBytes; at += kCacheLine) __builtin_prefetch((const char*)from + at, 0, 2);
}

// Aligned working memory that is kept between calls.
class Scratch {
 public:
  template <typename Item = float>
  Item* Get(int64_t count) {
    const size_t lines = CeilDiv(count * sizeof(Item), kCacheLine);
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<Item*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

// Copies at most one panel's worth of columns, without a library call in the usual case.
inline void CopyColumns(const float* from, int64_t columns, float* to) {
  if (columns < kPanel) return void(std::copy_n(from, columns, to));
  UNROLLED for (int at = 0; at < kPanel; at += kLanes) Store(to + at, Load(from + at));
}

inline void AddColumns(const float* from, int64_t columns, float* to) {
  if (columns < kPanel) return void(std::transform(from, from + columns, to, to, Plus));
  UNROLLED for (int at = 0; at < kPanel; at += kLanes) Store(to + at, Load(to + at) + Load(from + at));
}

// Calls `kernel` with `rows` as a compile-time constant from 1 to kMost.
template <int kMost, typename Kernel>
inline void WithConstant(int rows, const Kernel& kernel) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return WithConstant<kMost - 1>(rows, kernel);
  }
  kernel(std::integral_constant<int, kMost>());
}

}  // namespace speculative
