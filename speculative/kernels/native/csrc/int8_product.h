// Weights of 8 bits, with a scale for each column.
#pragma once

#include "integer_product.h"

namespace speculative {

// Throughout, v picks one vector of columns, and `values` are theirs, kVectors apart.
struct Int8Block {
  uint8_t bytes[kUnitSteps][kPanel][kQuad];

  Ints Weights(int step, int v) const { return Load<Ints>(bytes[step][v * kLanes]); }

  Ints Factors(int) const { return Ints{}; }
  static Ints Weigh(Dots sums, Ints row, Ints) { return kDotsInPairs ? Total(sums, row) : (Ints)sums; }

  Floats Read(unsigned k, int v) const {
    const Words quads = (Words)Weights(k / kQuad, v) ^ kByteOffset * 0x01010101u;
    return ToFloats((Ints)(quads << (24 - k % kQuad * 8)) >> 24);
  }

  void RequestRow(unsigned k) const { Request<sizeof bytes[0]>(bytes[k / kQuad]); }

  static Floats ColumnScales(const Floats* values, int64_t depth) {
    Floats peaks = Peaks(values, depth);
    if constexpr (kDotsInPairs) peaks *= Excess(values, depth, peaks);
    return peaks / kLargestInt8;
  }

  void Encode(const Floats* values, Floats inverse_scales, int v) {
    for (int step = 0; step < kUnitSteps; ++step) {
      Words quads = {};
      UNROLLED for (int byte = 0; byte < kQuad; ++byte, values += kVectors) {
        quads |= ((Words)(Nearest(*values * inverse_scales) + kByteOffset) & 0xff) << 8 * byte;
      }
      Store(bytes[step][v * kLanes], quads);
    }
  }

 private:
  // For each column: how many times too long its weights are, if `peaks` become 127. At least 1.
  static Floats Excess(const Floats* values, int64_t depth, Floats peaks) {
    const Floats inverse_scales = kLargestInt8 / kLongestWeights / Max(peaks, Splat(kSmallestPeak));
    Floats most = Splat(1);
    for (; depth > 0; depth -= kDepthUnit) {
      Floats squares[2] = {};
      UNROLLED for (int k = 0; k < kDepthUnit; ++k, values += kVectors) {
        const Floats weights = *values * inverse_scales;
        squares[k / 2 % 2] = MultiplyAdd(weights, weights, squares[k / 2 % 2]);
      }
      most = Max(Max(squares[0], squares[1]), most);
    }
    for (int lane = 0; lane < kLanes; ++lane) most[lane] = __builtin_sqrtf(most[lane]);
    return most;
  }
};

using Int8Tiles = std::conditional_t<kDotsInPairs, FactoredTiles, ScaledTiles<kScaledRun, kByteOffset>>;
using Int8Format = IntegerFormat<Int8Block, Int8Tiles>;

}  // namespace speculative
