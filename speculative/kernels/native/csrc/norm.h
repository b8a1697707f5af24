// The norm that a product may apply to its input.
#pragma once

#include <cmath>

#include "simd.h"

namespace speculative {

struct Norm {
  const float* scale;  // Null for no norm.
  const float* bias;   // Null for an RMS norm; a layer norm otherwise.
  float epsilon;

  void Apply(const float* row, int64_t size, float* out) const {
    const float mean = bias ? Mean(row, size, [](auto x) { return x; }) : 0.0f;
    const float variance = Mean(row, size, [mean](auto x) { return (x - mean) * (x - mean); });
    const float factor = 1 / std::sqrt(variance + epsilon);
    int64_t k = 0;
    for (; k + kLanes <= size; k += kLanes) {
      const Floats scaled = (Load(row + k) - mean) * factor * Load(scale + k);
      Store(out + k, bias ? scaled + Load(bias + k) : scaled);
    }
    for (; k < size; ++k) out[k] = (row[k] - mean) * factor * scale[k] + (bias ? bias[k] : 0);
  }

 private:
  template <typename Term>
  static float Mean(const float* row, int64_t size, Term term) {
    Floats sums = {};
    int64_t k = 0;
    for (; k + kLanes <= size; k += kLanes) sums += term(Load(row + k));
    float sum = Reduce(sums, Plus);
    for (; k < size; ++k) sum += term(row[k]);
    return sum / size;
  }
};

}  // namespace speculative
