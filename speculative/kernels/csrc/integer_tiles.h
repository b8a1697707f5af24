// The activations' side of a product in integers, whose weights have 8 or 4 bits.
//
// Each row of activations is rounded to int8 by itself, in groups that have a scale each, so that
// an outlier coarsens only its neighbours. A group's sum is exact, and is then added in float32.
#pragma once

#include "dot.h"
#include "float_product.h"

namespace speculative {

// A panel of integers is padded with zeros to a depth that is a multiple of this.
constexpr int kDepthUnit = 32, kUnitSteps = kDepthUnit / kQuad;

inline int64_t PaddedDepth(int64_t depth) { return CeilDiv(depth, kDepthUnit) * kDepthUnit; }

constexpr float kLargestInt8 = 127;
constexpr float kSmallestPeak = 1e-30f;  // Keeps the inverse of a scale finite.

// With kDotsInPairs and 8-bit weights, 16 products are summed in 16 bits. Such a sum is at most the
// product of its two vectors' Euclidean lengths, so each is scaled to be no longer than this.
// Rounding adds up to 2 to a length.
constexpr float kLongestWeights = 208, kLongestInputs = 152;
static_assert((kLongestWeights + 2) * (kLongestInputs + 2) <= INT16_MAX);

// kSize columns of a tile. A tile of integers is a run of these.
template <int kSize>
struct alignas(kCacheLine) Group {
  int8_t values[kTileRows][kSize];
  float scales[kTileRows];
  int32_t corrections[kTileRows];  // These cancel what was added to every stored weight.

  template <int kRows>
  void Start(Dots (&sums)[kRows][kVectors]) const {
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] = (Dots)(corrections[row] + Ints{});
    }
  }

  // sums += the four columns from `column` on @ `weights`.
  template <int kRows>
  __attribute__((always_inline)) void AddStep(int column, const Ints* weights,
                                              Dots (&sums)[kRows][kVectors]) const {
    UNROLLED for (int row = 0; row < kRows; ++row) {
      const Ints inputs = Load<int32_t>(&values[row][column]) + Ints{};
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = AddDots(sums[row][v], weights[v], inputs);
        Opaque(sums[row][v]);  // Or the compiler regroups the sums, and runs out of registers.
      }
    }
  }

  // Rounds `count` activations by the row's scale, for weights stored with kOffset added.
  template <int kOffset>
  void Round(int row, const float* from, int count) {
    const float inverse_scale = 1 / scales[row];
    Ints totals = {};
    UNROLLED for (int at = 0; at < count; at += kLanes) {
      const Ints rounded = Nearest(Load(from + at) * inverse_scale);
      Store(&values[row][at], __builtin_convertvector(rounded, Vector<int8_t>));
      totals += rounded;
    }
    const auto four = -kOffset * ReduceToFour(totals, Plus);
    corrections[row] = DotsLane(four[0] + four[1], four[2] + four[3]);
  }
};

// What the two formats share: how their activations are prepared.
template <int kBits, int kGroupSize, int kOffset>
struct IntegerTiles {
  using Tile = Group<kGroupSize>;

  static int64_t TileLength(int64_t depth) { return CeilDiv(depth, kGroupSize); }

  // How many of `depth` remaining values the next group takes.
  static int GroupLength(int64_t depth) {
    return kGroupSize == kDepthUnit ? kGroupSize : std::min<int64_t>(kGroupSize, PaddedDepth(depth));
  }

  // `values` is padded with zeros to PaddedDepth(depth). Two passes are faster than one, in which
  // each group would wait for its own scale.
  static void SetRow(const float* values, int64_t depth, Tile* tile, int row) {
    for (int64_t at = 0; at < depth; at += kGroupSize) {
      tile[at / kGroupSize].scales[row] = Scale(values + at, GroupLength(depth - at));
    }
    for (int64_t at = 0; at < depth; at += kGroupSize) {
      tile[at / kGroupSize].template Round<kOffset>(row, values + at, GroupLength(depth - at));
    }
  }

 private:
  // The finest step for these activations with which no sum can overflow.
  static float Scale(const float* from, int count) {
    Floats peaks = Splat(kSmallestPeak), squares = Splat(kSmallestPeak);
    UNROLLED for (int at = 0; at < count; at += kLanes) {
      const Floats x = Load(from + at);
      peaks = Max(Abs(x), peaks);
      squares = MultiplyAdd(x, x, squares);
      if constexpr (kDotsInPairs && kOffset == 128) {
        // A pair's sum saturates at 32767, and a stored weight may be 255. So two neighbours
        // together must fit in int8 too.
        const Floats odd_lanes = (Floats)((Vector<uint64_t, kLanes / 2>)x >> 32);
        peaks = Max(Abs(x + odd_lanes), peaks);
      }
    }
    const float scale = Reduce(peaks, Max) * (1 / kLargestInt8);
    if constexpr (!kDotsInPairs || kBits == 4) return scale;
    const auto four = ReduceToFour(squares, Plus);
    const float length = __builtin_sqrtf(Max(four[0] + four[1], four[2] + four[3]));
    return Max(scale, length * (1 / kLongestInputs));
  }
};

inline void AddProduct(Floats a, Floats b, float* total) {
  Store(total, MultiplyAdd(a, b, Load(total)));
}

}  // namespace speculative
