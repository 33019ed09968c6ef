#include "backends/cpu/kernels/matmul/matrix_units.h"

#include <atomic>
#include <bit>
#include <vector>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/platform/host.h"

namespace taper::detail::cpu {
namespace {

// Rows of integers, which the format holds and any order of float32 sums adds exactly. Bytes span their whole
// range, so a wrong signedness shows.
struct IntegerRows {
  IntegerRows(NumberFormat format, int64_t rows, int64_t row_words, uint32_t seed)
      : words(rows * row_words), values(words.size() * values_per_word(format)) {
    const int per_word = values_per_word(format);
    for (size_t i = 0; i < values.size(); ++i) {
      seed = seed * 1664525 + 1013904223;
      values[i] = static_cast<int>(seed >> 24) - (format == NumberFormat::uint8 ? 0 : 128);
      const uint32_t bits = format == NumberFormat::bfloat16
                                ? std::bit_cast<uint32_t>(static_cast<float>(values[i])) >> 16
                                : static_cast<uint8_t>(values[i]);
      Word& word = words[i / per_word];
      word = Word{static_cast<uint32_t>(word) | bits << (i % per_word * (32 / per_word))};
    }
  }

  std::vector<Word> words;
  std::vector<int> values;
};

}  // namespace

bool matches_plain_matmul(const MicroKernel& kernel) {
  const GemmShape shape{.m = kernel.tile.rows + 1, .n = kernel.tile.columns, .k = 2 * kernel.tile.depth + 1};
  const IntegerRows a(kernel.left, shape.m, shape.k, 1);
  const IntegerRows b(kernel.right, shape.n, shape.k, 2);  // It has a row for each column of B.
  const StridedMatrix right{b.words.data(), 1, shape.k, kernel.right};
  // With a zero point of 0, the columns' sums do not count.
  const std::vector<int32_t> zeros(shape.n);
  const float one = 1;
  const QuantizedEpilogue quantized{zeros.data(), &one, zeros.data()};
  Epilogue epilogue;
  if (kernel.left == NumberFormat::uint8) epilogue.quantized = &quantized;
  std::vector<float> c(shape.m * shape.n);
  run_gemm(Context::serial(), plan_gemm(shape, kernel, right), [&](int64_t /*item*/) {
    return GemmOperands{{a.words.data(), shape.k, kernel.left}, right, c.data(), shape.n, &epilogue};
  });

  const int64_t length = shape.k * values_per_word(kernel.left);
  for (int64_t i = 0; i < std::ssize(c); ++i) {
    int sum = 0;
    for (int64_t k = 0; k < length; ++k)
      sum += a.values[i / shape.n * length + k] * b.values[i % shape.n * length + k];
    if (c[i] != static_cast<float>(sum)) return false;
  }
  return true;
}

bool is_verified(const MicroKernel& kernel) {
  enum class Verdict : uint8_t { unknown, right, wrong };
  // Threads that come at the same time each run the check, so none waits, even across a fork().
  static constinit std::atomic<Verdict> verdicts[2]{};
  std::atomic<Verdict>& verdict = verdicts[kernel.left == NumberFormat::bfloat16 ? 1 : 0];
  if (verdict == Verdict::unknown)
    verdict =
        platform::enable_matrix_units() && matches_plain_matmul(kernel) ? Verdict::right : Verdict::wrong;
  return verdict == Verdict::right;
}

const MicroKernel* fastest_micro_kernel(NumberFormat left) {
  const Kernels& simd = kernels();
  for (const MicroKernel& kernel : simd.micro_kernels) {
    if (kernel.is_matrix_unit && kernel.left == left && kernel.runs_on(simd.cpu_features) &&
        is_verified(kernel))
      return &kernel;
  }
  return simd.default_micro_kernel(left);
}

}  // namespace taper::detail::cpu
