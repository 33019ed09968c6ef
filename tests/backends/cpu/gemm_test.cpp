// The matmul drivers and the packing of weights, against plain loops in double.
#include "backends/cpu/kernels/matmul/gemm.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "backends/cpu/kernels/matmul/double_gemm.h"

namespace taper::detail::cpu {
namespace {

TEST(Gemm, MatchesPlainLoopsAtRandomSizes) {
  std::mt19937 random(0);
  const auto values = [&](int64_t count) {
    std::vector<float> v(count);
    for (float& x : v) x = std::uniform_real_distribution<float>(-1, 1)(random);
    return v;
  };
  for (int trial = 0; trial < 150; ++trial) {
    const auto size = [&](int64_t max) {
      return static_cast<int64_t>(1 + random() % (random() % 2 == 0 ? max : 8));
    };
    const int64_t m = size(600);
    const int64_t n = size(200);
    const int64_t k = size(1300);
    const std::vector<float> a = values(m * k);
    const std::vector<float> b = values(k * n);
    const std::vector<float> bias = values(n);
    const std::vector<float> residual = values(m * n);
    const Word* const words = as_words(b.data());
    const StridedMatrix plain = trial % 2 == 0 ? StridedMatrix{words, n, 1} : StridedMatrix{words, 1, k};
    std::vector<Word> panels(k * round_up(n, panel_width(n)));
    const PackedWeight packed = pack_weight(Context(), panels.data(), plain, k, n);
    const RightMatrix right = trial % 3 == 0 ? RightMatrix(plain) : RightMatrix(packed);
    std::vector<float> c(m * n, NAN);
    const auto program = FusedProgram::parse("(x0, x1) {x2 = add(x0, x1); x3 = abs(x2)}");
    const Evaluator evaluator(program);
    const Epilogue epilogue(bias.data(), program, evaluator, std::array{StridedOperand(residual.data(), n)});
    gemm(Context(), {m, n, k}, GemmOperands{{as_words(a.data()), k}, right, c.data(), n, &epilogue});
    for (int64_t i = 0; i < m * n; ++i) {
      double sum = double{bias[i % n]} + residual[i];
      double magnitude = 2;
      for (int64_t j = 0; j < k; ++j) {
        const double term = double{a[i / n * k + j]} * b[j * plain.row_stride + i % n * plain.column_stride];
        sum += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(c[i], std::abs(sum), 0x1p-21 * magnitude) << m << " by " << n << " by " << k;
    }
  }
}

TEST(Gemm, IsExactOnSmallIntegersInFloat64) {
  std::mt19937 random(0);
  const auto size = [&](int64_t max) {
    return static_cast<int64_t>(random() % (random() % 2 == 0 ? max : 9));
  };
  const auto values = [&](int64_t count) {
    std::vector<double> v(count);
    for (double& x : v) x = static_cast<double>(random() % 19) - 9;
    return v;
  };
  for (int trial = 0; trial < 100; ++trial) {
    const int64_t m = size(200);
    const int64_t n = size(300);
    const int64_t k = size(600);
    const std::vector<double> left = values(m * k);
    const std::vector<double> right = values(k * n);
    const std::vector<double> bias = values(n);
    const DoubleMatrix a = trial % 2 == 0 ? DoubleMatrix{left.data(), k, 1} : DoubleMatrix{left.data(), 1, m};
    const DoubleMatrix b =
        trial % 3 == 0 ? DoubleMatrix{right.data(), n, 1} : DoubleMatrix{right.data(), 1, k};
    std::vector<double> c(2 * m * n, NAN);
    gemm(Context(), m, n, k, 2, [&](int64_t item) {
      return DoubleOperands{a, b, c.data() + item * m * n, item == 0 ? nullptr : bias.data()};
    });
    for (int64_t i = 0; i < m * n; ++i) {
      double sum = 0;
      for (int64_t j = 0; j < k; ++j)
        sum += a.data[i / n * a.row_stride + j * a.column_stride] *
               b.data[j * b.row_stride + i % n * b.column_stride];
      ASSERT_EQ(c[i], sum) << m << " by " << n << " by " << k;
      ASSERT_EQ(c[m * n + i], sum + bias[i % n]);
    }
  }
}

TEST(Gemm, PackingFlushesSubnormalWeightsOnlyBesideLargerOnes) {
  const std::vector<float> weight{1e-41F, 2, -1e-41F, NAN, 3, -1e-41F, 1e-37F, 1};
  const int64_t width = panel_width(4);
  std::vector<float> panel(2 * width);
  pack_weight(Context(), as_words(panel.data()), {as_words(weight.data()), 4, 1}, 2, 4);
  EXPECT_EQ(std::vector(panel.begin(), panel.begin() + 3), (std::vector<float>{0, 2, -1e-41F}));
  EXPECT_TRUE(std::isnan(panel[3]));
  EXPECT_EQ(std::vector(&panel[width], &panel[width + 3]), (std::vector<float>{3, 0, 1e-37F}));
}

}  // namespace
}  // namespace taper::detail::cpu
