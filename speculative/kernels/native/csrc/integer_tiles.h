// The activations' side of a product in integers, whose weights have 8 or 4 bits.
//
// Each row of activations is rounded to int8 by itself, in groups. A few groups make a run, which
// has a scale of its own, so that an outlier coarsens only its neighbours. A run's sum is exact,
// and is then added in float32.
#pragma once

#include "dot.h"
#include "tile.h"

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

// kSize columns of a tile. A tile of integers is a sequence of these.
template <int kSize>
struct Group {
  int8_t values[kTileRows][kSize];
  int32_t corrections[kTileRows];  // These cancel what was added to every stored weight.
  int32_t factors[kTileRows];      // Only in FactoredTiles. As Total takes them, in both halves.
  float scales[kTileRows];         // Only in a run's first group.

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
      AddDots(sums[row], weights, Load<int32_t>(&values[row][column]) + Ints{});
    }
  }

  // Rounds those of `left` activations that belong here, for weights stored with `offset` added.
  void Round(int row, const float* from, int64_t left, float inverse_step, int offset) {
    Ints totals = {};
    UNROLLED for (int at = 0; at < Length(left); at += kLanes) {
      const Ints rounded = Nearest(Load(from + at) * inverse_step);
      Store(&values[row][at], ToBytes(rounded));
      totals += rounded;
    }
    const auto four = -offset * ReduceToFour(totals, Plus);
    corrections[row] = DotsLane(four[0] + four[1], four[2] + four[3]);
  }

  // How many of the `left` remaining columns a group takes, with their padding.
  static int Length(int64_t left) {
    return kSize == kDepthUnit ? kSize : std::min<int64_t>(kSize, PaddedDepth(left));
  }
};

// A longer run would lose precision. With a shorter one, the float32 work between runs would pass
// 6% of a dot-product instruction's.
constexpr int kScaledRun = 128;

// All the activations of a run are rounded by one step, which is its scale.
template <int kGroupSize, int kOffset>
struct ScaledTiles {
  using Tile = Group<kGroupSize>;
  static constexpr int kRunLength = kScaledRun;

  // `values` is padded with zeros to `length`, which is a multiple of kDepthUnit.
  static void SetRun(const float* values, int length, Tile* run, int row) {
    Floats peaks = Splat(kSmallestPeak);
    for (int at = 0; at < length; at += kLanes) peaks = Max(Abs(Load(values + at)), peaks);
    const float step = run->scales[row] = Reduce(peaks, Max) * (1 / kLargestInt8);
    for (int at = 0; at < length; at += kGroupSize) {
      run[at / kGroupSize].Round(row, values + at, length - at, 1 / step, kOffset);
    }
  }
};

// For kDotsInPairs and 8-bit weights, where every group needs a step of its own. That step is the
// run's scale times a whole factor, which costs nothing to apply as the pairs are joined.
struct FactoredTiles {
  using Tile = Group<kDepthUnit>;
  static constexpr int kRunLength = 1024, kRunGroups = kRunLength / kDepthUnit;

  static void SetRun(const float* values, int length, Tile* run, int row) {
    const int groups = length / kDepthUnit;
    float steps[kRunGroups], sum = 0;
    for (int i = 0; i < groups; ++i) sum += steps[i] = FinestStep(values + i * kDepthUnit);
    // The factors, once rounded up, add up to an int16_t. So the run's total fits in an int32_t.
    const float scale = run->scales[row] = sum / (INT16_MAX - 2 * kRunGroups);
    for (int i = 0; i < groups; ++i, values += kDepthUnit) {
      const int factor = 1 + int(Min(steps[i] / scale, INT16_MAX - 1.0f));  // Min takes out a NaN.
      run[i].factors[row] = factor << 16 | factor;
      run[i].Round(row, values, kDepthUnit, 1 / (factor * scale), kByteOffset);
    }
  }

 private:
  // The finest step for a group's activations with which no sum of 16 bits can overflow.
  static float FinestStep(const float* from) {
    Floats peaks = Splat(kSmallestPeak), squares = Splat(kSmallestPeak);
    UNROLLED for (int at = 0; at < kDepthUnit; at += kLanes) {
      const Floats x = Load(from + at);
      peaks = Max(Abs(x), peaks);
      squares = MultiplyAdd(x, x, squares);
      if constexpr (kByteOffset == 128) {
        // A pair's sum saturates at 32767, and a stored weight may be 255. So two neighbours
        // together must fit in int8 too.
        const Floats odd_lanes = (Floats)((Vector<uint64_t, kLanes / 2>)x >> 32);
        peaks = Max(Abs(x + odd_lanes), peaks);
      }
    }
    const auto four = ReduceToFour(squares, Plus);
    const float length = __builtin_sqrtf(Max(four[0] + four[1], four[2] + four[3]));
    return Max(Reduce(peaks, Max) * (1 / kLargestInt8), length * (1 / kLongestInputs));
  }
};

}  // namespace speculative
