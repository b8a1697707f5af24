// Products in integers, with weights of 8 or 4 bits.
//
// Each row of activations is rounded to int8 by itself, in groups that have a scale each, so that
// an outlier coarsens only its neighbours. A group's sum is exact, and is then added in float32.
#pragma once

#include "dot.h"
#include "float_product.h"

namespace speculative {

// A panel of integers is padded with zeros to a depth that is a multiple of this.
constexpr int kDepthUnit = 32;

inline int64_t PaddedDepth(int64_t depth) { return CeilDiv(depth, kDepthUnit) * kDepthUnit; }

// AVX2 has 16 registers, and its dot product takes two of them.
constexpr int kIntegerTileRows = kLanes == 8 ? 5 : kTileRows;

constexpr float kLargestInt8 = 127;
constexpr float kSmallestPeak = 1e-30f;  // Keeps the inverse of a scale finite.

// kSize columns of a tile. A tile of integers is a run of these.
template <int kSize>
struct alignas(kCacheLine) Group {
  int8_t values[kIntegerTileRows][kSize];
  float scales[kIntegerTileRows];
  int32_t corrections[kIntegerTileRows];  // These cancel what was added to every stored weight.

  Ints Quad(int row, int64_t column) const { return Load<int32_t>(&values[row][column]) + Ints{}; }

  // Rounds `count` activations, a multiple of kDepthUnit, for weights stored with kOffset added.
  template <int kOffset>
  void Set(int row, const float* from, int count) {
    Floats peaks = Splat(kSmallestPeak);
    for (int at = 0; at < count; at += kLanes) {
      const Floats x = Load(from + at);
      peaks = Max(Abs(x), peaks);
      if constexpr (kDotsInPairs && kOffset == 128) {
        // A pair's sum saturates at 32767, and a stored weight may be 255. So two neighbours
        // together must fit in int8 too.
        const Floats odd_lanes = (Floats)((Vector<uint64_t, kLanes / 2>)x >> 32);
        peaks = Max(Abs(x + odd_lanes), peaks);
      }
    }
    const float peak = Reduce(peaks, Max), inverse_scale = kLargestInt8 / peak;
    Ints totals = {};
    for (int at = 0; at < count; at += kLanes) {
      const Ints rounded = Nearest(Load(from + at) * inverse_scale);
      Store(&values[row][at], __builtin_convertvector(rounded, Vector<int8_t>));
      totals += rounded;
    }
    scales[row] = peak * (1 / kLargestInt8);
    corrections[row] = -kOffset * Reduce(totals, Plus);
  }
};

// What the two formats below share: how their activations are prepared.
template <int kGroupSize, int kOffset>
struct IntegerTiles {
  using Tile = Group<kGroupSize>;
  static constexpr int kMostRows = kIntegerTileRows;

  static int64_t TileLength(int64_t depth) { return CeilDiv(depth, kGroupSize); }

