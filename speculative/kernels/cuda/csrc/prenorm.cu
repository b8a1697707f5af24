// linear.cu's RMS norm, done once for all of its blocks: x times the scale in bfloat16, and each
// token's factor. The squares are summed in linear.cu's order, so no bit of its result changes.

#include "common.cuh"

constexpr int PIECE = 128 / BITS;

extern "C" __global__ void prenorm(const __grid_constant__ Buffers buffers) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int token = blockIdx.x;
  float* shares = (float*)shared_memory;
  float* row = shares + 16;
#pragma unroll
  for (int k = 8 * threadIdx.x; k < DEPTH; k += 8 * THREADS) {
    Eight<XType> x;
    Eight<float> scale;
    x.load(buffers.get<XType>(X) + token * DEPTH + k);
    scale.load(buffers.get<float>(NORM) + k);
    auto pair = [&](int i) { return pack(x[2 * i] * scale[2 * i], x[2 * i + 1] * scale[2 * i + 1]); };
    *(uint4*)(buffers.get<bf16>(OUT) + token * DEPTH + k) = {pair(0), pair(1), pair(2), pair(3)};
    for (int i = 0; i < 8; ++i) row[k + i] = x[i];
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  // A lane here stands for one of a token's four lanes in one of linear.cu's warps.
  float squares = 0;
#pragma unroll 8
  for (int k = threadIdx.x * PIECE; k < DEPTH; k += 32 * PIECE)
    for (int i = 0; i < PIECE; ++i) squares = fmaf(row[k + i], row[k + i], squares);
  shares[threadIdx.x / 4] = row_sum(squares);
  __syncwarp();
  float sum = 0;
  for (int w = 0; w < WARPS; ++w) sum += shares[w];
  buffers.get<float>(OUT + 1)[token] = rsqrtf(sum / DEPTH + EPSILON);
}
