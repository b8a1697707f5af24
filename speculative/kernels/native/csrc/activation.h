// The functions that follow an MLP's first product.
#pragma once

#include <initializer_list>

#include "simd.h"

namespace speculative {

enum class Activation { kNone, kRelu, kGelu, kGeluExact, kSilu };

inline Floats Tanh(Floats v) { return 1.0f - 2.0f / (1.0f + Exp(2.0f * v)); }

// The tanh form, written as a sigmoid.
inline Floats Gelu(Floats v) {
  return v / (1.0f + Exp(-1.5957691216f * (v + 0.044715f * v * v * v)));
}

// v times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
inline Floats GeluExact(Floats v) {
  const Floats z = Abs(v) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  Floats series = {};
  for (float term : {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = (series + term) * t;
  }
  const Floats tail = 0.5f * series * Exp(-z * z);
  return v * (v < 0.0f ? tail : 1.0f - tail);
}

// In place, on `count` values, which fill whole vectors.
inline void Activate(Activation activation, float* values, int count) {
  const auto apply = [=](auto function) {
    for (int at = 0; at < count; at += kLanes) Store(values + at, function(Load(values + at)));
  };
  switch (activation) {
    case Activation::kNone: return;
    case Activation::kRelu: return apply([](Floats v) { return Max(Floats{}, v); });
    case Activation::kGelu: return apply([](Floats v) { return Gelu(v); });
    case Activation::kGeluExact: return apply([](Floats v) { return GeluExact(v); });
    case Activation::kSilu: return apply([](Floats v) { return v / (1.0f + Exp(-v)); });
  }
}

}  // namespace speculative
