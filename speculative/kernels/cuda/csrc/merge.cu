// Joins attention's segments, and those of a second cache under the same softmax.
// An empty segment changes no bit, and a lone one comes through unchanged.

#include "common.cuh"

extern "C" __global__ void merge(const __grid_constant__ Buffers buffers) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= ROWS * HEAD_SIZE) return;
  const size_t row = i / HEAD_SIZE;
  // A segment's result, then the log of its total.
  auto part = [&](int s) {
    if (s < SEGMENTS) return buffers.get<float>(PARTS) + (row * SEGMENTS + s) * (HEAD_SIZE + 1);
    const size_t place = row * SOURCE_SEGMENTS + s - SEGMENTS;
    return buffers.get<float>(SOURCE_PARTS) + place * (HEAD_SIZE + 1);
  };
  float highest = part(0)[HEAD_SIZE], sum = 0, denominator = 0;
#pragma unroll 16
  for (int s = 1; s < SEGMENTS + SOURCE_SEGMENTS; ++s) highest = fmaxf(highest, part(s)[HEAD_SIZE]);
#pragma unroll 16
  for (int s = 0; s < SEGMENTS + SOURCE_SEGMENTS; ++s) {
    float share = __expf(part(s)[HEAD_SIZE] - highest);
    sum += share * part(s)[i % HEAD_SIZE];
    denominator += share;
  }
  store(buffers.get<bf16>(OUT) + i, sum / denominator);
}
