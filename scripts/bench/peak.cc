// The limits that scripts/bench_kernels.py holds the kernels against. Each function runs on one
// thread, and returns how much work it did.
#include "dot.h"

namespace speculative {

constexpr int kChains = 12;  // Enough independent sums to hide an instruction's latency.
constexpr int64_t kRounds = 1 << 20;

template <typename Value, typename Step>
int64_t Repeat(Step step) {
  Value sums[kChains] = {}, operand = Value{} + 1;
  for (int64_t round = 0; round < kRounds; ++round) {
    UNROLLED for (int i = 0; i < kChains; ++i) {
      Opaque(operand);
      sums[i] = step(sums[i], operand);
    }
  }
  UNROLLED for (int i = 0; i < kChains; ++i) Opaque(sums[i]);
  return kRounds * kChains * kLanes;
}

extern "C" int64_t float_multiply_adds() {
  return Repeat<Floats>([](Floats sum, Floats x) { return MultiplyAdd(x, x, sum); });
}

extern "C" int64_t integer_multiply_adds() {
  return kQuad * Repeat<Dots>([](Dots sum, Dots x) { return AddDots(sum, (Ints)x, (Ints)x); });
}

extern "C" int64_t read_bytes(const char* from, int64_t bytes) {
  Ints all = {};
  for (int64_t at = 0; at < bytes; at += sizeof all) {
    __builtin_prefetch(from + at + 8192);
    all |= Load<Ints>(from + at);
  }
  Opaque(all);
  return bytes;
}

}  // namespace speculative
