// One vector type and the few operations that differ between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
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

// For values that fit. With AVX2, g++ would convert them one by one.
inline Vector<int8_t> ToBytes(Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i halves[2];
  Store(halves, values);
  const __m128i shorts = _mm_packs_epi32(halves[0], halves[1]);
  return (Vector<int8_t>)_mm_packs_epi16(shorts, shorts)[0];
#else
  return __builtin_convertvector(values, Vector<int8_t>);
#endif
}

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

// Holds a vector in a register, and hides its value from the optimiser.
template <typename Value>
inline void Opaque(Value& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

template <typename Item>
inline void Opaque(Item*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// e^x to about one unit in the last place: 2^n e^r, with a Taylor series for |r| <= ln(2) / 2.
// It is exactly 0 from -88 down, and stays finite above 88.
// It works in place, and takes the vectors through each step together, to hide the steps' latency.
template <int kCount>
__attribute__((always_inline)) inline void Exp(Floats (&x)[kCount]) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats powers[kCount], series[kCount], least = Splat(-88.0f), most = Splat(88.0f);
  Opaque(least), Opaque(most);  // With constants, g++ compares and blends where Min would do.
  UNROLLED for (int i = 0; i < kCount; ++i) {
    x[i] = Max(least, Min(most, x[i]));
    const Floats shifted = MultiplyAdd(x[i], Splat(kLog2E), Splat(kRounder + 127));
    const Floats n = shifted - (kRounder + 127);
    x[i] = MultiplyAdd(n, Splat(-kLn2Low), MultiplyAdd(n, Splat(-kLn2High), x[i]));
    powers[i] = (Floats)((Words)shifted << 23);
    series[i] = Splat(1.0f / 5040);
  }
  UNROLLED for (float term : kTerms) {
    UNROLLED for (int i = 0; i < kCount; ++i) Opaque(series[i] = MultiplyAdd(series[i], x[i], Splat(term)));
  }
  UNROLLED for (int i = 0; i < kCount; ++i) x[i] = series[i] * powers[i];
}

inline Floats Exp(Floats x) {
  Floats one[] = {x};
  Exp(one);
  return one[0];
}

// Tells the core that this is a waiting loop.
inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace speculative
