// What all the kernels share. Each is compiled for one set of sizes, which launch.py writes to
// constants.h: every name in capitals that a kernel uses and does not define.
#pragma once

#include "device.cuh"

struct bf16 { unsigned short bits; };

#include "constants.h"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// A launch's operands, then its results from OUT on. A constant gives each one's index, or is -1
// if it is absent.
struct Buffers {
  void* at[16];
  template <class T> __device__ T* get(int index) const { return (T*)at[index < 0 ? 0 : index]; }
};

// Where a row of the batch has its block of tokens, and how many of those are used.
struct Span { int position, count; };

// These two reduce over the four lanes that share a row of an mma.
__device__ inline float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}
__device__ inline float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

__device__ inline float to_float(float x) { return x; }
__device__ inline float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
__device__ inline void store(float* to, float x) { *to = x; }
__device__ inline void store(bf16* to, float x) { to->bits = pack(x, 0); }

// Eight neighbouring values, read with 16-byte loads.
template <class T> struct Eight {
  u32 words[2 * sizeof(T)];

  __device__ void load(const T* from, bool is_wanted = true) {
    for (int i = 0; i < sizeof(T) / 2; ++i) {
      uint4 v = is_wanted ? ((const uint4*)from)[i] : uint4{};
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
  }
  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
    else return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
  }
  // Values 2i and 2i + 1, as bfloat16s.
  __device__ u32 pair(int i) const {
    if constexpr (sizeof(T) == 4) return pack((*this)[2 * i], (*this)[2 * i + 1]);
    else return words[i];
  }
};
