// The product that weights of 8 and of 4 bits share.
#pragma once

#include "float_product.h"
#include "integer_tiles.h"

namespace speculative {

// The largest magnitudes in one vector of a panel's columns, whose `values` are kVectors apart.
inline Floats Peaks(const Floats* values, int64_t depth) {
  Floats peaks = {};
  for (int64_t k = 0; k < depth; ++k) peaks = Max(Abs(values[k * kVectors]), peaks);
  return peaks;
}

// A panel is a Block for every kDepthUnit rows of the matrix, and then a scale for each column.
template <typename Block, typename Tiles>
struct IntegerFormat {
  using Tile = typename Tiles::Tile;
  static constexpr int kGroupSize = sizeof(Tile::values[0]), kRunLength = Tiles::kRunLength;
  static constexpr int kSliceDepth = kSliceBytes / kPanel;
  static_assert(kSliceDepth % kRunLength == 0, "a sum must not depend on how it is sliced");

  static int64_t TileLength(int64_t depth) { return CeilDiv(depth, kGroupSize); }
  static int64_t WeightBytes(int64_t depth) { return CeilDiv(depth, kDepthUnit) * sizeof(Block); }
  static int64_t PanelBytes(int64_t depth) { return WeightBytes(depth) + kPanel * sizeof(float); }

  // `values` is padded with zeros to PaddedDepth(depth).
  static void SetRow(const float* values, int64_t depth, Tile* tile, int row) {
    for (int64_t at = 0; at < depth; at += kRunLength) {
      const int length = std::min<int64_t>(kRunLength, PaddedDepth(depth - at));
      Tiles::SetRun(values + at, length, tile + at / kGroupSize, row);
    }
  }

  static void Multiply(const Tile* tile, int rows, const char* weights, int64_t depth,
                       Prefetcher prefetcher, bool resume, float* chunk) {
    WithConstant<kTileRows>(rows, [&](auto count) {
      MultiplyRows<count()>(tile, (const Block*)weights, depth, prefetcher, resume, chunk);
    });
  }

  static void ScaleColumns(const char* panel, int64_t depth, int rows, float* chunk) {
    Floats scales[kVectors];
    Widen((const float*)(panel + WeightBytes(depth)), scales);
    for (int row = 0; row < rows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v, chunk += kLanes) Store(chunk, Load(chunk) * scales[v]);
    }
  }

  static void ReadRow(const char* panel, uint64_t k, Floats* weights) {
    const Block& block = ((const Block*)panel)[k / kDepthUnit];
    UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = block.Read(k % kDepthUnit, v);
  }

  static void RequestRow(const char* panel, uint64_t k) {
    ((const Block*)panel)[k / kDepthUnit].RequestRow(k % kDepthUnit);
  }

  // `values` is [PaddedDepth(depth)][kVectors].
  static void Encode(const Floats* values, int64_t depth, char* panel) {
    for (int v = 0; v < kVectors; ++v) {
      const Floats scales = Block::ColumnScales(values + v, PaddedDepth(depth));
      Store(panel + WeightBytes(depth) + v * sizeof(Floats), scales);
      const Floats inverse_scales = 1.0f / Max(scales, Splat(kSmallestPeak));
      for (int64_t k = 0; k < depth; k += kDepthUnit) {
        ((Block*)panel)[k / kDepthUnit].Encode(values + k * kVectors + v, inverse_scales, v);
      }
    }
  }

 private:
  static constexpr int kTwoStepsBytes = 2 * sizeof(Block) / kUnitSteps;

  template <int kRows>
  __attribute__((noinline)) static void MultiplyRows(const Tile* group, const Block* block,
                                                     int64_t depth, Prefetcher prefetcher,
                                                     bool resume, float* chunk) {
    const int stride = prefetcher.Stride(kTwoStepsBytes);
    UNROLLED for (int at = 0; at < kRows * kPanel; at += kLanes) {
      if (!resume) Store(chunk + at, Floats{});
    }
    while (depth > 0) {
      const float* const scales = group->scales;
      Ints run_totals[kRows * kVectors], *totals = run_totals;
      UNROLLED for (int i = 0; i < kRows * kVectors; ++i) totals[i] = Ints{};
      int summed = 0;
      do {
        Dots sums[kRows][kVectors];
        group->Start(sums);
        int column = 0;
        do {
          UNROLLED for (int step = 0; step < kUnitSteps; ++step) {
            if (step % 2 == 0) prefetcher.Advance<kTwoStepsBytes>(stride);
            Ints weights[kVectors];
            UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = block->Weights(step, v);
            group->AddStep(column + step * kQuad, weights, sums);
          }
          ++block;
        } while ((column += kDepthUnit) < Tile::Length(depth));
        Ints factors[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) factors[v] = block[-1].Factors(v);
        if constexpr (kRunLength > kGroupSize) Opaque(totals);  // The sums need the registers.
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Ints own = group->factors[row] + Ints{};
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            totals[row * kVectors + v] += Block::Weigh(sums[row][v], own, factors[v]);
          }
        }
        ++group, depth -= kGroupSize;
      } while ((summed += kGroupSize) < kRunLength && depth > 0);
      Opaque(chunk);  // Or g++ keeps a second copy of the chunk on the stack.
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Floats scale = Splat(scales[row]);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          float* const sum = chunk + row * kPanel + v * kLanes;
          Store(sum, MultiplyAdd(ToFloats(totals[row * kVectors + v]), scale, Load(sum)));
        }
      }
    }
  }
};

}  // namespace speculative
