// The SIMD kernels of the active instruction set, against libm and plain loops in double.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "backends/cpu/kernels/matmul/double_gemm.h"
#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/numbers.h"

namespace taper::detail::cpu {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Function {
  PointwiseOp step;
  double (*exact)(double);
  double ulps, absolute;  // The error may be their sum.
};

TEST(Steps, MatchLibmOverFloat32BitPatterns) {
  constexpr double kSubnormal = 0x1p-149;
  const Function functions[] = {
    {PointwiseOp::exp, std::exp, 2, kSubnormal},
    {PointwiseOp::log, std::log, 2, 0},
    {PointwiseOp::log1p, std::log1p, 3, kSubnormal},
    {PointwiseOp::tanh, std::tanh, 3, kSubnormal},
    {PointwiseOp::erf, std::erf, 3, kSubnormal},
    {PointwiseOp::erfc, std::erfc, 4, kSubnormal},
    {PointwiseOp::sin, std::sin, 3, kSubnormal},
    {PointwiseOp::cos, std::cos, 3, 0},
    {PointwiseOp::rsqrt, [](double x) { return 1 / std::sqrt(x); }, 2, 0},
    {PointwiseOp::round, std::nearbyint, 0, 0},
    {PointwiseOp::floor, std::floor, 0, 0},
    {PointwiseOp::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 4, 2e-38},
    {PointwiseOp::silu, [](double x) { return x / (1 + std::exp(-x)); }, 4, 2e-36},
    // PyTorch's own 1 + erf has an absolute error of 1e-7 on the negative side.
    {PointwiseOp::gelu, [](double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }, 3, 1e-7},
    {PointwiseOp::gelu_tanh,
     [](double x) {
       return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
     },
     4, 1e-7},
  };
  std::vector<float> in{0.0F, -0.0F, kInfinity, -kInfinity, kNaN, 88.72F, 88.73F, 200};
  for (uint64_t bits = 0; bits <= 0xFFFFFFFF; bits += 1021)
    in.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  std::vector<float> out(in.size());
  for (const Function& f : functions) {
    pointwise_function(f.step, DType::float32)({out.data(), {in.data()}, std::ssize(in)});
    for (size_t i = 0; i < in.size(); ++i) {
      const double exact = f.exact(in[i]);
      const auto rounded = static_cast<float>(exact);
      const bool ok = std::isnan(rounded)
                          ? std::isnan(out[i])
                          : out[i] == rounded ||
                                std::abs(out[i] - exact) <= f.ulps * 0x1p-23 * std::abs(exact) + f.absolute;
      ASSERT_TRUE(ok) << "step " << static_cast<int>(f.step) << " at " << in[i] << ": " << out[i] << " for "
                      << exact;
    }
  }
}

TEST(Steps, MatchLibmInFloat64) {
  using Wide = long double;
  const std::pair<PointwiseOp, Wide (*)(Wide)> functions[] = {
    {PointwiseOp::exp, std::exp},
    {PointwiseOp::log, std::log},
    {PointwiseOp::log1p, std::log1p},
    {PointwiseOp::tanh, std::tanh},
    {PointwiseOp::sin, std::sin},
    {PointwiseOp::cos, std::cos},
    {PointwiseOp::round, std::nearbyint},
    {PointwiseOp::sigmoid, [](Wide x) { return 1 / (1 + std::exp(-x)); }},
  };
  std::vector<double> in{0.0, -0.0, -1, kInfinity, -kInfinity, kNaN, 709.78, 709.79, -745, 5e-324, -1e-310};
  std::mt19937_64 random(0);
  for (int i = 0; i < 20000; ++i) in.push_back(std::bit_cast<double>(random()));
  for (int i = 0; i < 20000; ++i) in.push_back(i * 33 * std::numbers::pi / 2);
  for (const double limit : {1e-3, 1.0, 30.0, 800.0, 1e6}) {
    for (int i = 0; i < 20000; ++i) in.push_back(std::uniform_real_distribution(-limit, limit)(random));
  }
  std::vector<double> out(in.size());
  for (const auto& [step, function] : functions) {
    pointwise_function(step, DType::float64)({out.data(), {in.data()}, std::ssize(in)});
    for (size_t i = 0; i < in.size(); ++i) {
      const Wide exact = function(in[i]);
      const auto rounded = static_cast<double>(exact);
      const bool is_near =
          out[i] == rounded || std::abs(out[i] - exact) <= 0x3p-52 * std::abs(exact) + 1e-323;
      ASSERT_TRUE(std::isnan(rounded) ? std::isnan(out[i])
                                      : is_near && std::signbit(out[i]) == std::signbit(rounded))
          << name_of(step) << " at " << in[i] << ": " << out[i] << " is off by " << out[i] - exact;
    }
  }
}

TEST(Steps, KeepANaNAtEveryPosition) {
  for (int64_t length = 1; length <= 67; ++length) {
    for (int64_t place = 0; place < length; ++place) {
      std::vector<float> in(length, -1);
      std::vector<float> other(length, 5);
      std::vector<float> out(length + 1, 7);
      in[place] = kNaN;
      const auto only_there = [&] {
        return std::ranges::count_if(out, [](float x) { return std::isnan(x); }) == 1 &&
               std::isnan(out[place]) && out[length] == 7;
      };
      for (const PointwiseOp step : {PointwiseOp::clamp, PointwiseOp::maximum, PointwiseOp::minimum}) {
        pointwise_function(step, DType::float32)({out.data(), {in.data(), other.data()}, length, {{0, 6}}});
        ASSERT_TRUE(only_there());
        if (step == PointwiseOp::clamp) continue;
        pointwise_function(step, DType::float32)({out.data(), {other.data(), in.data()}, length});
        ASSERT_TRUE(only_there());
        ASSERT_TRUE(std::isnan(kernels().reduce(step, in.data(), length)));
      }
      const float one = 1;  // Through a product's fused ReLU.
      Epilogue relu;
      relu.tail = {.clamp = true, .high = kInfinity};
      gemm(Context(), {1, length, 1}, [&](int64_t) {
        return GemmOperands{&one, 1, {in.data(), length + 1, 1}, out.data(), length, &relu};
      });
      ASSERT_TRUE(only_there());
    }
  }
}

TEST(Gemm, MatchesPlainLoopsAtRandomSizes) {
  std::mt19937 random(0);
  const auto values = [&](int64_t count) {
    std::vector<float> v(count);
    for (float& x : v) x = std::uniform_real_distribution<float>(-1, 1)(random);
    return v;
  };
  for (int trial = 0; trial < 150; ++trial) {
    const auto size = [&](int64_t most) {
      return static_cast<int64_t>(1 + random() % (random() % 2 == 0 ? most : 8));
    };
    const int64_t m = size(600);
    const int64_t n = size(200);
    const int64_t k = size(1300);
    const std::vector<float> a = values(m * k);
    const std::vector<float> b = values(k * n);
    const std::vector<float> bias = values(n);
    const std::vector<float> residual = values(m * n);
    const RightMatrix plain = trial % 2 == 0 ? RightMatrix{b.data(), n, 1} : RightMatrix{b.data(), 1, k};
    std::vector<float> panels(k * round_up(n, panel_width(n)));
    pack_weight(Context(), panels.data(), plain, k, n);
    const RightMatrix right = trial % 3 == 0 ? plain : RightMatrix::packed(panels.data(), panel_width(n));
    std::vector<float> c(m * n, kNaN);
    const auto program = FusedProgram::parse("(x0, x1) {x2 = add(x0, x1); x3 = abs(x2)}");
    const Evaluator evaluator(program);
    const Epilogue epilogue(bias.data(), program, evaluator, std::array{StridedOperand(residual.data(), n)});
    gemm(Context(), {m, n, k},
         [&](int64_t) { return GemmOperands{a.data(), k, right, c.data(), n, &epilogue}; });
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
  const auto size = [&](int64_t most) {
    return static_cast<int64_t>(random() % (random() % 2 == 0 ? most : 9));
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
    std::vector<double> c(2 * m * n, kNaN);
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
  const std::vector<float> weight{1e-41F, 2, -1e-41F, kNaN, 3, -1e-41F, 1e-37F, 1};
  const int64_t width = panel_width(4);
  std::vector<float> panel(2 * width);
  pack_weight(Context(), panel.data(), {weight.data(), 4, 1}, 2, 4);
  EXPECT_EQ(std::vector(panel.begin(), panel.begin() + 3), (std::vector<float>{0, 2, -1e-41F}));
  EXPECT_TRUE(std::isnan(panel[3]));
  EXPECT_EQ(std::vector(&panel[width], &panel[width + 3]), (std::vector<float>{3, 0, 1e-37F}));
}

}  // namespace
}  // namespace taper::detail::cpu