  // `values` is padded with zeros to PaddedDepth(depth).
  static void SetRow(const float* values, int64_t depth, Tile* tile, int row) {
    for (int64_t at = 0; at < depth; at += kGroupSize, ++tile) {
      const int count = std::min<int64_t>(kGroupSize, PaddedDepth(depth) - at);
      tile->template Set<kOffset>(row, values + at, count);
    }
  }
};

inline void AddProduct(Floats a, Floats b, float* total) {
  Store(total, MultiplyAdd(a, b, Load(total)));
}

// 8 bits, with a scale for each column. A panel is [depth / 4][kPanel][4], and then the scales.
// Groups of 128 activations make the float32 work between groups 6% of the whole.
struct Int8Format : IntegerTiles<128, kByteOffset> {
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
      Ints sums[kRows][kVectors];
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] = group->corrections[row] + Ints{};
      }
      const int64_t count = std::min<int64_t>(depth, kGroupSize);
      int64_t k = 0;
      do {
        prefetcher.Advance<kStepBytes>(stride);
        Ints weights[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = Load<Ints>(panel + v * sizeof(Ints));
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Ints inputs = group->Quad(row, k);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[row][v] = AddDots(sums[row][v], weights[v], inputs);
          }
        }
        panel += kStepBytes;
      } while ((k += kQuad) < count);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Floats scale = Splat(group->scales[row]);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          AddProduct(ToFloats(sums[row][v]), scale, chunk + row * kPanel + v * kLanes);
        }
      }
    }
  }

  static void Multiply(const Tile* tile, int rows, const char* weights, int64_t depth,
                       Prefetcher prefetcher, bool resume, float* chunk) {
    WithConstant<kMostRows>(rows, [&](auto count) {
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
};

constexpr int kNibbleOffset = 8;  // Weights from -8 to 7 are stored from 0 to 15.

// 4 bits, with a scale for each 32 weights of a column. A panel is a run of Blocks.
struct Int4Format : IntegerTiles<kDepthUnit, kNibbleOffset> {
  static constexpr int kSteps = kDepthUnit / kQuad;

  struct Block {
    Bfloat16 scales[kPanel];
    uint8_t nibbles[kSteps / 2][kPanel][kQuad];  // Even steps in the low halves, odd in the high.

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
    constexpr int kPairBytes = 2 * sizeof(Block) / kSteps;  // Two steps share their bytes.
    const int stride = prefetcher.Stride(kPairBytes);
    if (!resume) std::fill_n(chunk, kRows * kPanel, 0.0f);
    for (; depth > 0; depth -= kDepthUnit, ++group, ++block) {
      // With weights this small, a whole group's pairs fit in 16 bits: 8 * 2 * 15 * 127 < 2^15.
      std::conditional_t<kDotsInPairs, Shorts, Ints> sums[kRows][kVectors];
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < kVectors; ++v) Start(sums[row][v], group->corrections[row]);
      }
      UNROLLED for (int step = 0; step < kSteps; ++step) {
        if (step % 2 == 0) prefetcher.Advance<kPairBytes>(stride);
        Ints weights[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = block->Weights(step, v);
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Ints inputs = group->Quad(row, step * kQuad);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            Add(sums[row][v], weights[v], inputs);
            Opaque(sums[row][v]);  // Or the compiler regroups the sums, and runs out of registers.
          }
        }
      }
      Floats scales[kVectors];
      Widen(block->scales, scales);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Floats sum = ToFloats(Total(sums[row][v], group->corrections[row]));
          AddProduct(sum, scales[v] * group->scales[row], chunk + row * kPanel + v * kLanes);
        }
      }
    }
  }

  static void Multiply(const Tile* tile, int rows, const char* weights, int64_t depth,
                       Prefetcher prefetcher, bool resume, float* chunk) {
    WithConstant<kMostRows>(rows, [&](auto count) {
      MultiplyRows<count()>(tile, (const Block*)weights, depth, prefetcher, resume, chunk);
    });
  }

  static void ReadRow(const char* panel, uint64_t k, Floats* weights) {
    const Block& block = ((const Block*)panel)[k / kDepthUnit];
    Widen(block.scales, weights);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Ints stored = block.Weights(k / kQuad % kSteps, v) >> int(k % kQuad * 8) & 0xff;
      weights[v] *= ToFloats(stored - kNibbleOffset);
    }
  }

  static void RequestRow(const char* panel, uint64_t k) {
    const Block& block = ((const Block*)panel)[k / kDepthUnit];
    Request<sizeof block.scales>(block.scales);
    Request<sizeof block.nibbles[0]>(block.nibbles[k / kQuad % kSteps / 2]);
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
  // A group's sums, in 32 bits or in pairs of 16. Only the former have room for the correction.
  static void Start(Ints& sums, int32_t correction) { sums = correction + Ints{}; }
  static void Add(Ints& sums, Ints weights, Ints inputs) { sums = AddDots(sums, weights, inputs); }
  static Ints Total(Ints sums, int32_t) { return sums; }
  static void Start(Shorts& sums, int32_t) { sums = Shorts{}; }
  static void Add(Shorts& sums, Ints weights, Ints inputs) { sums += PairSums(weights, inputs); }
  static Ints Total(Shorts sums, int32_t correction) { return QuadSums(sums) + correction; }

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
    for (int pair = 0; pair < kSteps / 2; ++pair) {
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
