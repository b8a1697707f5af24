// Attends to a cache. Given NEW_KEYS, it first rotates and stores the block's keys and values.
//
// A block takes up to 16 rows (a row is a token and a query head) of one key head, and one segment
// of positions. Keys go in chunks of 16 by their position in the sequence, never by their slot, and
// a chunk always belongs to the same warp. So a token's result is the same alone, in a chain, in a
// tree, and at any capacity. merge.cu joins the segments where there are several.
//
// A tree comes in one of two forms. With TREE_MASK it lies in the last TREE_SLOTS slots, which a
// block stages as they are and reorders for each token. With SLOTS it may lie anywhere, as beams
// do: a block then serves one token, and stages that token's ancestors in order.

#include "heads.cuh"

constexpr int SEGMENTS = (CAPACITY + SEGMENT - 1) / SEGMENT;
constexpr int SHARING = HEADS / KEY_HEADS;
constexpr int ALL_ROWS = TOKENS * SHARING;
constexpr int ROWS = ALL_ROWS < TILE ? ALL_ROWS : TILE;
constexpr int PIECES = HEAD_SIZE / 8;  // The 16-byte copies in a key.
constexpr int DISTANCES = 2 * REACH + 1;
constexpr float NO_SCORE = -1e30f;

// Here a head is padded with zeros to SIZE, which is 64, 128 or 256.
struct Shared {
  union {
    // A key, then its value. The eight further entries spread a warp's reads over the banks.
    alignas(16) bf16 slots[STAGED][2 * SIZE + 8];
    float attended[WARPS][ROWS][SIZE + 4];
  };
  alignas(16) bf16 queries[16][SIZE + 32];
  float peak[WARPS][16], total[WARPS][16];
  float bias[BIAS >= 0 ? SHARING : 1][DISTANCES];
  unsigned char slot_of[16][TREE_SLOTS];  // For each row, by position. Both count from tree_start.
  int first_moved;                        // The least position that is not its own slot.
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ __launch_bounds__(THREADS, SIZE > 128 ? 1 : 2)
void attention(const __grid_constant__ Buffers buffers) {
  release_next_kernel();
  Shared& shared = *(Shared*)shared_memory;
  // As an mma numbers them: a group of four lanes holds the rows `group` and `group + 8`.
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
  const int batch = blockIdx.z, key_head = blockIdx.y;
  const int first_row = blockIdx.x / SEGMENTS * TILE;
  const int segment = blockIdx.x % SEGMENTS, start = segment * SEGMENT;
  const size_t offset = size_t(batch * KEY_HEADS + key_head) * CAPACITY * SLOT_WIDTH;
  bf16* keys = buffers.get<bf16>(KEYS) + offset;
  bf16* values = VALUES >= 0 ? buffers.get<bf16>(VALUES) + offset : keys + HEAD_SIZE;
  auto token_of = [&](int row) { return min(first_row + row, ALL_ROWS - 1) / SHARING; };
  auto head_of = [&](int row) { return key_head * SHARING + (first_row + row) % SHARING; };

  const Span span = buffers.get<Span>(SPAN)[batch];
  const int position = span.position;
  const int* positions = buffers.get<int>(TREE_POSITIONS) + batch * CAPACITY;
  auto position_of = [&](int row) {
    const int slot = position + token_of(row);
    return TREE_POSITIONS >= 0 ? positions[min(slot, CAPACITY - 1)] : slot;
  };
  int end = LENGTH >= 0 ? buffers.get<int>(LENGTH)[batch] : position + span.count;
  if (SLOTS >= 0) end = position_of(0) + 1;
  end = token_of(0) < span.count ? min(end, CAPACITY) : 0;  // Unused tokens get zeros.
  // A segment that ends before the window of the tile's first token is empty for all of them.
  if (WINDOW_BEFORE < CAPACITY && TREE_MASK < 0 && start + SEGMENT <= position_of(0) - WINDOW_BEFORE)
    end = 0;
  const int staged_end = min(end, start + STAGED);
  const int tree_start = max(0, position + TOKENS - TREE_SLOTS);

  // The cache, the bias and the tree are read while the previous kernel runs.
  if (HEAD_SIZE < SIZE) {
    for (int i = threadIdx.x; i < sizeof(Shared) / 16; i += THREADS) shared_memory[i] = {};
    __syncthreads();
  }
  const int stored_end = NEW_KEYS >= 0 ? min(staged_end, position) : staged_end;
  for (int i = threadIdx.x; i < (stored_end - start) * 2 * PIECES; i += THREADS) {
    const int place = i / (2 * PIECES), entry = i % PIECES * 8;
    const bool is_value = i / PIECES % 2;
    int slot = start + place;
    if (SLOTS >= 0) slot = buffers.get<int>(SLOTS)[size_t(batch * TOKENS + token_of(0)) * CAPACITY + slot];
    const bf16* from = (is_value ? values : keys) + slot * SLOT_WIDTH + entry;
    copy_async((uint4*)&shared.slots[place][is_value * SIZE + entry], from, true);
  }
  commit_copies();
  for (int i = threadIdx.x; BIAS >= 0 && i < SHARING * DISTANCES; i += THREADS) {
    const float* bias = buffers.get<float>(BIAS) + key_head * SHARING * DISTANCES;
    shared.bias[i / DISTANCES][i % DISTANCES] = bias[i];
  }
  if (TREE_MASK >= 0) {
    for (int i = threadIdx.x; i < ROWS * TREE_SLOTS; i += THREADS)
      shared.slot_of[i / TREE_SLOTS][i % TREE_SLOTS] = i % TREE_SLOTS;
    if (threadIdx.x == 0) shared.first_moved = CAPACITY + 16;
    __syncthreads();
#pragma unroll
    for (int i = threadIdx.x; i < ROWS * TREE_SLOTS; i += THREADS) {
      int row = i / TREE_SLOTS, slot = min(tree_start + i % TREE_SLOTS, CAPACITY - 1);
      int own = positions[slot];
      bool is_seen = buffers.get<bool>(TREE_MASK)[(batch * TOKENS + token_of(row)) * CAPACITY + slot];
      if (!is_seen || slot >= end || own == slot || own < tree_start) continue;
      shared.slot_of[row][own - tree_start] = slot - tree_start;
      atomicMin(&shared.first_moved, own);
    }
  }
  const int own_position[2] = {position_of(group), position_of(group + 8)};
  wait_for_previous_kernel();

  // The queries, and the new keys and values. All loads come before any store, so that they are
  // under way together.
  constexpr int QUERY_TURNS = (ROWS * HALF + THREADS - 1) / THREADS;
  constexpr int NEW_TURNS = NEW_KEYS >= 0 ? (TOKENS * HALF + THREADS - 1) / THREADS : 1;
  float2 query[QUERY_TURNS], new_key[NEW_TURNS], new_value[NEW_TURNS];
#pragma unroll
  for (int turn = 0; turn < QUERY_TURNS; ++turn) {
    int i = turn * THREADS + threadIdx.x, row = i / HALF, token = token_of(row);
    int from = ((batch * TOKENS + token) * HEADS + head_of(row)) * HEAD_SIZE;
    query[turn] = rotated(buffers, buffers.get<float>(QUERIES) + from, token, i % HALF);
  }
#pragma unroll
  for (int turn = 0; turn < NEW_TURNS && NEW_KEYS >= 0; ++turn) {
    int i = turn * THREADS + threadIdx.x, token = i / HALF;
    int from = ((batch * TOKENS + token) * KEY_HEADS + key_head) * HEAD_SIZE;
    if (position + token < start || position + token >= staged_end) continue;
    new_key[turn] = rotated(buffers, buffers.get<float>(NEW_KEYS) + from, token, i % HALF);
    new_value[turn] = halves(buffers.get<float>(NEW_VALUES) + from, i % HALF);
  }
#pragma unroll
  for (int turn = 0; turn < QUERY_TURNS; ++turn) {  // An mma's rows past ROWS may hold anything.
    int i = turn * THREADS + threadIdx.x;
    if (i < ROWS * HALF) store_halves(&shared.queries[i / HALF][i % HALF], query[turn]);
  }
#pragma unroll
  for (int turn = 0; turn < NEW_TURNS && NEW_KEYS >= 0; ++turn) {
    int i = turn * THREADS + threadIdx.x, slot = position + i / HALF;
    if (slot < start || slot >= staged_end) continue;
    store_halves(&shared.slots[slot - start][i % HALF], new_key[turn]);
    store_halves(&shared.slots[slot - start][SIZE + i % HALF], new_value[turn]);
    if (first_row > 0 || slot >= start + SEGMENT) continue;  // One block writes each slot.
    store_halves(keys + slot * SLOT_WIDTH + i % HALF, new_key[turn]);
    store_halves(values + slot * SLOT_WIDTH + i % HALF, new_value[turn]);
  }
  wait_for_copies<0>();
  __syncthreads();

  float attended[SIZE / 8][4] = {}, peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

  // One step of an online softmax, for all rows, or for the rows of `only_row`'s token.
  auto attend_to_chunk = [&](int first, int only_row) {
    auto entry = [&](int key) {
      int slot = first + key;
      if (only_row >= 0 && slot >= tree_start && slot < tree_start + TREE_SLOTS)
        slot = tree_start + shared.slot_of[only_row][slot - tree_start];
      return shared.slots[min(slot, staged_end - 1) - start];
    };
    Eight<bf16> k[2][SIZE / 32], v[4][SIZE / 64];
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) {
      k[i % 2][i / 2].load(entry(i % 2 * 8 + group) + i / 2 * 32 + 8 * lane);
      v[i % 4][i / 4].load(entry(2 * lane + i % 2 + i % 4 / 2 * 8) + SIZE + i / 4 * 64 + 8 * group);
    }

    float scores[2][4] = {};
#pragma unroll
    for (int j = 0; j < SIZE / 32; ++j) {
      Eight<bf16> top, bottom;
      top.load(&shared.queries[group][32 * j + 8 * lane]);
      bottom.load(&shared.queries[group + 8][32 * j + 8 * lane]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        int p = i / 2 * 2;
        mma(scores[i % 2], top.pair(p), bottom.pair(p), top.pair(p + 1), bottom.pair(p + 1),
            k[i % 2][j].pair(p), k[i % 2][j].pair(p + 1));
      }
    }

    u32 weights[2][2] = {};
#pragma unroll
    for (int h = 0; h < (ROWS + 7) / 8; ++h) {
      const int row = group + 8 * h;
      const bool is_served = only_row < 0 || token_of(row) == token_of(only_row);
      float s[4], new_peak = peak[h];
      bool is_visible[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        int key = first + i / 2 * 8 + 2 * lane + i % 2, distance = key - own_position[h];
        is_visible[i] = is_served && key < end && (LENGTH >= 0 || distance <= 0) &&
                        distance >= -WINDOW_BEFORE && distance <= WINDOW_AFTER;
        s[i] = scores[i / 2][2 * h + i % 2] * SCALE;
        if (SOFT_CAP > 0) s[i] = SOFT_CAP * tanhf(s[i] / SOFT_CAP);
        if (BIAS >= 0)
          s[i] += shared.bias[(first_row + row) % SHARING][REACH + max(-REACH, min(distance, REACH))];
        if (is_visible[i]) new_peak = fmaxf(new_peak, s[i]);
      }
      new_peak = row_max(new_peak);
      const float shrink = __expf(peak[h] - new_peak);
#pragma unroll
      for (int i = 0; i < 4; ++i) s[i] = is_visible[i] ? __expf(s[i] - new_peak) : 0;
      peak[h] = new_peak;
      total[h] = total[h] * shrink + ((s[0] + s[1]) + (s[2] + s[3]));
      weights[h][0] = pack(s[0], s[1]);
      weights[h][1] = pack(s[2], s[3]);
#pragma unroll
      for (int j = 0; j < SIZE / 8; ++j) attended[j][2 * h] *= shrink, attended[j][2 * h + 1] *= shrink;
    }

#pragma unroll
    for (int j = 0; j < SIZE / 8; ++j) {
      auto two_keys = [&](int i) {  // The same entry of two neighbouring keys' values.
        const int pair = j % 8 / 2;
        return __byte_perm(v[i][j / 8].pair(pair), v[i + 1][j / 8].pair(pair), j % 2 ? 0x7632 : 0x5410);
      };
      mma(attended[j], weights[0][0], weights[1][0], weights[0][1], weights[1][1], two_keys(0), two_keys(2));
    }
  };

