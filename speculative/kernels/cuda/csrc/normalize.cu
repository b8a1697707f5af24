// residual + norm(x): an RMS norm, or with a bias a layer norm.
//
// ROW_WARPS warps take a row. Their number follows from the depth, and so does the order of a sum.

#include "common.cuh"

constexpr int ROW_THREADS = 32 * ROW_WARPS;
constexpr int ENTRIES = (DEPTH + ROW_THREADS - 1) / ROW_THREADS;  // For each thread.

// The mean over a row, from each of its threads' sums. Each call needs `shares` of its own.
__device__ inline float row_mean(float sum, float* shares) {
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (ROW_WARPS == 1) return sum / DEPTH;
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = sum;
  __syncthreads();
  float total = 0;
  for (int w = 0; w < ROW_WARPS; ++w) total += shares[w];
  return total / DEPTH;
}

extern "C" __global__ void normalize(const __grid_constant__ Buffers buffers) {
  static_assert(ROW_WARPS == 1 || ROW_WARPS == WARPS);
  release_next_kernel();
  wait_for_previous_kernel();
  const int row = (blockIdx.x * THREADS + threadIdx.x) / ROW_THREADS;
  if (row >= ROWS) return;
  const size_t start = size_t(row) * DEPTH;
  const int first = threadIdx.x % ROW_THREADS;
  float* shares = (float*)shared_memory;

  float x[ENTRIES], sum = 0;
#pragma unroll
  for (int i = 0; i < ENTRIES; ++i) {
    const int k = first + i * ROW_THREADS;
    x[i] = k < DEPTH ? buffers.get<float>(X)[start + k] : 0;
    sum += x[i];
  }
  const float mean = BIAS >= 0 ? row_mean(sum, shares) : 0;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < ENTRIES; ++i) {
    x[i] -= mean;
    if (first + i * ROW_THREADS < DEPTH) squares = fmaf(x[i], x[i], squares);
  }
  const float factor = rsqrtf(row_mean(squares, shares + WARPS) + EPSILON);
#pragma unroll
  for (int i = 0; i < ENTRIES; ++i) {
    const int k = first + i * ROW_THREADS;
    if (k >= DEPTH) continue;
    float y = x[i] * factor * buffers.get<float>(SCALE)[k];
    if (BIAS >= 0) y += buffers.get<float>(BIAS)[k];
    if (RESIDUAL >= 0) y += buffers.get<float>(RESIDUAL)[start + k];
    buffers.get<float>(OUT)[start + k] = y;
  }
}
