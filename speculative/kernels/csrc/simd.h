// One vector type and the few operations that differ between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>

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

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <typename Vector = Floats>
inline Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void Store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

inline Floats Splat(float value) { return value - Floats{}; }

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

inline Floats LoadBytes(const int8_t* from) {
#if defined(__AVX512F__)
  Ints wide = (Ints)_mm512_cvtepi8_epi32(Load<__m128i>(from));
#elif defined(__AVX2__)
  Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  Ints wide = __builtin_convertvector(Load<Bytes>(from), Ints);
#endif
  return __builtin_convertvector(wide, Floats);
}

inline Floats Select(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

inline float SumOfLanes(Floats vector) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

// e^x to about one unit in the last place: 2^n e^r, with a Taylor series for |r| <= ln(2) / 2.
// It is exactly 0 below -87 and stays finite above 88.
inline Floats Exp(Floats x) {
  const Ints vanishes = x < Splat(-87.0f);
  x = Select(vanishes, Floats{}, Select(x > Splat(88.0f), Splat(88.0f), x));
  const Floats rounder = Splat(0x1.8p23f);
  const Floats shifted = MultiplyAdd(x, Splat(1.44269504f), rounder);
  const Floats n = shifted - rounder;
  const Floats r = MultiplyAdd(n, Splat(-1.42860682e-6f), MultiplyAdd(n, Splat(-0x1.62e4p-1f), x));
  Floats series = Splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
#pragma GCC unroll 8
  for (float term : kTerms) series = MultiplyAdd(series, r, Splat(term));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return Select(vanishes, Floats{}, series * power);
}

inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace speculative
