// residual + activation(norm(x) @ W + bias) over the rows that are in use; the others get zeros.
//
// The rows are put into tiles first. Then each work item multiplies a band of tiles by one panel.
#pragma once

#include "activation.h"
#include "band.h"
#include "norm.h"
#include "pool.h"

namespace speculative {

struct Matrix {
  const char* panels;
  int bits;
  int64_t columns;
  const float* bias;  // Or null.
  float* out;         // [batch, width, columns]
};

struct Linear {
  const float* x;        // [batch, width, depth]
  const int32_t* count;  // [batch]: the leading rows of each sequence that are in use.
  int64_t batch, width, depth;
  Norm norm;
  std::vector<Matrix> matrices;  // They share tiles: all are floats, or all of 8 bits, or of 4.
  Activation activation;
  bool gated;             // If so, the second matrix's product multiplies the first's output.
  const float* residual;  // Or null.

  void Run() const {
    std::vector<int64_t> rows = RowsInUse();
    if (!norm.scale) rows = MultiplySparseRows(rows);  // An activation's output has no norm.
    if (rows.empty()) return;
    WithFormat(matrices[0].bits, [&](auto format) {
      const Tiling tiling(rows.size());
      const auto* const tiles = MakeTiles<decltype(format)>(rows, tiling);
      MultiplyTiles<DenseBand>(tiles, format.TileLength(depth) * sizeof *tiles, tiling, rows);
    });
  }

 private:
  int Outputs() const { return gated ? 1 : matrices.size(); }

  // Also clears the outputs of the other rows.
  std::vector<int64_t> RowsInUse() const {
    std::vector<int64_t> rows;
    rows.reserve(batch * width);
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t used = std::clamp<int64_t>(count[b], 0, width);
      for (int64_t i = 0; i < used; ++i) rows.push_back(b * width + i);
      for (int m = 0; m < Outputs(); ++m) {
        const int64_t columns = matrices[m].columns;
        std::fill_n(matrices[m].out + (b * width + used) * columns, (width - used) * columns, 0.0f);
      }
    }
    return rows;
  }

  // Multiplies the rows that are mostly zeros, and returns the others.
  std::vector<int64_t> MultiplySparseRows(const std::vector<int64_t>& rows) const {
    static thread_local Scratch scratch;
    const int64_t room = SparseRow::Room(depth);
    Nonzero* const entries = scratch.Get<Nonzero>(rows.size() * room);
    std::vector<SparseRow> lists(rows.size());
    const Tiling shares(rows.size());
    pool->Run(shares.tiles, [&](int64_t share) {
      for (int64_t i = shares.First(share); i < shares.First(share + 1); ++i) {
        lists[i] = SparseRow::Collect(x + rows[i] * depth, depth, entries + i * room);
      }
    });
    std::vector<int64_t> sparse, dense;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (lists[i]) lists[sparse.size()] = lists[i];
      (lists[i] ? sparse : dense).push_back(rows[i]);
    }
    if (!sparse.empty()) {
      const int64_t tile_bytes = kTileRows * room * sizeof(Nonzero);
      MultiplyTiles<SparseBand>(lists.data(), tile_bytes, Tiling(sparse.size()), sparse);
    }
    return dense;
  }

  // A row after the norm, padded with zeros to PaddedDepth(depth). It lasts until the next call.
  const float* Input(int64_t row) const {
    static thread_local Scratch scratch;
    const float* const values = x + row * depth;
    if (!norm.scale && depth == PaddedDepth(depth)) return values;
    float* const padded = scratch.Get(PaddedDepth(depth));
    if (norm.scale) norm.Apply(values, depth, padded);
    else std::copy_n(values, depth, padded);
    std::fill(padded + depth, padded + PaddedDepth(depth), 0.0f);
    return padded;
  }

  template <typename Format>
  const typename Format::Tile* MakeTiles(const std::vector<int64_t>& rows, const Tiling& tiling) const {
    static thread_local Scratch scratch;
    const int64_t length = Format::TileLength(depth);
    auto* const tiles = scratch.Get<typename Format::Tile>(tiling.tiles * length);
    pool->Run(tiling.tiles, [&](int64_t tile) {
      for (int row = 0; row < tiling.Size(tile); ++row) {
        Format::SetRow(Input(rows[tiling.First(tile) + row]), depth, tiles + tile * length, row);
      }
    });
    return tiles;
  }

  template <typename Band, typename Tile>
  void MultiplyTiles(const Tile* tiles, int64_t tile_bytes, const Tiling& tiling,
                     const std::vector<int64_t>& rows) const {
    int64_t panels = 0;
    for (int m = 0; m < Outputs(); ++m) panels += CeilDiv(matrices[m].columns, kPanel);
    const Tiling bands(tiling.tiles, std::clamp<int64_t>(kBandBytes / tile_bytes, 1, kMostBandTiles));
    pool->Run(bands.tiles * panels, [&](int64_t item) {
      const Band band{tiles, tiling, bands.First(item / panels), bands.First(item / panels + 1), depth};
      const Matrix* matrix = matrices.data();
      int64_t panel = item % panels;
      while (panel * kPanel >= matrix->columns) panel -= CeilDiv(matrix++->columns, kPanel);
      const auto multiply = [&](const Matrix& by, Chunk* chunks, const auto& done) {
        WithFormat(by.bits, [&](auto format) {
          const char* const weights = by.panels + panel * format.PanelBytes(depth);
          band.template Multiply<decltype(format)>(weights, chunks, done);
        });
      };
      alignas(kCacheLine) Chunk sums[kMostBandTiles], gates[kMostBandTiles];
      if (gated) multiply(matrices[1], gates, [](int) {});
      multiply(*matrix, sums, [&](int i) {
        const int64_t tile = band.first + i;
        Finish(*matrix, &rows[tiling.First(tile)], tiling.Size(tile), panel * kPanel, sums[i], gates[i]);
      });
    });
  }

  // Takes a chunk of sums, for `size` rows and the panel that starts at `column`, to the output.
  void Finish(const Matrix& matrix, const int64_t* rows, int size, int64_t column, float* sums,
              float* gates) const {
    const int64_t stride = matrix.columns, columns = stride - column;
    const auto add_bias = [&](const float* bias, float* chunk) {
      for (int row = 0; bias && row < size; ++row) {
        AddColumns(bias + column, columns, chunk + row * kPanel);
      }
    };
    add_bias(matrix.bias, sums);
    Activate(activation, sums, size * kPanel);
    if (gated) {
      add_bias(matrices[1].bias, gates);
      for (int at = 0; at < size * kPanel; at += kLanes) {
        Store(sums + at, Load(sums + at) * Load(gates + at));
      }
    }
    for (int row = 0; row < size; ++row, sums += kPanel) {
      const int64_t offset = rows[row] * stride + column;
      if (residual) AddColumns(residual + offset, columns, sums);
      CopyColumns(sums, columns, matrix.out + offset);
      // For the next panel. A core's own prefetcher cannot follow this many rows.
      Request<kPanel * sizeof(float)>(matrix.out + offset + kPanel);
      if (residual) Request<kPanel * sizeof(float)>(residual + offset + kPanel);
    }
  }
};

}  // namespace speculative
