// The twin of speculative/kernels/cuda/csrc/device.cuh, and of CUDA's own built-ins, for a CPU.
// A kernel that includes this is an ordinary function, which emulator.cc runs on 256 fibers.
#pragma once

#include <math.h>
#include <stddef.h>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using u32 = unsigned;
struct alignas(16) uint4 { u32 x, y, z, w; };
struct float2 { float x, y; };
struct uint3 { u32 x, y, z; };

// emulator.cc has these.
extern uint3 threadIdx, blockIdx;
extern uint4* shared_memory;
void __syncthreads();
u32 shuffle(u32 value, int lane);
void wait_for_previous_kernel();
void copy_async(uint4* to, const void* from, bool is_wanted);
void commit_copies();
void finish_copies(int pending_groups);
void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);

inline void release_next_kernel() {}
inline void prefetch(const void* address) { (void)*(const volatile char*)address; }
template <int PENDING> inline void wait_for_copies() { finish_copies(PENDING); }

inline float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __logf logf

inline void __syncwarp() { shuffle(0, 0); }
inline int __shfl_sync(u32, int x, int lane) { return shuffle(x, lane); }
inline float __shfl_xor_sync(u32, float x, int mask) {
  return __uint_as_float(shuffle(__float_as_uint(x), threadIdx.x % 32 ^ mask));
}
inline void atomicMin(int* address, int x) { *address = min(*address, x); }

// Each of the selector's digits picks one of the eight bytes.
inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= u32(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

// Rounds to the nearest, and a tie to even.
inline u32 pack(float low, float high) {
  auto round = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
}
