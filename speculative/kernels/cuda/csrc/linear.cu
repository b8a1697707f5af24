// residual + activation(rms_norm(x) W + bias), with W stored as [out, in].
//
// A block takes 16 ROW_TILES rows of W, whole, and 8 TOKEN_TILES tokens. Its warps take turns along
// the depth. So the order of a sum depends on the depth alone, never on the tiles or the number of
// tokens. Weights stream through a ring in which each thread reads only what it copied.

#include "common.cuh"

constexpr int PIECE = 128 / BITS;  // The weights in a 16-byte copy.
constexpr int EIGHTS = PIECE / 8;
constexpr int STRIDE = 4 * PIECE * WARPS;  // The depth that a block covers in one step.
constexpr int STEPS = (DEPTH + STRIDE - 1) / STRIDE;
constexpr int ROWS = 16 * ROW_TILES;
constexpr int BLOCK_TOKENS = 8 * TOKEN_TILES;
constexpr int COLUMNS = GATED ? ROWS / 2 : ROWS;  // Of the output.
constexpr int OUTPUTS = (BLOCK_TOKENS * COLUMNS + THREADS - 1) / THREADS;  // For each thread.

// A thread's share of x, and of the norm's scale, for one step.
struct Activations {
  Eight<XType> x[TOKEN_TILES][EIGHTS];
  Eight<float> scale[EIGHTS];
};

// Two of a piece's weights, as bfloat16s.
__device__ inline u32 weight_pair(const uint4& piece, int i) {
  const u32 words[] = {piece.x, piece.y, piece.z, piece.w};
  if constexpr (BITS == 16) return words[i];
  // An unsigned byte in the last bits of 2^23 is 2^23 plus that byte.
  u32 bytes = words[i / 2] ^ 0x80808080;
  float low = __uint_as_float(__byte_perm(bytes, 0x4B000000, 0x7650 + i % 2 * 2)) - 8388736.f;
  float high = __uint_as_float(__byte_perm(bytes, 0x4B000000, 0x7651 + i % 2 * 2)) - 8388736.f;
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// The cases are in the order of `Activation` in operands.py.
__device__ inline float activate(float x) {
  switch (ACTIVATION) {
    case 1: return x < 0 ? 0 : x;
    case 2: return 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    case 3: return 0.5f * x * (1 + erff(x * 0.7071067812f));
    case 4: return x / (1 + expf(-x));
    default: return SOFT_CAP > 0 ? SOFT_CAP * tanhf(x / SOFT_CAP) : x;
  }
}

// Whether any of a block's tokens is among the first `count` of its row of the batch.
__device__ inline bool has_used_token(const Buffers& buffers, int first_token) {
  if (COUNT < 0) return true;
  const int end = min(first_token + BLOCK_TOKENS, TOKENS);
  bool is_used = false;
  for (int row = first_token / ROW_TOKENS; row * ROW_TOKENS < end; ++row)
    is_used |= max(first_token - row * ROW_TOKENS, 0) < buffers.get<int>(COUNT)[row];
  return is_used;
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT)
void linear(const __grid_constant__ Buffers buffers) {
  release_next_kernel();
  // As an mma numbers them: a group of four lanes shares a row of W, and a token.
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
  const int first_token = blockIdx.x * BLOCK_TOKENS;
  const int first_k = (4 * warp + lane) * PIECE;
  const bool is_used = has_used_token(buffers, first_token);  // Otherwise its products are zero.

  // Up to three matrices share a launch. Two gated ones share each block.
  int matrix = 0, width = WIDTH0, first_column = blockIdx.y * COLUMNS;
  for (int next = 1; next < 3 && !GATED; ++next) {
    int padded = (width + COLUMNS - 1) / COLUMNS * COLUMNS;
    if (first_column < padded) continue;
    first_column -= padded;
    matrix = next;
    width = next == 1 ? WIDTH1 : WIDTH2;
  }

  const char* rows[2 * ROW_TILES];
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; ++i) {
    int column = min(first_column + (8 * i + group) % COLUMNS, width - 1);
    const char* weights = buffers.get<char>(WEIGHTS + matrix + 8 * i / COLUMNS);
    rows[i] = weights + (size_t(column) * DEPTH + first_k) * BITS / 8;
  }
  auto ring = [&](int step, int i) {
    return shared_memory + (step % STAGES * 2 * ROW_TILES + i) * THREADS + threadIdx.x;
  };
  auto fetch_weights = [&](int step) {
    bool is_inside = step * STRIDE + first_k < DEPTH;
    int offset = is_inside ? step * STRIDE * BITS / 8 : -first_k * BITS / 8;
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i)
      if (step < STEPS && is_used) copy_async(ring(step, i), rows[i] + offset, is_inside);
    commit_copies();
  };
  auto fetch_activations = [&](Activations& to, int step) {
#pragma unroll
    for (int e = 0; e < EIGHTS; ++e) {
      int k = step * STRIDE + first_k + 8 * e;
      if (NORM >= 0) to.scale[e].load(buffers.get<float>(NORM) + k, k < DEPTH);
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; ++t) {
        int token = first_token + 8 * t + group;
        to.x[t][e].load(buffers.get<XType>(X) + token * DEPTH + k, k < DEPTH && token < TOKENS);
      }
    }
  };

  // The first weights are fetched while the previous kernel runs.
