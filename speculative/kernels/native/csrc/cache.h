// Keys and values, kept as panels of float or Bfloat16. Only the filled part of a cache is ever
// used, so the rest may be uninitialised or stale.
#pragma once

#include "float_product.h"
#include "pool.h"

namespace speculative {

template <typename Entry>
struct Cache {
  Entry* keys;    // [batch, heads, capacity / kPanel, head_size, kPanel]
  Entry* values;  // [batch, heads, ceil(head_size / kPanel), capacity, kPanel]
  int64_t batch, heads, capacity, head_size;

  Entry* Keys(int64_t sequence_head, int64_t panel) const {
    return keys + (sequence_head * capacity + panel * kPanel) * head_size;
  }
  Entry* Values(int64_t sequence_head, int64_t panel) const {
    return values + (sequence_head * CeilDiv(head_size, kPanel) + panel) * capacity * kPanel;
  }

  // Writes count[b] rows of [batch, width, heads, head_size] from position[b] on.
  void Write(const float* new_keys, const float* new_values, int64_t width, const int32_t* position,
             const int32_t* count) const {
    pool->Run(batch * heads, [&](int64_t item) {
      const int64_t b = item / heads, head = item % heads;
      for (int64_t i = 0; i < std::min<int64_t>(count[b], width); ++i) {
        const int64_t from = ((b * width + i) * heads + head) * head_size;
        Put(item, position[b] + i, new_keys + from, new_values + from);
      }
    });
  }

  // Moves the entries at the first count[b] of slots[batch, width] to position[b] and on.
  void Keep(const int32_t* slots, int64_t width, const int32_t* position, const int32_t* count) const {
    pool->Run(batch * heads, [&](int64_t item) {
      static thread_local Scratch scratch;  // All are read before any is overwritten.
      const int64_t b = item / heads, used = std::clamp<int64_t>(count[b], 0, width);
      float* const held = scratch.Get(2 * used * head_size);
      for (int64_t i = 0; i < used; ++i) {
        const int64_t slot = std::clamp<int64_t>(slots[b * width + i], 0, capacity - 1);
        Get(item, slot, held + i * head_size, held + (used + i) * head_size);
      }
      for (int64_t i = 0; i < used; ++i) {
        Put(item, position[b] + i, held + i * head_size, held + (used + i) * head_size);
      }
    });
  }

 private:
  Entry* KeyColumn(int64_t item, int64_t slot) const {
    return Keys(item, slot / kPanel) + PlaceInRow<Entry>(slot % kPanel);
  }

  void Put(int64_t item, int64_t slot, const float* key, const float* value) const {
    if (slot < 0 || slot >= capacity) return;
    Entry* const column = KeyColumn(item, slot);
    for (int64_t d = 0; d < head_size; ++d) column[d * kPanel] = Narrowed<Entry>(key[d]);
    for (int64_t d = 0; d < head_size; d += kPanel) {
      Floats row[kVectors] = {};
      CopyColumns(value + d, head_size - d, (float*)row);
      Narrow(row, Values(item, d / kPanel) + slot * kPanel);
    }
  }

  void Get(int64_t item, int64_t slot, float* key, float* value) const {
    const Entry* const column = KeyColumn(item, slot);
    for (int64_t d = 0; d < head_size; ++d) key[d] = Widened(column[d * kPanel]);
    for (int64_t d = 0; d < head_size; d += kPanel) {
      Floats row[kVectors];
      Widen(Values(item, d / kPanel) + slot * kPanel, row);
      CopyColumns((const float*)row, head_size - d, value + d);
    }
  }
};

}  // namespace speculative
