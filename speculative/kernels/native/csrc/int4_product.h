// Weights of 4 bits. Each 32 of a column have a step of their own: its scale times a whole factor.
#pragma once

#include "integer_product.h"

namespace speculative {

constexpr int kNibbleOffset = 8;  // Weights from -8 to 7 are stored from 0 to 15.
constexpr int kLargestFactor = 1 << 14;

// With weights this small, a block's whole sum fits in 16 bits, and a run's total in 32.
static_assert(kDepthUnit * kNibbleOffset * kLargestInt8 <= INT16_MAX);
static_assert(kScaledRun * kNibbleOffset * kLargestInt8 * kLargestFactor <= INT32_MAX);

// Throughout, v picks one vector of columns, and `values` are theirs, kVectors apart.
struct Int4Block {
  int16_t factors[kVectors / 2][kLanes][2];        // Two vectors of columns take turns.
  uint8_t nibbles[kUnitSteps / 2][kPanel][kQuad];  // Even steps in the low halves, odd in the high.

  Ints Weights(int step, int v) const {
    return (Ints)(Load<Words>(nibbles[step / 2][v * kLanes]) >> step % 2 * 4 & 0x0f0f0f0fu);
  }

  Ints Factors(int v) const {
    const Shorts both = Load<Shorts>(factors[v / 2]);
    return v % 2 ? InBothHalves<1>(both) : InBothHalves<0>(both);
  }
  static Ints Weigh(Dots sums, Ints, Ints columns) { return Total(sums, columns); }

  Floats Read(unsigned k, int v) const {
    const Ints stored = Weights(k / kQuad, v) >> int(k % kQuad * 8) & 0xff;
    return ToFloats(Factors(v) >> 16) * ToFloats(stored - kNibbleOffset);
  }

  void RequestRow(unsigned k) const {
    Request<sizeof factors>(factors);
    Request<sizeof nibbles[0]>(nibbles[k / kQuad / 2]);
  }

  static Floats ColumnScales(const Floats* values, int64_t depth) {
    return Peaks(values, depth) / (kNibbleOffset * (kLargestFactor - 0.5f));
  }

  void Encode(const Floats* values, Floats inverse_scales, int v) {
    Floats lowest = {}, highest = {};
    for (int k = 0; k < kDepthUnit; ++k) {
      lowest = Min(values[k * kVectors], lowest);
      highest = Max(values[k * kVectors], highest);
    }
    // The weight farthest from zero becomes -8, so that all 16 values are of use.
    const Floats farthest = Max(-lowest, highest) * inverse_scales;
    const Ints sizes = Max(Nearest(farthest / float(kNibbleOffset) + 0.5f), Ints{} + 1);  // Rounded up.
    const Ints own = -lowest > highest ? sizes : -sizes;
    for (int lane = 0; lane < kLanes; ++lane) factors[v / 2][lane][v % 2] = own[lane];
    const Floats inverse_steps = inverse_scales / ToFloats(own);
    for (int pair = 0; pair < kUnitSteps / 2; ++pair) {
      Words eight = {};
      UNROLLED for (int i = 0; i < 2 * kQuad; ++i, values += kVectors) {
        const Ints rounded = Nearest(Min(*values * inverse_steps, Splat(7.0f)));
        eight |= (Words)(rounded + kNibbleOffset) << (i % kQuad * 8 + i / kQuad * 4);
      }
      Store(nibbles[pair][v * kLanes], eight);
    }
  }
};

using Int4Format = IntegerFormat<Int4Block, ScaledTiles<kDepthUnit, kNibbleOffset>>;

}  // namespace speculative
