// Products that skip the zeros of their input. After a trained ReLU, about 98% of a row is zero.
//
// They read the same panels as the other products, and sum in float32 in the same order. So float
// weights give the very same bits, and integer weights meet activations that were never rounded.
#pragma once

#include "tile.h"

namespace speculative {

struct Nonzero {
  uint32_t index;
  float value;
};

struct SparseRow {
  // An entry costs several times as much here, so a fuller row is left to the dense products.
  // Only the row itself decides, or a token's result would depend on its neighbours.
  static int64_t MostEntries(int64_t depth) { return depth / 8; }

  // The entries that Collect may write before it gives up.
  static int64_t Room(int64_t depth) { return MostEntries(depth) + 1; }

  // Gives a null row if it is too full.
  static SparseRow Collect(const float* values, int64_t depth, Nonzero* room) {
    Nonzero* end = room;
    for (uint32_t k = 0; k < depth; ++k) {
      *end = {k, values[k]};
      end += values[k] != 0;  // A branch would be mispredicted at every entry.
      if (end == room + Room(depth)) return {};
    }
    return {room, end};
  }

  explicit operator bool() const { return begin; }

  // sums = row @ panel. It also requests the same weights of the next panel.
  template <typename Format>
  void Multiply(const char* panel, int64_t depth, float* sums) const {
    const char* const next_panel = panel + Format::PanelBytes(depth);
    Floats totals[kVectors] = {}, weights[kVectors];
    for (const Nonzero* entry = begin; entry < end; ++entry) {
      Format::RequestRow(next_panel, entry->index);
      Format::ReadRow(panel, entry->index, weights);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        totals[v] = MultiplyAdd(Splat(entry->value), weights[v], totals[v]);
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) Store(sums + v * kLanes, totals[v]);
  }

  const Nonzero *begin = nullptr, *end = nullptr;
};

}  // namespace speculative
