// Products in float32, with weights that are stored as float32 or bfloat16.
#pragma once

#include "tile.h"

namespace speculative {

using Bfloat16 = uint16_t;  // The high half of a float's bits.

// A tile of floats is a run of chunks, [chunk][row][column], so that one product's results can be
// the next one's input. This is its size for rows of `width` columns.
inline int64_t TileSize(int64_t width) { return CeilDiv(width, kPanel) * kChunk; }

// Where a column lies, counted from the start of its row in the first chunk.
inline int64_t InTile(uint64_t column) { return column / kPanel * kChunk + column % kPanel; }

inline void CopyIntoTile(const float* row, int64_t width, float* tile_row) {
  for (int64_t at = 0; at < width; at += kPanel) {
    CopyColumns(row + at, width - at, tile_row + InTile(at));
  }
}

// Widen reads one row of a panel into kVectors registers, and Narrow writes one.
inline void Widen(const float* from, Floats* to) {
  UNROLLED for (int v = 0; v < kVectors; ++v) to[v] = Load(from + v * kLanes);
}

inline void Narrow(const Floats* from, float* to) {
  UNROLLED for (int v = 0; v < kVectors; ++v) Store(to + v * kLanes, from[v]);
}

// Each 32-bit word holds one column in its low half, and the one kLanes further in its high half.
inline void Widen(const Bfloat16* from, Floats* to) {
  UNROLLED for (int v = 0; v < kVectors; v += 2) {
    const Words pairs = Load<Words>(from + v * kLanes);
    to[v] = (Floats)(pairs << 16);
    to[v + 1] = (Floats)(pairs & 0xffff0000u);
  }
}

// Rounds to the nearest bfloat16, and a tie to the even one.
template <typename Bits>
inline Bits RoundedBits(Bits bits) {
  return (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u;
}

inline Floats RoundToBfloat16(Floats values) { return (Floats)RoundedBits((Words)values); }

inline void Narrow(const Floats* from, Bfloat16* to) {
  UNROLLED for (int v = 0; v < kVectors; v += 2) {
    const Words low = (Words)RoundToBfloat16(from[v]), high = (Words)RoundToBfloat16(from[v + 1]);
    Store(to + v * kLanes, low >> 16 | high);
  }
}

// The same for single entries: where a column lies in a panel's row, and what is stored there.
template <typename Entry>
inline int PlaceInRow(unsigned column) {
  if constexpr (std::is_same_v<Entry, float>) return column;
  return column / (2 * kLanes) * (2 * kLanes) + column % kLanes * 2 + column / kLanes % 2;
}

template <typename Entry>
inline Entry Narrowed(float value) {
  if constexpr (std::is_same_v<Entry, float>) return value;
  return RoundedBits(Load<uint32_t>(&value)) >> 16;
}

inline float Widened(float entry) { return entry; }

inline float Widened(Bfloat16 entry) {
  const uint32_t bits = uint32_t(entry) << 16;
  return Load<float>(&bits);
}

// One step along the depth: sums += a column of a tile @ a row of a panel.
template <int kRows, typename Weight>
__attribute__((always_inline)) inline void AddStep(const float* column, const Weight* panel_row,
                                                   Floats (&sums)[kRows][kVectors]) {
  Floats weights[kVectors];
  Widen(panel_row, weights);
  UNROLLED for (int row = 0; row < kRows; ++row) {
    const Floats value = Splat(column[row * kPanel]);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = MultiplyAdd(value, weights[v], sums[row][v]);
    }
  }
}

// The weights that one turn of the inner loop reads. With fewer, x86 spends too long on the loop's
// counters and prefetches. With more, clang runs out of NEON's registers.
template <typename Weight>
constexpr int kUnrolledBytes = kLanes > 4 ? 4 * kCacheLine : kPanel * sizeof(Weight);

// chunk = tile @ panel, or if `resume` is set, chunk += tile @ panel.
template <int kRows, typename Weight>
__attribute__((noinline)) void MultiplyFloats(const float* tile, const Weight* panel, int64_t depth,
                                              Prefetcher prefetcher, bool resume, float* chunk) {
  constexpr int kBytes = kUnrolledBytes<Weight>, kSteps = kBytes / (kPanel * sizeof(Weight));
  const int stride = prefetcher.Stride(kBytes);
  Floats sums[kRows][kVectors];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = resume ? Load(chunk + row * kPanel + v * kLanes) : Floats{};
    }
  }
  for (; depth >= kPanel; depth -= kPanel, tile += kChunk) {
    _Pragma("GCC unroll 1") for (const float* x = tile; x < tile + kPanel; x += kSteps) {
      prefetcher.Advance<kBytes>(stride);
      UNROLLED for (int i = 0; i < kSteps; ++i, panel += kPanel) AddStep(x + i, panel, sums);
    }
  }
  for (int i = 0; i < depth; ++i, panel += kPanel) AddStep(tile + i, panel, sums);
  UNROLLED for (int row = 0; row < kRows; ++row) Narrow(sums[row], chunk + row * kPanel);
}

// A format says how a panel is stored and multiplied. This one's panel is [depth][kPanel].
template <typename Weight>
struct FloatFormat {
  using Tile = float;
  static constexpr int kSliceDepth = kSliceBytes / (kPanel * sizeof(Weight));

  static int64_t TileLength(int64_t depth) { return TileSize(depth); }
  static int64_t WeightBytes(int64_t depth) { return depth * kPanel * sizeof(Weight); }
  static int64_t PanelBytes(int64_t depth) { return WeightBytes(depth); }

  static void SetRow(const float* values, int64_t depth, Tile* tile, int row) {
    CopyIntoTile(values, depth, tile + row * kPanel);
  }

  static void Multiply(const Tile* tile, int rows, const char* weights, int64_t depth,
                       Prefetcher prefetcher, bool resume, float* chunk) {
    WithConstant<kTileRows>(rows, [&](auto count) {
      MultiplyFloats<count()>(tile, (const Weight*)weights, depth, prefetcher, resume, chunk);
    });
  }

  static void ScaleColumns(const char*, int64_t, int, float*) {}

  // The weights at depth k, as floats that ScaleColumns has yet to scale.
  static void ReadRow(const char* panel, uint64_t k, Floats* weights) {
    Widen((const Weight*)panel + k * kPanel, weights);
  }

  static void RequestRow(const char* panel, uint64_t k) {
    Request<kPanel * sizeof(Weight)>((const Weight*)panel + k * kPanel);
  }

  // `values` is [depth][kVectors].
  static void Encode(const Floats* values, int64_t depth, char* panel) {
    for (int64_t k = 0; k < depth; ++k) Narrow(values + k * kVectors, (Weight*)panel + k * kPanel);
  }
};

}  // namespace speculative
