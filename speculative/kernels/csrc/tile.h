// The product of a few rows with one panel: the inner loop of every kernel.
//
// A panel holds kPanel columns of a matrix, contiguous along the summed axis. A tile holds up
// to kTileRows rows in chunks of kPanel columns, [chunk][row][column], so a product's output
// can be the next one's input. Each sum runs in index order whatever the number of rows, so
// a token's result does not depend on what is computed beside it.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "simd.h"

namespace speculative {

constexpr int kChunk = kTileRows * kPanel;
constexpr int kPrefetchBytes = 6144;

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Floats in a tile whose rows have `width` columns.
inline int64_t TileSize(int64_t width) { return CeilDiv(width, kPanel) * kChunk; }

// Where a column lies, counted from the start of its row in the first chunk.
inline int64_t InTile(int64_t column) { return column / kPanel * kChunk + column % kPanel; }

// Copies at most one panel's worth of columns, without a library call in the usual case.
inline void CopyColumns(const float* from, int64_t columns, float* to) {
  if (columns >= kPanel) std::memcpy(to, from, kPanel * sizeof(float));
  else std::copy_n(from, columns, to);
}

inline void CopyIntoTile(const float* row, int64_t width, float* tile_row) {
  for (int64_t at = 0; at < width; at += kPanel) {
    CopyColumns(row + at, width - at, tile_row + InTile(at));
  }
}

// Rows shared evenly between as few tiles as can hold them.
struct Tiling {
  explicit Tiling(int64_t rows) : rows(rows), tiles(CeilDiv(rows, kTileRows)) {}
  int64_t First(int64_t tile) const { return rows * tile / tiles; }
  int Size(int64_t tile) const { return First(tile + 1) - First(tile); }
  int64_t rows, tiles;
};

// Aligned working memory that is kept between calls.
class Scratch {
 public:
  float* Get(int64_t floats) {
    if (int64_t(vectors_.size()) * kLanes < floats) vectors_.resize(CeilDiv(floats, kLanes));
    return reinterpret_cast<float*>(vectors_.data());
  }

 private:
  std::vector<Floats> vectors_;
};

inline void Widen(const float* from, Floats* to) {
  for (int v = 0; v < kVectors; ++v) to[v] = Load(from + v * kLanes);
}

// bfloat16: each 32-bit word holds one column in its low half and, kLanes further, one in its high.
inline void Widen(const uint16_t* from, Floats* to) {
  for (int v = 0; v < kVectors; v += 2) {
    const Words pairs = Load<Words>(from + v * kLanes);
    to[v] = (Floats)(pairs << 16);
    to[v + 1] = (Floats)(pairs & 0xffff0000u);
  }
}

inline void Widen(const int8_t* from, Floats* to) {
  for (int v = 0; v < kVectors; ++v) to[v] = LoadBytes(from + v * kLanes);
}

template <typename Weight, int kRows>
void MultiplyRows(const float* tile, const Weight* panel, int64_t depth, int64_t ahead, float* out) {
  Floats sums[kRows][kVectors] = {};
  for (; depth > 0; depth -= kPanel, tile += kChunk) {
    const float* const end = tile + std::min<int64_t>(depth, kPanel);
    for (const float* x = tile; x < end; ++x, panel += kPanel) {
      for (size_t line = 0; line < kPanel * sizeof(Weight); line += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(panel) + ahead + line);
      }
      Floats weights[kVectors];
      Widen(panel, weights);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Floats value = Splat(x[row * kPanel]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = MultiplyAdd(value, weights[v], sums[row][v]);
        }
      }
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) Store(out + row * kPanel + v * kLanes, sums[row][v]);
  }
}

template <typename Weight, int... kIndex>
constexpr auto ByRowCount(std::integer_sequence<int, kIndex...>) {
  return std::array{&MultiplyRows<Weight, kIndex + 1>...};
}

// One chunk of output, prefetching `ahead` bytes beyond each weight that it reads.
template <typename Weight>
void Multiply(const float* tile, int rows, const Weight* panel, int64_t depth, float* out,
              int64_t ahead = kPrefetchBytes) {
  static constexpr auto kKernels = ByRowCount<Weight>(std::make_integer_sequence<int, kTileRows>());
  kKernels[rows - 1](tile, panel, depth, ahead, out);
}

}  // namespace speculative
