// Rotates and stores keys and values, for passes in which attention.cu cannot. A block takes a token.

#include "heads.cuh"

extern "C" __global__ void write_cache(const __grid_constant__ Buffers buffers) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int batch = blockIdx.z, token = blockIdx.x;
  const Span span = buffers.get<Span>(SPAN)[batch];
  const int slot = span.position + token;
  if (token >= span.count || slot >= CAPACITY) return;
  for (int i = threadIdx.x; i < KEY_HEADS * HALF; i += THREADS) {
    const int head = i / HALF, entry = i % HALF;
    const int from = ((batch * TOKENS + token) * KEY_HEADS + head) * HEAD_SIZE;
    const size_t place = size_t(batch * KEY_HEADS + head) * CAPACITY + slot;
    bf16* key = buffers.get<bf16>(KEYS) + place * 2 * HEAD_SIZE + entry;
    store_halves(key, rotated(buffers, buffers.get<float>(NEW_KEYS) + from, token, entry));
    store_halves(key + HEAD_SIZE, halves(buffers.get<float>(NEW_VALUES) + from, entry));
  }
}
