// Every instruction that is particular to the hardware. They need compute capability 8.0.
// tests/cuda/device.cuh is this file's twin, on which the same kernels run on a CPU.
#pragma once

using u32 = unsigned;

extern __shared__ uint4 shared_memory[];

// With programmatic dependent launch, a kernel starts while the previous one runs. Until
// `wait_for_previous_kernel` it may write only shared memory, and read only what no kernel of its
// chain writes. Every thread must wait, so that no kernel ends before an earlier one.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Copies 16 bytes to shared memory in the background, or writes zeros.
__device__ inline void copy_async(uint4* to, const void* from, bool is_wanted) {
  const u32 address = __cvta_generic_to_shared(to), bytes = is_wanted ? 16 : 0;
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"(address), "l"(from), "r"(bytes) : "memory");
}
// Closes a group of copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but this thread's latest PENDING groups.
template <int PENDING> __device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// c[16, 8] += a[16, 16] b[16, 8], over a warp. An entry of c depends on its own row of a and column
// of b alone, which is what makes a token's result independent of its neighbours.
__device__ inline void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Two floats, rounded to a pair of bfloat16s.
__device__ inline u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
