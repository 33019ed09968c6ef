// The paired kernel: its error, the rows and columns that it leaves to the plain kernel, and that neither
// other rows nor the number of threads change a result. The kernel is right on any CPU that has its
// instruction set, so ctest also runs these with TAPER_PAIRED_MATMUL=1.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "backends/cpu/kernels/matmul/double_gemm.h"
#include "backends/cpu/kernels/matmul/gemm.h"
#include "backends/cpu/kernels/matmul/outer_products.h"

namespace taper::detail::cpu {
namespace {

using Floats = std::vector<float>;
using Edit = std::function<void(std::span<float>)>;
constexpr float kInfinite = std::numeric_limits<float>::infinity();

Floats normal_values(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

bool have_same_bits(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(a, b, [](float x, float y) {
    return (std::isnan(x) && std::isnan(y)) || std::bit_cast<uint32_t>(x) == std::bit_cast<uint32_t>(y);
  });
}

// A is [m, k], and the weight is [n, k], as in a linear layer.
struct Linear {
  Linear(int64_t m, int64_t k, int64_t n)
      : m(m), k(k), n(n), a(normal_values(m * k, 1)), weight(normal_values(n * k, 2)) {}

  std::span<float> row(int64_t i) { return std::span(a).subspan(i * k, k); }
  std::span<float> column(int64_t j) { return std::span(weight).subspan(j * k, k); }

  // The weight is balanced where this CPU has the paired kernel.
  Floats multiply(int threads = 1) const {
    const ThreadScope scope(threads);
    const bool balanced = kernels().paired_micro_kernel() != nullptr;
    const PanelLayout layout = weight_layout(NumberFormat::float32, n, balanced);
    std::vector<Word> panels(ceil_div(n, layout.width) * layout.panel_words(k));
    const PackedWeight packed =
        pack_weight(Context(), panels.data(), {as_words(weight.data()), 1, k}, k, n, balanced);
    Floats c(m * n);
    gemm(Context(), {m, n, k}, GemmOperands{{as_words(a.data()), k}, packed, c.data(), n});
    return c;
  }

  // The exact result, the sum of its terms' magnitudes, and the product of the two lengths.
  std::array<double, 3> exact(int64_t i, int64_t j) const {
    std::array<double, 4> sums{};
    for (int64_t p = 0; p < k; ++p) {
      const double x = a[i * k + p];
      const double y = weight[j * k + p];
      sums = {sums[0] + x * y, sums[1] + std::abs(x * y), sums[2] + x * x, sums[3] + y * y};
    }
    return {sums[0], sums[1], std::sqrt(sums[2]) * std::sqrt(sums[3])};
  }

  // Expects what the plain kernel gives: an error that is small beside the terms themselves.
  void expect_plain(const Floats& c, int64_t i, int64_t j, const char* what) const {
    const auto [sum, magnitudes, lengths] = exact(i, j);
    const float got = c[i * n + j];
    if (std::isfinite(sum))
      EXPECT_NEAR(got, sum, 3e-6 * magnitudes) << what << " at " << i << ", " << j << " of " << m;
    else
      EXPECT_TRUE(std::isnan(sum) ? std::isnan(got) : got == sum) << what << " at " << i << ", " << j;
  }

  int64_t m;
  int64_t k;
  int64_t n;
  Floats a;
  Floats weight;
};

Edit scale_by(float factor) {
  return [=](std::span<float> line) {
    for (float& value : line) value *= factor;
  };
}

Edit keep_only(size_t count) {
  return [=](std::span<float> line) { std::ranges::fill(line.subspan(count), 0); };
}

Edit set_one(float value) {
  return [=](std::span<float> line) { line[7] = value; };
}

TEST(PairedKernel, TheErrorIsSmallBesideTheLengths) {
  for (const int64_t k : {5, 47, 48, 49, 96, 101, 500, 1543}) {
    for (const int64_t m : {1, 3, 4, 5, 7, 13}) {
      Linear linear(m, k, 70 + 9 * m);
      // Rows with no negative values, and rows and columns of very different sizes.
      for (float& value : linear.row(0)) value = std::abs(value) + 1;
      for (int64_t i = 1; i < m; ++i) scale_by(std::pow(10.0F, static_cast<float>(i - 7)))(linear.row(i));
      for (int64_t j = 0; j < 16; ++j) scale_by(std::pow(10.0F, static_cast<float>(j - 9)))(linear.column(j));
      const Floats c = linear.multiply();
      for (int64_t i = 0; i < m * linear.n; ++i) {
        const auto [sum, magnitudes, lengths] = linear.exact(i / linear.n, i % linear.n);
        ASSERT_NEAR(c[i], sum, 3e-7 * lengths) << m << " by " << k << " at " << i;
      }
    }
  }
}

TEST(PairedKernel, ExtremeRowsTakeThePlainKernelAndChangeNoOtherRow) {
  const std::pair<const char*, Edit> edits[] = {
    {"zeros", scale_by(0)},        {"huge", scale_by(1e35F)},         {"tiny", scale_by(1e-30F)},
    {"one-hot", keep_only(1)},     {"infinite", set_one(kInfinite)},  {"NaN", set_one(std::nanf(""))},
    {"an outlier", set_one(4e3F)}, {"a huge outlier", set_one(1e30F)}};
  for (const int64_t m : {1, 2, 3, 23}) {
    Linear ordinary(m, 400, 330);
    for (int64_t j = 0; j < ordinary.n; ++j) ordinary.column(j)[7] = j % 2 == 0 ? 0.0F : 1.0F;
    const Floats before = ordinary.multiply();
    for (const auto& [what, edit] : edits) {
      Linear linear = ordinary;
      const auto is_edited = [&](int64_t i) { return i % 7 == 0 || (i > 14 && i < 20); };
      for (int64_t i = 0; i < m; ++i) {
        if (is_edited(i)) edit(linear.row(i));
      }
      const Floats c = linear.multiply();
      for (int64_t i = 0; i < m; ++i) {
        const auto row_of = [&](const Floats& all) { return std::span(all).subspan(i * linear.n, linear.n); };
        EXPECT_TRUE(is_edited(i) || have_same_bits(row_of(c), row_of(before)))
            << what << ", row " << i << " of " << m;
        for (int64_t j = 0; is_edited(i) && j < linear.n; ++j) linear.expect_plain(c, i, j, what);
      }
    }
  }
}

TEST(PairedKernel, ExtremeColumnsTakeThePlainKernel) {
  const std::pair<const char*, Edit> edits[] = {
    {"zeros", scale_by(0)},       {"huge", scale_by(1e35F)},        {"tiny", scale_by(1e-30F)},
    {"one-hot", keep_only(1)},    {"infinite", set_one(kInfinite)}, {"NaN", set_one(std::nanf(""))},
    {"an outlier", set_one(1e5F)}};
  for (const auto& [what, edit] : edits) {
    for (const int64_t m : {1, 11}) {
      Linear linear(m, 400, 130);
      edit(linear.column(69));
      linear.row(0)[7] = 0;
      if (m > 1) scale_by(0)(linear.row(1));
      const Floats c = linear.multiply();
      for (int64_t i = 0; i < m; ++i) linear.expect_plain(c, i, 69, what);
    }
  }
}

TEST(PairedKernel, LargeFeaturesThatMeetSmallWeightsLoseNothing) {
  for (const int64_t large : {12, 40, 200, 390}) {
    for (const float weight_scale : {0.0F, 1e-6F}) {
      Linear linear(9, 400, 100);
      for (int64_t i = 0; i < linear.m; ++i) scale_by(1e6F)(linear.row(i).first(large));
      scale_by(weight_scale)(linear.column(3).first(large));
      const Floats c = linear.multiply();
      for (int64_t i = 0; i < linear.m; ++i) linear.expect_plain(c, i, 3, "features in other units");
    }
  }
}

TEST(PairedKernel, WholeNumbersSumExactly) {
  Linear linear(12, 500, 100);
  for (float& value : linear.a) value = std::round(value * 3000);
  for (float& value : linear.weight) value = std::round(value) + (value < 0 ? -1.0F : 1.0F);
  const Floats c = linear.multiply();
  for (int64_t i = 0; i < std::ssize(c); ++i) ASSERT_EQ(c[i], linear.exact(i / linear.n, i % linear.n)[0]);
}

TEST(PairedKernel, OrdinaryAndRectifiedRowsTakeIt) {
  const MicroKernel* paired = kernels().paired_micro_kernel();
  EXPECT_EQ(paired != nullptr, cpu_features(active_isa()).separate_adders);
  if (!paired) return;
  Linear linear(2, 768, paired->tile.columns);
  for (float& value : linear.row(1)) value = std::max(value - 1, 0.0F);
  Floats panel((kBalancedPanelRows + linear.k) * linear.n);
  paired->right_packer.pack(as_words(panel.data()), linear.n, {as_words(linear.weight.data()), 1, linear.k},
                            linear.k, linear.n);
  std::vector<Word> packed(linear.m * linear.k);
  std::array<BalancedRow<float>, 2> headers{};
  const Segment whole{0, linear.k};
  Strip rows{};
  rows.rows = linear.m;
  rows.a = as_words(linear.a.data());
  rows.lda = linear.k;
  rows.segments = {&whole, 1};
  paired->left_packer.pack({packed.data(), linear.m * kPairedChunk, as_words(headers.data())}, rows);
  for (const BalancedRow<float>& row : headers)
    EXPECT_GE(row.large_values, panel[kLargeValuesNeeded * linear.n]);
}

TEST(PairedKernel, TheNumberOfThreadsChangesNoResult) {
  for (const int64_t m : {1, 2, 33, 300}) {
    Linear linear(m, 300, 1100);
    if (m > 20) set_one(1e9F)(linear.row(20));
    const Floats alone = linear.multiply(1);
    for (const int threads : {2, 3, 7, 16})
      EXPECT_TRUE(have_same_bits(linear.multiply(threads), alone)) << m << " rows, " << threads;
  }
}

TEST(PairedKernel, AWeightsGradientKeepsTheRule) {
  // The sum runs over the 800 tokens, which lie outermost.
  Linear linear(130, 800, 200);
  scale_by(0)(linear.row(3));
  set_one(1e20F)(linear.row(4));
  keep_only(1)(linear.column(5));
  Floats a(linear.a.size());
  Floats b(linear.weight.size());
  kernels().transpose(a.data(), linear.m, linear.a.data(), linear.k, linear.m, linear.k);
  kernels().transpose(b.data(), linear.n, linear.weight.data(), linear.k, linear.n, linear.k);
  const auto multiply = [&](int threads) {
    const ThreadScope scope(threads);
    Floats c(linear.m * linear.n);
    sum_outer_products(Context(),
                       {linear.m, linear.n, linear.k, a.data(), linear.m, b.data(), linear.n, c.data()});
    return c;
  };
  const Floats c = multiply(1);
  for (int64_t i = 0; i < std::ssize(c); ++i)
    linear.expect_plain(c, i / linear.n, i % linear.n, "a gradient");
  for (const int threads : {2, 5, 16}) EXPECT_TRUE(have_same_bits(multiply(threads), c)) << threads;
}

TEST(PairedKernel, Float64KeepsTheRule) {
  Linear linear(213, 301, 139);
  scale_by(0)(linear.row(3));
  set_one(1e20F)(linear.row(4));
  keep_only(1)(linear.column(135));
  // Thirds have all the digits of a float64.
  const auto thirds = [](const Floats& values) {
    std::vector<double> wide(values.begin(), values.end());
    for (double& value : wide) value /= 3;
    return wide;
  };
  const std::vector<double> a = thirds(linear.a);
  const std::vector<double> weight = thirds(linear.weight);
  const auto multiply = [&](int threads) {
    const ThreadScope scope(threads);
    std::vector<double> c(linear.m * linear.n);
    gemm(Context(), linear.m, linear.n, linear.k, 1, [&](int64_t) {
      return DoubleOperands{{a.data(), linear.k, 1}, {weight.data(), 1, linear.k}, c.data()};
    });
    return c;
  };
  const std::vector<double> c = multiply(1);
  for (int64_t i = 0; i < std::ssize(c); ++i) {
    const auto [sum, magnitudes, lengths] = linear.exact(i / linear.n, i % linear.n);
    ASSERT_NEAR(c[i], sum / 9, 4e-15 * magnitudes / 9) << i;
  }
  EXPECT_EQ(multiply(5), c);
}

}  // namespace
}  // namespace taper::detail::cpu
