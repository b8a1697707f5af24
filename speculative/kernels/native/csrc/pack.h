// Turns a matrix into panels when a model is loaded. Each panel is read as floats, then encoded.
#pragma once

#include "formats.h"
#include "pool.h"

namespace speculative {

// A [depth, columns] matrix of float or Bfloat16, with any strides, counted in entries.
template <typename Entry>
struct Strided {
  const Entry* data;
  int64_t depth, columns, depth_stride, column_stride;

  // Fills `to`, which is [depth][kPanel]. Columns past the last are zero.
  void ReadPanel(int64_t panel, float* to) const {
    const int width = std::min<int64_t>(kPanel, columns - panel * kPanel);
    const Entry* const from = data + panel * kPanel * column_stride;
    int64_t k = 0;
    if (width == kPanel && column_stride == 1) {
      for (; k < depth; ++k) CopyRow(from + k * depth_stride, to + k * kPanel);
    } else if (width == kPanel && depth_stride == 1) {
      k = depth / 4 * 4;
      for (int column = 0; column < kPanel; column += 4) {
        TransposeColumns(from + column * column_stride, k, to + column);
      }
    }
    for (; k < depth; ++k) {
      for (int column = 0; column < kPanel; ++column) {
        const Entry* const entry = from + k * depth_stride + column * column_stride;
        to[k * kPanel + column] = column < width ? Read<1>(entry)[0] : 0.0f;
      }
    }
  }

 private:
  static constexpr int kRowsAhead = 16;

  template <int kCount>
  static Vector<float, kCount> Read(const Entry* from) {
    if constexpr (std::is_same_v<Entry, float>) {
      return Load<Vector<float, kCount>>(from);
    } else {
      using Bits = Vector<uint32_t, kCount>;
      const Bits bits = __builtin_convertvector(Load<Vector<Entry, kCount>>(from), Bits);
      return (Vector<float, kCount>)(bits << 16);
    }
  }

  void CopyRow(const Entry* from, float* to) const {
    for (int at = 0; at < kPanel; at += kLanes) {
      __builtin_prefetch(from + at + kRowsAhead * depth_stride);
      Store(to + at, Read<kLanes>(from + at));
    }
  }

  // Four columns that are each contiguous, as in PyTorch's [out, in] matrices.
  void TransposeColumns(const Entry* from, int64_t count, float* to) const {
    using Four = Vector<float, 4>;
    const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
    const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
    for (int64_t k = 0; k < count; k += 4, to += 4 * kPanel) {
      __builtin_prefetch(from + (4 + k / 4 % 4) * column_stride + k);  // The next four columns.
      const Four a = Read<4>(from + k), b = Read<4>(from + column_stride + k);
      const Four c = Read<4>(from + 2 * column_stride + k), d = Read<4>(from + 3 * column_stride + k);
      Store(to, low(low(a, c), low(b, d)));
      Store(to + kPanel, high(low(a, c), low(b, d)));
      Store(to + 2 * kPanel, low(high(a, c), high(b, d)));
      Store(to + 3 * kPanel, high(high(a, c), high(b, d)));
    }
  }
};

// A matrix that is in panels already.
struct Packed {
  const char* panels;
  int64_t depth, columns;
  int bits;

  void ReadPanel(int64_t panel, float* to) const {
    WithFormat(bits, [&](auto format) {
      const char* const from = panels + panel * format.PanelBytes(depth);
      for (int64_t k = 0; k < depth; ++k) format.ReadRow(from, k, (Floats*)to + k * kVectors);
      format.ScaleColumns(from, depth, depth, to);
    });
  }
};

// `count` is a multiple of kLanes. A NaN or an infinity has all the bits of its exponent set.
inline bool AreFinite(const float* values, int64_t count) {
  Words carries = {};
  for (int64_t at = 0; at < count; at += kLanes) {
    carries |= (Load<Words>(values + at) & 0x7f800000u) + 0x00800000u;
  }
  uint32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= carries[lane];
  return !(any >> 31);
}

// Gives whether all the weights were finite, which costs little while a panel is in the cache.
template <typename Source>
bool Pack(const Source& source, int bits, char* panels) {
  const int64_t depth = source.depth, padded = PaddedDepth(depth);
  std::atomic<bool> are_finite{true};
  pool->Run(CeilDiv(source.columns, kPanel), [&](int64_t panel) {
    static thread_local Scratch scratch;
    float* const values = scratch.Get(padded * kPanel);
    source.ReadPanel(panel, values);
    if (!AreFinite(values, depth * kPanel)) are_finite = false;
    std::fill(values + depth * kPanel, values + padded * kPanel, 0.0f);
    WithFormat(bits, [&](auto format) {
      format.Encode((const Floats*)values, depth, panels + panel * format.PanelBytes(depth));
    });
  });
  return are_finite;
}

}  // namespace speculative
