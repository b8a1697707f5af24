// Cuts each row of x into PARTS results. Given COUNT, it takes only the last used token of each row
// of the batch. XLA could do either, but would break the chain.

#include "common.cuh"

extern "C" __global__ void copy_rows(const __grid_constant__ Buffers buffers) {
  release_next_kernel();
  wait_for_previous_kernel();
  const size_t row = blockIdx.x;
  size_t from = row;
  if (COUNT >= 0) from = row * TOKENS + max(0, min(buffers.get<int>(COUNT)[row], TOKENS) - 1);
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const float* x = buffers.get<float>(X) + (from * PARTS + part) * WIDTH;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) buffers.get<float>(OUT + part)[row * WIDTH + i] = x[i];
  }
}
