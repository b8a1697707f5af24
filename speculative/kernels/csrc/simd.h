// One vector type and the few operations that differ between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace speculative {

// A tile of sums is kTileRows x kVectors registers, with a few left for operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectors = 2, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectors = 2, kTileRows = 6;
#else
constexpr int kLanes = 4, kVectors = 4, kTileRows = 6;
#endif

// Output columns in one panel of a packed matrix.
constexpr int kPanel = kLanes * kVectors;

template <typename Lane, int kCount>
struct VectorOf {
  typedef Lane Type __attribute__((vector_size(kCount * sizeof(Lane))));
};
template <typename Lane, int kCount = kLanes>
using Vector = typename VectorOf<Lane, kCount>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Shorts = Vector<int16_t, 2 * kLanes>;

// Put before a loop of fixed length whose arrays must stay in registers.
#define UNROLLED _Pragma("GCC unroll 16")

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Value = Floats>
inline Value Load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename Value>
inline void Store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats Splat(float value) { return value - Floats{}; }

inline Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }

// Adding this to a float below 2^22 leaves the nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;

inline Ints Nearest(Floats values) { return (Ints)(values + kRounder) - (Ints)Splat(kRounder); }

// Spelt out, so that the compiler cannot fuse in one tile shape and not in another.
inline Floats MultiplyAdd(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

inline Floats Abs(Floats values) { return (Floats)((Words)values & 0x7fffffffu); }

// For vectors and for single numbers.
constexpr auto Max = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto Min = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto Plus = [](auto a, auto b) { return a + b; };

// Combines lanes, half against half, until four are left: lane i has met all those at i mod 4.
template <typename Values, typename Operation>
inline auto ReduceToFour(Values values, Operation combine) {
  using Lane = std::decay_t<decltype(values[0])>;
  constexpr int kHalf = sizeof(Values) / sizeof(Lane) / 2;
  if constexpr (kHalf == 2) {
    return values;
  } else {
    Vector<Lane, kHalf> halves[2];
    Store(halves, values);
    return ReduceToFour(combine(halves[0], halves[1]), combine);
  }
}

// Combines all the lanes of a vector.
template <typename Values, typename Operation>
inline auto Reduce(Values values, Operation combine) {
  const auto four = ReduceToFour(values, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

// e^x to about one unit in the last place: 2^n e^r, with a Taylor series for |r| <= ln(2) / 2.
// It is exactly 0 below -87 and stays finite above 88.
inline Floats Exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  x = Min(Splat(88.0f), x);
  const Floats shifted = MultiplyAdd(x, Splat(kLog2E), Splat(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r = MultiplyAdd(n, Splat(-kLn2Low), MultiplyAdd(n, Splat(-kLn2High), x));
  Floats series = Splat(1.0f / 5040);
  UNROLLED for (float term : kTerms) series = MultiplyAdd(series, r, Splat(term));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

// Holds a vector or a pointer in a register, and hides its value from the optimiser.
template <typename Value>
inline void Opaque(Value& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

inline void Opaque(float*& pointer) { asm volatile("" : "+r"(pointer)); }

// Tells the core that this is a waiting loop.
inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace speculative