  for (int first = start + 16 * warp; first < min(end, start + SEGMENT); first += 16 * WARPS) {
    if (TREE_MASK < 0 || first + 15 < shared.first_moved) {
      attend_to_chunk(first, -1);
      continue;
    }
    for (int row = 0; row < ROWS; ++row) {  // Here each token has its own ancestors.
      int last = __shfl_sync(~0u, row < 8 ? own_position[0] : own_position[1], row % 8 * 4);
      bool is_new_token = row == 0 || token_of(row) != token_of(row - 1);
      if (is_new_token && first <= last) attend_to_chunk(first, row);
    }
  }

  // The slots' memory now holds each warp's share, and the shares are joined in the warps' order.
  __syncthreads();
#pragma unroll
  for (int h = 0; h < (ROWS + 7) / 8; ++h) {
    const int row = group + 8 * h;
    shared.peak[warp][row] = peak[h];
    shared.total[warp][row] = row_sum(total[h]);
#pragma unroll
    for (int i = 0; i < SIZE / 4; ++i) {
      const int entry = i / 16 * 64 + 8 * (2 * lane + i % 2) + i / 2 % 8;
      if (row < ROWS) shared.attended[warp][row][entry] = attended[i / 2][2 * h + i % 2];
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < ROWS * HEAD_SIZE && first_row + i / HEAD_SIZE < ALL_ROWS; i += THREADS) {
    const int row = i / HEAD_SIZE, entry = i % HEAD_SIZE;
    const int place = (batch * TOKENS + token_of(row)) * HEADS + head_of(row);
    float highest = NO_SCORE, sum = 0, denominator = 0;
    for (int w = 0; w < WARPS; ++w) highest = fmaxf(highest, shared.peak[w][row]);
    for (int w = 0; w < WARPS; ++w) {
      float share = __expf(shared.peak[w][row] - highest);
      sum += share * shared.attended[w][row][entry];
      denominator += share * shared.total[w][row];
    }
    const float y = denominator == 0 ? 0 : sum / denominator;
    if constexpr (IS_MERGED) {  // A part is the segment's result, then the log of its total.
      float* part = buffers.get<float>(OUT) + (size_t(place) * SEGMENTS + segment) * (HEAD_SIZE + 1);
      part[entry] = y;
      if (entry == 0) part[HEAD_SIZE] = denominator == 0 ? NO_SCORE : highest + __logf(denominator);
    } else {
      store(buffers.get<bf16>(OUT) + place * HEAD_SIZE + entry, y);
    }
  }
}
