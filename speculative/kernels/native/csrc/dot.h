// The dot product of four bytes in each 32-bit lane, for every instruction set.
#pragma once

#include <utility>

#include "simd.h"

namespace speculative {

constexpr int kQuad = 4;  // Bytes in a lane.

// x86 multiplies unsigned by signed bytes, so there an 8-bit weight is stored with 128 added.
#if defined(__AVX2__)
constexpr int kByteOffset = 128;
#else
constexpr int kByteOffset = 0;
#endif

// Without an instruction of its own, a dot product stops half way: neighbouring products are added
// in 16 bits, and those sums run on until Total joins them. They may wrap round meanwhile, but must
// end within the range of an int16_t.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kDotsInPairs = false;
using Dots = Ints;
#else
constexpr bool kDotsInPairs = true;
using Dots = Vector<uint16_t, 2 * kLanes>;
#endif

inline Dots AddDots(Dots sums, Ints weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  return (Dots)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVXVNNI__)
  return (Dots)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Dots)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(__AVX512BW__)
  return sums + (Dots)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
  return sums + (Dots)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
#else
  const Shorts w = (Shorts)weights, x = (Shorts)inputs;
  return sums + (Dots)((w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8));
#endif
}

// The same for a row of a tile. Without Opaque, the compiler regroups the sums and spills them.
__attribute__((always_inline)) inline void AddDots(Dots* sums, const Ints* weights, Ints inputs) {
  Dots products[kVectors];
  if constexpr (kDotsInPairs && kVectors == 2) {
    // Multiplying twice and then adding twice keeps a core's two multipliers busier.
    UNROLLED for (int v = 0; v < kVectors; ++v) Opaque(products[v] = AddDots(Dots{}, weights[v], inputs));
    UNROLLED for (int v = 0; v < kVectors; ++v) Opaque(sums[v] += products[v]);
  } else {
    UNROLLED for (int v = 0; v < kVectors; ++v) Opaque(sums[v] = AddDots(sums[v], weights[v], inputs));
  }
}

// Each lane's sum, times a factor that both halves of its lane in `factors` hold. A sum that is
// not in pairs must fit in an int16_t too.
inline Ints Total(Dots sums, Ints factors) {
#if defined(__x86_64__)
  if constexpr (!kDotsInPairs) factors &= 0xffff;
#endif
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)sums, (__m512i)factors);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)sums, (__m256i)factors);
#elif defined(__x86_64__)
  return (Ints)_mm_madd_epi16((__m128i)sums, (__m128i)factors);
#else
  const Ints lanes = (Ints)sums;
  return (kDotsInPairs ? (lanes << 16 >> 16) + (lanes >> 16) : lanes) * (factors >> 16);
#endif
}

// Copies the low (0) or the high (1) half of each lane over the other.
template <int kHalf, size_t... kAt>
inline Ints InBothHalves(Shorts halves, std::index_sequence<kAt...>) {
  return (Ints)Shorts{halves[kAt / 2 * 2 + kHalf]...};
}

template <int kHalf>
inline Ints InBothHalves(Shorts halves) {
  return InBothHalves<kHalf>(halves, std::make_index_sequence<2 * kLanes>());
}

// What a lane of Dots holds when its first two bytes have added up to `low`, and the others to `high`.
inline int32_t DotsLane(int32_t low, int32_t high) {
  return kDotsInPairs ? uint16_t(low) | uint32_t(high) << 16 : low + high;
}

}  // namespace speculative