#pragma unroll
  for (int step = 0; step < STAGES; ++step) fetch_weights(step);
  if (NORM >= 0 && 32 * threadIdx.x < DEPTH) prefetch(buffers.get<float>(NORM) + 32 * threadIdx.x);
  wait_for_previous_kernel();

  Activations ahead[AHEAD];
#pragma unroll
  for (int step = 0; step < AHEAD; ++step) fetch_activations(ahead[step], step);
  float residual[OUTPUTS] = {};
#pragma unroll
  for (int i = 0; i < OUTPUTS && RESIDUAL >= 0; ++i) {
    int entry = i * THREADS + threadIdx.x;
    int token = first_token + entry / COLUMNS, column = first_column + entry % COLUMNS;
    if (token < TOKENS && column < width)
      residual[i] = buffers.get<float>(RESIDUAL)[token * width + column];
  }

  // Each warp sums its share of the depth.
  float sums[ROW_TILES][TOKEN_TILES][4] = {}, squares[TOKEN_TILES] = {};
  for (int first_step = 0; first_step < STEPS && is_used; first_step += AHEAD) {
#pragma unroll
    for (int a = 0; a < AHEAD; ++a) {
      const int step = first_step + a;
      if (step >= STEPS) break;
      u32 pairs[TOKEN_TILES][PIECE / 2];
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
        for (int i = 0; i < PIECE / 2; ++i) {
          const auto& x = ahead[a].x[t][i / 4];
          if constexpr (NORM >= 0) {  // The norm's divisor is applied after the product.
            const auto& scale = ahead[a].scale[i / 4];
            float low = x[i % 4 * 2], high = x[i % 4 * 2 + 1];
            squares[t] = fmaf(high, high, fmaf(low, low, squares[t]));
            pairs[t][i] = pack(low * scale[i % 4 * 2], high * scale[i % 4 * 2 + 1]);
          } else {
            pairs[t][i] = x.pair(i % 4);
          }
        }
      }
      fetch_activations(ahead[a], step + AHEAD);
      wait_for_copies<STAGES - 1>();
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r) {
        const uint4 top = *ring(step, 2 * r), bottom = *ring(step, 2 * r + 1);
#pragma unroll
        for (int i = 0; i < PIECE / 2; i += 2) {
          u32 a0 = weight_pair(top, i), a1 = weight_pair(bottom, i);
          u32 a2 = weight_pair(top, i + 1), a3 = weight_pair(bottom, i + 1);
#pragma unroll
          for (int t = 0; t < TOKEN_TILES; ++t)
            mma(sums[r][t], a0, a1, a2, a3, pairs[t][i], pairs[t][i + 1]);
        }
      }
      fetch_weights(step + STAGES);
    }
  }

  // The ring's memory now holds each warp's share of the sums. An extra row holds the squares.
  __syncthreads();
  auto& shares = *(float (*)[WARPS][BLOCK_TOKENS][ROWS + 4])shared_memory;
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; ++i)
      shares[warp][8 * t + 2 * lane + i % 2][8 * (i / 2) + group] = sums[i / 4][t][i % 4];
    if (NORM >= 0) shares[warp][8 * t + group][ROWS] = row_sum(squares[t]);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) {
    const int entry = i * THREADS + threadIdx.x, place = entry / COLUMNS;
    const int token = first_token + place, column = first_column + entry % COLUMNS;
    if (place >= BLOCK_TOKENS || token >= TOKENS || column >= width) continue;
    auto total = [&](int row) {
      float sum = 0;
      for (int w = 0; w < WARPS; ++w) sum += shares[w][place][row];
      return sum;
    };
    float factor = NORM >= 0 ? rsqrtf(total(ROWS) / DEPTH + EPSILON) : 1;
    if (FACTOR >= 0) factor = buffers.get<float>(FACTOR)[token];  // From prenorm.cu.
    auto product = [&](int second) {
      float y = total(entry % COLUMNS + second * COLUMNS) * factor;
      if (SCALES >= 0) y *= to_float(buffers.get<bf16>(SCALES + matrix + second)[column]);
      return BIASES >= 0 ? y + buffers.get<float>(BIASES + matrix + second)[column] : y;
    };
    float y = activate(product(0));
    if (GATED) y *= product(1);
    store(buffers.get<OutType>(OUT + matrix) + size_t(token) * width + column, y + residual[i]);
  }
}
