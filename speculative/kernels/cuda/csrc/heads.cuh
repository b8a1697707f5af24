// Rotary positions, for the two kernels that store keys. blockIdx.z is the row of the batch.
#pragma once

#include "common.cuh"

constexpr int HALF = HEAD_SIZE / 2;

// Entries i and i + HALF of a head.
__device__ inline float2 halves(const float* head, int i) { return {head[i], head[i + HALF]}; }

// The same, turned by the token's angle i.
__device__ inline float2 rotated(const Buffers& buffers, const float* head, int token, int i) {
  const float2 pair = halves(head, i);
  if (COS < 0) return pair;
  const int angle = (blockIdx.z * ANGLE_ROWS + token) * HALF + i;
  const float cos = buffers.get<float>(COS)[angle], sin = buffers.get<float>(SIN)[angle];
  return {pair.x * cos - pair.y * sin, pair.y * cos + pair.x * sin};
}

__device__ inline void store_halves(bf16* to, float2 pair) {
  store(to, pair.x);
  store(to + HALF, pair.y);
}
