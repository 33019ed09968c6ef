// Matmuls of bytes at the ends of their range, and the widening of low-precision weights.
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/numbers.h"

namespace taper::detail::cpu {
namespace {

// It runs the kernel with the CPU's dot product instruction, and the kernel without.
TEST(ByteMatmuls, AreExactAndNeverSaturate) {
  std::mt19937 random(0);
  for (const CpuFeatures& has : {CpuFeatures(), cpu_features(active_isa())}) {
    const Kernels simd = kernels_for(active_isa(), has);
    for (int trial = 0; trial < 60; ++trial) {
      const int64_t rows = 1 + trial % 13;
      const auto columns = static_cast<int64_t>(1 + random() % simd.max_panel_width);
      const int64_t width = round_up(columns, simd.lanes);
      const int64_t words = trial < 2 ? 16 : 1 + trial % 23;
      std::vector<uint32_t> a(rows * words, 0xFFFFFFFF);
      std::vector<uint32_t> b(words * width, trial == 0 ? 0x7F7F7F7F : 0x80808080);
      if (trial >= 2) {
        std::ranges::generate(a, std::ref(random));
        std::ranges::generate(b, std::ref(random));
      }
      const int32_t zero = trial < 2 ? 0 : trial * 4;
      std::vector<int32_t> sums(columns);
      std::vector<float> expected(rows * columns);
      for (int64_t i = 0; i < rows * columns; ++i) {
        int32_t total = 0;
        sums[i % columns] = 0;
        for (int64_t k = 0; k < 4 * words; ++k) {
          const int weight = static_cast<int32_t>(b[k / 4 * width + i % columns] << (24 - k % 4 * 8)) >> 24;
          total += (static_cast<uint8_t>(a[i / columns * words + k / 4] >> k % 4 * 8) - zero) * weight;
          sums[i % columns] += weight;
        }
        expected[i] = static_cast<float>(total);
      }
      const float one = 1;
      const Segment whole{0, words};
      std::vector<float> c(rows * columns);
      simd.default_micro_kernel(NumberFormat::uint8)
          ->multiply({.rows = rows,
                      .columns = columns,
                      .a = as_words(a.data()),
                      .lda = words,
                      .segments = {&whole, 1},
                      .b = as_words(b.data()),
                      .ldb = width,
                      .c = c.data(),
                      .ldc = columns,
                      .quantized = {sums.data(), &one, &zero}});
      ASSERT_EQ(c, expected) << trial;
      ASSERT_TRUE(trial != 0 || c[0] == 2'072'640);
    }
  }
}

TEST(LowPrecisionWeights, WidenEveryFloat16) {
  const int64_t width = kernels().lanes;
  std::vector<uint16_t> bits(65536);
  std::iota(bits.begin(), bits.end(), uint16_t{0});
  std::vector<float> wide(bits.size());
  kernels().widen(wide.data(), {NumberFormat::float16, as_words(bits.data()), width, width, nullptr, nullptr},
                  0, 65536 / width);
  for (int64_t i = 0; i < 65536; ++i) {
    const auto expected = static_cast<float>(std::bit_cast<Float16>(bits[i]));
    const float actual = wide[(i / (2 * width) * 2 + i % 2) * width + i / 2 % width];
    ASSERT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected))) << i;
  }
}

}  // namespace
}  // namespace taper::detail::cpu
