// Products with weights of 4 bits, and a scale for each 32 weights of a column.
#pragma once

#include "integer_tiles.h"

namespace speculative {

constexpr int kNibbleOffset = 8;  // Weights from -8 to 7 are stored from 0 to 15.

// A panel is a run of Blocks.
struct Int4Format : IntegerTiles<4, kDepthUnit, kNibbleOffset> {
  struct Block {
    Bfloat16 scales[kPanel];
    uint8_t nibbles[kUnitSteps / 2][kPanel][kQuad];  // Even steps in the low halves, odd in the high.

    Ints Weights(int step, int v) const {
      return (Ints)(Load<Words>(nibbles[step / 2][v * kLanes]) >> step % 2 * 4 & 0x0f0f0f0fu);
    }
  };

  static int64_t WeightBytes(int64_t depth) { return CeilDiv(depth, kDepthUnit) * sizeof(Block); }
  static int64_t PanelBytes(int64_t depth) { return WeightBytes(depth); }
  static void ScaleColumns(const char*, int64_t, int, float*) {}

  template <int kRows>
  __attribute__((noinline)) static void MultiplyRows(const Tile* group, const Block* block,
                                                     int64_t depth, Prefetcher prefetcher,
                                                     bool resume, float* chunk) {
    constexpr int kPairBytes = 2 * sizeof(Block) / kUnitSteps;  // Two steps share their bytes.
    const int stride = prefetcher.Stride(kPairBytes);
    if (!resume) std::fill_n(chunk, kRows * kPanel, 0.0f);
    for (; depth > 0; depth -= kDepthUnit, ++group, ++block) {
      // With weights this small, a whole group's pairs fit in 16 bits: 8 * 2 * 15 * 127 < 2^15.
      Dots sums[kRows][kVectors];
      group->Start(sums);
      UNROLLED for (int step = 0; step < kUnitSteps; ++step) {
        if (step % 2 == 0) prefetcher.Advance<kPairBytes>(stride);
        Ints weights[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = block->Weights(step, v);
        group->AddStep(step * kQuad, weights, sums);
      }
      Floats scales[kVectors];
      Widen(block->scales, scales);
      Opaque(chunk);  // Or g++ keeps a second copy of the chunk on the stack.
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Floats sum = ToFloats(Total(sums[row][v]));
          AddProduct(sum, scales[v] * group->scales[row], chunk + row * kPanel + v * kLanes);
        }
      }
    }
  }

  static void Multiply(const Tile* tile, int rows, const char* weights, int64_t depth,
                       Prefetcher prefetcher, bool resume, float* chunk) {
    WithConstant<kTileRows>(rows, [&](auto count) {
      MultiplyRows<count()>(tile, (const Block*)weights, depth, prefetcher, resume, chunk);
    });
  }

  static void ReadRow(const char* panel, uint64_t k, Floats* weights) {
    const Block& block = ((const Block*)panel)[k / kDepthUnit];
    Widen(block.scales, weights);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Ints stored = block.Weights(k / kQuad % kUnitSteps, v) >> int(k % kQuad * 8) & 0xff;
      weights[v] *= ToFloats(stored - kNibbleOffset);
    }
  }

  static void RequestRow(const char* panel, uint64_t k) {
    const Block& block = ((const Block*)panel)[k / kDepthUnit];
    Request<sizeof block.scales>(block.scales);
    Request<sizeof block.nibbles[0]>(block.nibbles[k / kQuad % kUnitSteps / 2]);
  }

  // `values` is [PaddedDepth(depth)][kVectors].
  static void Encode(const Floats* values, int64_t depth, char* panel) {
    for (Block* block = (Block*)panel; depth > 0; depth -= kDepthUnit, ++block) {
      Floats scales[kVectors];
      for (int v = 0; v < kVectors; ++v) scales[v] = EncodeColumns(values + v, *block, v);
      Narrow(scales, block->scales);
      values += kDepthUnit * kVectors;
    }
  }

 private:
  // Fills in a block's v-th vector of columns, and returns their scales.
  static Floats EncodeColumns(const Floats* values, Block& block, int v) {
    Floats lowest = {}, highest = {};
    for (int k = 0; k < kDepthUnit; ++k) {
      lowest = Min(values[k * kVectors], lowest);
      highest = Max(values[k * kVectors], highest);
    }
    // The weight farthest from zero becomes -8, so that all 16 values are of use.
    const Floats scales = RoundToBfloat16((-lowest > highest ? lowest : highest) / -8.0f);
    const Floats inverse_scales = Abs(scales) > kSmallestPeak ? 1.0f / scales : Floats{};
    for (int pair = 0; pair < kUnitSteps / 2; ++pair) {
      Words nibbles = {};
      UNROLLED for (int i = 0; i < 2 * kQuad; ++i, values += kVectors) {
        const Ints rounded = Nearest(Min(*values * inverse_scales, Splat(7.0f)));
        nibbles |= (Words)(rounded + kNibbleOffset) << (i % kQuad * 8 + i / kQuad * 4);
      }
      Store(block.nibbles[pair][v * kLanes], nibbles);
    }
    return scales;
  }
};

}  // namespace speculative
