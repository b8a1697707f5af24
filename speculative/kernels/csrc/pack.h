// Turns a float32 matrix into panels, once, when a model is loaded.
#pragma once

#include <cmath>

#include "pool.h"
#include "tile.h"

namespace speculative {

// A [depth, columns] matrix with any strides, counted in floats.
struct Strided {
  const float* data;
  int64_t depth, columns, depth_stride, column_stride;
  float At(int64_t k, int64_t column) const {
    return data[k * depth_stride + column * column_stride];
  }
};

inline void Narrow(float value, float, int column, float* to) { to[column] = value; }

inline void Narrow(float value, float, int column, uint16_t* to) {
  const int pair = column / (2 * kLanes), half = column / kLanes % 2, lane = column % kLanes;
  to[2 * (pair * kLanes + lane) + half] = Load<uint32_t>(&value) >> 16;
}

inline void Narrow(float value, float inverse_scale, int column, int8_t* to) {
  to[column] = static_cast<int8_t>(std::nearbyint(value * inverse_scale));
}

// `panels` starts as zeros. `scales` gets one entry a column, and is null except for int8.
template <typename Weight>
void Pack(const Strided& matrix, Weight* panels, float* scales) {
  constexpr int64_t kBand = 16;  // One cache line of a transposed source.
  pool->Run(CeilDiv(matrix.columns, kPanel), [&](int64_t panel) {
    const int64_t first = panel * kPanel;
    const int width = std::min<int64_t>(kPanel, matrix.columns - first);
    float inverse_scales[kPanel] = {};
    for (int column = 0; scales && column < width; ++column) {
      float largest = 0;
      for (int64_t k = 0; k < matrix.depth; ++k) {
        largest = std::max(largest, std::fabs(matrix.At(k, first + column)));
      }
      scales[first + column] = largest / 127;
      inverse_scales[column] = largest > 0 ? 127 / largest : 0;
    }
    Weight* const to = panels + first * matrix.depth;
    for (int64_t band = 0; band < matrix.depth; band += kBand) {
      const int64_t end = std::min(band + kBand, matrix.depth);
      for (int column = 0; column < width; ++column) {
        for (int64_t k = band; k < end; ++k) {
          Narrow(matrix.At(k, first + column), inverse_scales[column], column, to + k * kPanel);
        }
      }
    }
  });
}

}  // namespace speculative
