// A band is the run of tiles that one work item multiplies by one panel.
#pragma once

#include "formats.h"
#include "sparse_product.h"

namespace speculative {

// A band of tiles stays in the second-level cache while the weights stream past it.
constexpr int64_t kBandBytes = 640 << 10;
constexpr int64_t kMostBandTiles = 24;

// Tiles `first` to `end` - 1 of a product's input.
struct DenseBand {
  const void* tiles;
  const Tiling& tiling;
  int64_t first, end, depth;

  // Leaves the product of the band's i-th tile in chunks[i], and then calls done(i).
  template <typename Format, typename Callback>
  void Multiply(const char* panel, Chunk* chunks, const Callback& done) const {
    const int count = end - first;
    const int64_t slice = count == 1 ? depth : Format::kSliceDepth;
    for (int64_t start = 0; start < depth; start += slice) {
      const int64_t length = std::min(slice, depth - start), bytes = Format::WeightBytes(length);
      const char* const weights = panel + Format::WeightBytes(start);
      for (int i = 0; i < count; ++i) {
        const auto* const tile = static_cast<const typename Format::Tile*>(tiles) +
                                 (first + i) * Format::TileLength(depth) + Format::TileLength(start);
        const int rows = tiling.Size(first + i);
        // Between them the tiles request the next slice, so that memory is never idle.
        const int64_t ahead = count == 1 ? kPrefetchBytes : bytes + bytes * i / count;
        Format::Multiply(tile, rows, weights, length, {weights + ahead, count}, start > 0, chunks[i]);
        if (start + length == depth) {
          Format::ScaleColumns(panel, depth, rows, chunks[i]);
          done(i);
        }
      }
    }
  }
};

// The same, for an input whose rows are lists of nonzeros.
struct SparseBand {
  const SparseRow* rows;
  const Tiling& tiling;
  int64_t first, end, depth;

  template <typename Format, typename Callback>
  void Multiply(const char* panel, Chunk* chunks, const Callback& done) const {
    for (int i = 0; i < end - first; ++i) {
      const SparseRow* const tile = rows + tiling.First(first + i);
      const int size = tiling.Size(first + i);
      for (int row = 0; row < size; ++row) {
        tile[row].Multiply<Format>(panel, depth, chunks[i] + row * kPanel);
      }
      Format::ScaleColumns(panel, depth, size, chunks[i]);
      done(i);
    }
  }
};

}  // namespace speculative
