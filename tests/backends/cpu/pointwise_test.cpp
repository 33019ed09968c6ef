// The pointwise loops of the active instruction set, against libm.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/numbers.h"

namespace taper::detail::cpu {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Function {
  PointwiseOp op;
  double (*exact)(double);
  // The error may be the sum of these two.
  double ulps;
  double absolute;
};

TEST(PointwiseLoops, MatchLibmOverFloat32BitPatterns) {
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
    pointwise_function(f.op, DType::float32)({out.data(), {in.data()}, std::ssize(in)});
    for (size_t i = 0; i < in.size(); ++i) {
      const double exact = f.exact(in[i]);
      const auto rounded = static_cast<float>(exact);
      const bool ok = std::isnan(rounded)
                          ? std::isnan(out[i])
                          : out[i] == rounded ||
                                std::abs(out[i] - exact) <= f.ulps * 0x1p-23 * std::abs(exact) + f.absolute;
      ASSERT_TRUE(ok) << name_of(f.op) << " at " << in[i] << ": " << out[i] << " for " << exact;
    }
  }
}

TEST(PointwiseLoops, MatchLibmInFloat64) {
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
  for (const auto& [op, function] : functions) {
    pointwise_function(op, DType::float64)({out.data(), {in.data()}, std::ssize(in)});
    for (size_t i = 0; i < in.size(); ++i) {
      const Wide exact = function(in[i]);
      const auto rounded = static_cast<double>(exact);
      const bool is_near =
          out[i] == rounded || std::abs(out[i] - exact) <= 0x3p-52 * std::abs(exact) + 1e-323;
      ASSERT_TRUE(std::isnan(rounded) ? std::isnan(out[i])
                                      : is_near && std::signbit(out[i]) == std::signbit(rounded))
          << name_of(op) << " at " << in[i] << ": " << out[i] << " is off by " << out[i] - exact;
    }
  }
}

TEST(PointwiseLoops, KeepANaNAtEveryPosition) {
  for (int64_t length = 1; length <= 67; ++length) {
    for (int64_t position = 0; position < length; ++position) {
      std::vector<float> in(length, -1);
      std::vector<float> other(length, 5);
      std::vector<float> out(length + 1, 7);
      in[position] = kNaN;
      const auto only_there = [&] {
        return std::ranges::count_if(out, [](float x) { return std::isnan(x); }) == 1 &&
               std::isnan(out[position]) && out[length] == 7;
      };
      for (const PointwiseOp op : {PointwiseOp::clamp, PointwiseOp::maximum, PointwiseOp::minimum}) {
        pointwise_function(op, DType::float32)({out.data(), {in.data(), other.data()}, length, {{0, 6}}});
        ASSERT_TRUE(only_there());
        if (op == PointwiseOp::clamp) continue;
        pointwise_function(op, DType::float32)({out.data(), {other.data(), in.data()}, length});
        ASSERT_TRUE(only_there());
        ASSERT_TRUE(std::isnan(kernels().reduce(op, in.data(), length)));
      }
      const float one = 1;  // The NaN also passes through a matmul and its fused ReLU.
      Epilogue relu;
      relu.tile = {.clamp = true, .high = kInfinity};
      const StridedMatrix row{as_words(in.data()), length + 1, 1};
      gemm(Context(), {1, length, 1}, GemmOperands{{as_words(&one), 1}, row, out.data(), length, &relu});
      ASSERT_TRUE(only_there());
    }
  }
}

}  // namespace
}  // namespace taper::detail::cpu
