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

struct Panels {
  const char* data;
  int bits;
};

// A float32 buffer that starts with this NaN holds bfloat16 panels, after a header. So one compiled
// program serves weights that fit in 16 bits and weights that do not. packing.py writes the header.
constexpr uint32_t kNarrowMark = 0x7fc0bf16;
constexpr int kNarrowHeaderBytes = 64;

// The panels in a buffer whose type has `bits`.
inline Panels PanelsIn(const void* buffer, int bits) {
  const char* const data = static_cast<const char*>(buffer);
  const bool is_narrow = bits == 32 && Load<uint32_t>(data) == kNarrowMark;
  return is_narrow ? Panels{data + kNarrowHeaderBytes, 16} : Panels{data, bits};
}

}  // namespace speculative
