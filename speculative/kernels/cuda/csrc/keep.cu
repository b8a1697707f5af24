// Moves the cache's entries at SLOTS to the span, in place.
//
// One entry's target may be another's source. So a block takes the same few words of every entry of
// one head, and reads them all before it writes any.

#include "common.cuh"

extern "C" __global__ void keep(const __grid_constant__ Buffers buffers) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int batch = blockIdx.z, key_head = blockIdx.y;
  const Span span = buffers.get<Span>(SPAN)[batch];
  const int count = min(min(span.count, ENTRIES), CAPACITY - span.position);
  const size_t head_start = size_t(batch * KEY_HEADS + key_head) * CAPACITY * SLOT_WORDS;
  u32* words = buffers.get<u32>(KEYS) + head_start + blockIdx.x * BLOCK_WORDS;
  u32* moved = (u32*)shared_memory;
  for (int i = threadIdx.x; i < count * BLOCK_WORDS; i += THREADS) {
    const int slot = buffers.get<int>(SLOTS)[batch * ENTRIES + i / BLOCK_WORDS];
    moved[i] = words[max(0, min(slot, CAPACITY - 1)) * SLOT_WORDS + i % BLOCK_WORDS];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count * BLOCK_WORDS; i += THREADS)
    words[(span.position + i / BLOCK_WORDS) * SLOT_WORDS + i % BLOCK_WORDS] = moved[i];
}
