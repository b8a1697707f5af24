// Holds the kernels to plain loops in double precision, where Python cannot run: under an emulator.
// It prints what is wrong, and exits with the number of faults.
#include <cstdio>
#include <random>

#include "attention.h"
#include "linear.h"
#include "pack.h"

namespace speculative {

using Values = std::vector<float>;
int faults = 0;

void Expect(bool holds, const char* what, int number) {
  if (!holds) std::printf("%s (%d)\n", what, number), ++faults;
}

Values Normal(int64_t count) {
  static std::mt19937 generator;
  Values values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// Leaves few nonzeros in every other row.
Values Thinned(Values values, int depth) {
  for (size_t i = 0; i < values.size(); ++i) values[i] *= i / depth % 2 || values[i] > 1.5f;
  return values;
}

double RelativeError(const Values& found, const std::vector<double>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(found[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

constexpr int kRows = 27, kDepth = 1101, kColumns = 45;

// `weights` is [kColumns][kDepth].
Values Product(const Values& x, const Values& weights, int bits, int32_t rows) {
  Scratch memory;
  char* const panels = memory.Get<char>(CeilDiv(kColumns, kPanel) * PanelBytes(bits, kDepth));
  Pack(Strided<float>{weights.data(), kDepth, kColumns, 1, kDepth}, bits, panels);
  Values out(kRows * kColumns);
  const Matrix matrix{panels, bits, kColumns, nullptr, out.data()};
  Linear{x.data(), &rows, 1, kRows, kDepth, {}, {matrix}, Activation::kSilu}.Run();
  return out;
}

void CheckProduct(const Values& x, const Values& weights, int bits, double tolerance) {
  std::vector<double> expected(kRows * kColumns);
  for (int i = 0; i < kRows * kColumns; ++i) {
    double sum = 0;
    for (int k = 0; k < kDepth; ++k) sum += x[i / kColumns * kDepth + k] * weights[i % kColumns * kDepth + k];
    expected[i] = sum / (1 + std::exp(-sum));
  }
  const Values all = Product(x, weights, bits, kRows);
  Expect(RelativeError(all, expected) < tolerance, "a product is wrong", bits);
  for (int rows = 1; rows <= kTileRows + 1; ++rows) {
    const Values few = Product(x, weights, bits, rows);
    Expect(std::equal(&few[0], &few[rows * kColumns], &all[0]), "a row depends on others", bits);
  }
}

template <typename Entry>
void CheckAttention(int size, double tolerance) {
  constexpr int kCapacity = 4 * kPanel;
  const int32_t start = 0, tokens = kCapacity - 3;
  const Values q = Normal(tokens * size), k = Normal(tokens * size), v = Normal(tokens * size);
  std::vector<Entry> keys(kCapacity * size), values(kCapacity * CeilDiv(size, kPanel) * kPanel);
  Values out(q.size());
  const Cache<Entry> cache{keys.data(), values.data(), 1, 1, kCapacity, size};
  cache.Write(k.data(), v.data(), tokens, &start, &tokens);
  Attention<Entry>{cache, q.data(), out.data(), tokens, 1, &start, &tokens, &tokens, true, 0.25f}.Run();
  std::vector<double> expected(q.size());
  for (int query = 0; query < tokens; ++query) {
    double total = 0;
    for (int key = 0; key <= query; ++key) {
      double score = 0;
      for (int d = 0; d < size; ++d) score += 0.25 * q[query * size + d] * k[key * size + d];
      for (int d = 0; d < size; ++d) expected[query * size + d] += std::exp(score) * v[key * size + d];
      total += std::exp(score);
    }
    for (int d = 0; d < size; ++d) expected[query * size + d] /= total;
  }
  Expect(RelativeError(out, expected) < tolerance, "attention is wrong", size);
}

}  // namespace speculative

int main() {
  using namespace speculative;
  pool = new Pool(3);
  const Values x = Normal(kRows * kDepth), weights = Normal(kColumns * kDepth);
  for (auto [bits, tolerance] : {std::pair{32, 1e-5}, {16, 3e-3}, {8, 0.02}, {4, 0.12}}) {
    CheckProduct(x, weights, bits, tolerance);
    CheckProduct(Thinned(x, kDepth), weights, bits, tolerance);
    CheckProduct(Values(x.size(), -1), Values(weights.size(), -1), bits, tolerance);  // No overflow.
  }
  for (int size : {6, 64}) {
    CheckAttention<float>(size, 1e-5);
    CheckAttention<Bfloat16>(size, 0.01);
  }
  return faults;
}
