// The ways to store a matrix, told apart by the bits of one weight.
#pragma once

#include "float_product.h"
#include "int4_product.h"
#include "int8_product.h"

namespace speculative {

// Calls `action` with the format for 32, 16, 8 or 4 bits.
template <typename Action>
inline auto WithFormat(int bits, const Action& action) {
  switch (bits) {
    case 32: return action(FloatFormat<float>());
    case 16: return action(FloatFormat<Bfloat16>());
    case 8: return action(Int8Format());
    default: return action(Int4Format());
  }
}

inline int64_t PanelBytes(int bits, int64_t depth) {
  return WithFormat(bits, [&](auto format) { return format.PanelBytes(depth); });
}

}  // namespace speculative
