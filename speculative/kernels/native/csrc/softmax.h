// Softmax's numerators for one query, whose scores are a row of a tile of floats.
#pragma once

#include <limits>

#include "activation.h"
#include "float_product.h"

namespace speculative {

// The keys from `start` up to `end`.
struct Range {
  int64_t start, end;
};

// Softmax's denominator is sum * e^peak.
struct Denominator {
  float sum, peak;
};

struct Softmax {
  float scale;
  float soft_cap;     // Scores are squeezed into (-soft_cap, soft_cap), unless it is 0.
  const float* bias;  // [2 * reach + 1] by key minus query position, clipped; or null.
  int64_t reach;

  // In place, for `keys`, which start where a panel does. Those that are not `seen` get zeros.
  Denominator Exponentiate(float* scores, Range keys, Range seen, int64_t query) const {
    const float peak = ToLogits(scores, keys, seen, query);
    Floats totals = {};
    for (int64_t panel = keys.start / kPanel; panel * kPanel < keys.end; ++panel) {
      Floats row[kVectors];
      Widen(scores + panel * kChunk, row);
      UNROLLED for (Floats& logit : row) logit -= peak;
      Exp(row);
      UNROLLED for (Floats numerator : row) totals += numerator;
      Narrow(row, scores + panel * kChunk);
    }
    return {Reduce(totals, Plus), peak};
  }

 private:
  // Returns the largest.
  float ToLogits(float* scores, Range keys, Range seen, int64_t query) const {
    Floats peaks = Splat(std::numeric_limits<float>::lowest());
    scores += InTile(keys.start);
    for (int64_t key = keys.start; key < keys.end; key += kPanel, scores += kChunk) {
      Floats row[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = Load(scores + v * kLanes) * scale;
      if (soft_cap) {
        UNROLLED for (Floats& score : row) score = soft_cap * Tanh(score / soft_cap);
      }
      if (bias) AddBias(key - query, row);
      if (key < seen.start || key + kPanel > seen.end) Mask(seen.start - key, seen.end - key, row);
      UNROLLED for (Floats logit : row) peaks = Max(logit, peaks);
      Narrow(row, scores);
    }
    return Reduce(peaks, Max);
  }

  // For a panel of keys, the first of which is `distance` after the query.
  __attribute__((always_inline)) void AddBias(int64_t distance, Floats* row) const {
    const float* const centre = bias + reach;
    Floats terms[kVectors];
    if (distance >= -reach && distance + kPanel <= reach) {
      Widen(centre + distance, terms);
    } else if (distance >= reach || distance + kPanel <= -reach) {
      UNROLLED for (Floats& term : terms) term = Splat(centre[distance < 0 ? -reach : reach]);
    } else {
      float lanes[kPanel];
      for (int i = 0; i < kPanel; ++i) lanes[i] = centre[std::clamp(distance + i, -reach, reach)];
      Widen(lanes, terms);
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) row[v] += terms[v];
  }

  // Leaves only the columns from `start` up to `end` of a panel.
  __attribute__((always_inline)) static void Mask(int32_t start, int32_t end, Floats* row) {
    Ints columns;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) columns[lane] = lane;
    UNROLLED for (int v = 0; v < kVectors; ++v, columns += kLanes) {
      const Floats masked = Splat(-std::numeric_limits<float>::infinity());
      row[v] = columns < start ? masked : columns < end ? row[v] : masked;
    }
  }
};

}  // namespace speculative
