// Products with weights of 8 bits, and a scale for each column.
#pragma once

#include "integer_tiles.h"

namespace speculative {

// A panel is [depth / 4][kPanel][4], and then the scales. A dot-product instruction is so quick that
// it needs groups of 128 activations to keep the float32 work between groups at 6% of the whole.
struct Int8Format : IntegerTiles<8, kDotsInPairs ? kDepthUnit : 128, kByteOffset> {
  static constexpr int kGroupSize = sizeof(Tile::values[0]), kStepBytes = kPanel * kQuad;

  static int64_t WeightBytes(int64_t depth) { return PaddedDepth(depth) * kPanel; }
  static int64_t PanelBytes(int64_t depth) { return WeightBytes(depth) + kPanel * sizeof(float); }

  static void ScaleColumns(const char* panel, int64_t depth, int rows, float* chunk) {
    Floats scales[kVectors];
    Widen((const float*)(panel + WeightBytes(depth)), scales);
    for (int row = 0; row < rows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v, chunk += kLanes) Store(chunk, Load(chunk) * scales[v]);
    }
  }

  template <int kRows>
  __attribute__((noinline)) static void MultiplyRows(const Tile* group, const char* panel,
                                                     int64_t depth, Prefetcher prefetcher,
                                                     bool resume, float* chunk) {
    const int stride = prefetcher.Stride(kStepBytes);
    if (!resume) std::fill_n(chunk, kRows * kPanel, 0.0f);
    for (; depth > 0; depth -= kGroupSize, ++group) {
      Dots sums[kRows][kVectors];
      group->Start(sums);
      int unit = 0;
      do {
        UNROLLED for (int step = 0; step < kUnitSteps; ++step, panel += kStepBytes) {
          prefetcher.Advance<kStepBytes>(stride);
          Ints weights[kVectors];
          UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = Load<Ints>(panel + v * sizeof(Ints));
          group->AddStep(unit + step * kQuad, weights, sums);
        }
      } while ((unit += kDepthUnit) < GroupLength(depth));
      Opaque(chunk);  // Or g++ keeps a second copy of the chunk on the stack.
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Floats scale = Splat(group->scales[row]);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          AddProduct(ToFloats(Total(sums[row][v])), scale, chunk + row * kPanel + v * kLanes);
        }
      }
    }
  }

  static void Multiply(const Tile* tile, int rows, const char* weights, int64_t depth,
                       Prefetcher prefetcher, bool resume, float* chunk) {
    WithConstant<kTileRows>(rows, [&](auto count) {
      MultiplyRows<count()>(tile, weights, depth, prefetcher, resume, chunk);
    });
  }

  static void ReadRow(const char* panel, uint64_t k, Floats* weights) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Words quads = Load<Words>(panel + k / kQuad * kStepBytes + v * sizeof(Words));
      const Words bytes = (quads ^ kByteOffset * 0x01010101u) << uint32_t(24 - k % kQuad * 8);
      weights[v] = ToFloats((Ints)bytes >> 24);
    }
  }

  static void RequestRow(const char* panel, uint64_t k) {
    Request<kStepBytes>(panel + k / kQuad * kStepBytes);
  }

  // `values` is [PaddedDepth(depth)][kVectors].
  static void Encode(const Floats* values, int64_t depth, char* panel) {
    Floats peaks[kVectors] = {}, inverse_scales[kVectors];
    for (int64_t k = 0; k < depth; ++k) {
      for (int v = 0; v < kVectors; ++v) peaks[v] = Max(Abs(values[k * kVectors + v]), peaks[v]);
    }
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kDotsInPairs) peaks[v] *= Excess(values + v, depth, peaks[v]);
      Store(panel + WeightBytes(depth) + v * sizeof(Floats), peaks[v] / kLargestInt8);
      inverse_scales[v] = kLargestInt8 / Max(peaks[v], Splat(kSmallestPeak));
    }
    for (int64_t k = 0; k < PaddedDepth(depth); k += kQuad) {
      for (int v = 0; v < kVectors; ++v, panel += sizeof(Words)) {
        Words quads = {};
        UNROLLED for (int byte = 0; byte < kQuad; ++byte) {
          const Ints rounded = Nearest(values[(k + byte) * kVectors + v] * inverse_scales[v]);
          quads |= ((Words)(rounded + kByteOffset) & 0xff) << 8 * byte;
        }
        Store(panel, quads);
      }
    }
  }

 private:
  // For each column: how many times too long its weights are, if `peaks` become 127. At least 1.
  static Floats Excess(const Floats* values, int64_t depth, Floats peaks) {
    const Floats inverse_scales = kLargestInt8 / kLongestWeights / Max(peaks, Splat(kSmallestPeak));
    Floats most = Splat(1);
    for (; depth > 0; depth -= kGroupSize) {
      Floats squares[2] = {};
      UNROLLED for (int k = 0; k < kGroupSize; ++k, values += kVectors) {
        const Floats weights = *values * inverse_scales;
        squares[k / 2 % 2] = MultiplyAdd(weights, weights, squares[k / 2 % 2]);
      }
      most = Max(Max(squares[0], squares[1]), most);
    }
    for (int lane = 0; lane < kLanes; ++lane) most[lane] = __builtin_sqrtf(most[lane]);
    return most;
  }
};

}  // namespace speculative
