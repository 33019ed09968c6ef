// The group matmul's inner loops, with and without dot product instructions, against a plain matmul.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

namespace taper::detail::cpu {
namespace {

// Each group of the input is bytes times a power of two, and the weight's scales are powers of two. So
// nothing rounds, and the results must be equal. In an `extreme` case all values are the largest, which would
// saturate a careless kernel.
void expect_exact_groups(const Kernels& simd, NumberFormat format, int64_t rows, int64_t columns,
                         int64_t groups, bool is_extreme) {
  std::mt19937 random(rows * 100 + columns);
  const int64_t depth = groups * kInt4Group;
  const int64_t width = round_up(columns, simd.lanes);
  const bool is_int4 = format == NumberFormat::int4;
  const int per_word = values_per_word(format);
  const Int4Levels& levels = int4_levels(true);

  std::vector<float> a(rows * depth);
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    const int level = is_extreme || i % kInt4Group == 5 ? -127 : static_cast<int>(random() % 255) - 127;
    a[i] = std::ldexp(static_cast<float>(level), -static_cast<int>(i / kInt4Group % 2));
  }
  std::vector<uint32_t> words(depth / per_word * width);
  std::vector<uint32_t> scales(ceil_div(groups, 2) * width);
  std::vector<double> b(depth * width);
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t j = 0; j < width; ++j) {
      const uint32_t extreme = is_int4 ? 7 + j % 2 : 127 + j % 2;
      const uint32_t bits = is_extreme ? extreme : random() % (is_int4 ? 16 : 256);
      words[k / per_word * width + j] |= bits << k % per_word * (32 / per_word);
      const int64_t group = k / kInt4Group;
      const float scale = (group + j) % 3 == 0 ? -1 : 1;
      scales[group / 2 * width + j] |= std::bit_cast<uint32_t>(scale) >> (group % 2 == 0 ? 16 : 0);
      b[k * width + j] = is_int4 ? scale * int4_level(levels, bits) : static_cast<int8_t>(bits);
    }
  }

  const int64_t tile_rows = simd.group_tile_rows(rows, width);
  std::vector<InputGroup> input(round_up(rows, tile_rows) * groups);
  for (int64_t row = 0; row < rows; ++row) {
    simd.quantize_groups(&input[row / tile_rows * tile_rows * groups + row % tile_rows], tile_rows,
                         &a[row * depth], nullptr, groups, format);
  }
  std::vector<float> sums(round_up(rows, tile_rows) * simd.max_panel_width);
  std::vector<float> c(rows * columns);
  simd.multiply_groups({.rows = rows,
                        .groups = groups,
                        .a = input.data(),
                        .tile_rows = tile_rows,
                        .b = {format, as_words(words.data()), width, columns, nullptr,
                              is_int4 ? as_words(scales.data()) : nullptr},
                        .levels = &levels,
                        .epilogue = {},
                        .sums = sums.data(),
                        .c = c.data(),
                        .ldc = columns});
  for (int64_t i = 0; i < std::ssize(c); ++i) {
    double expected = 0;
    for (int64_t k = 0; k < depth; ++k) expected += a[i / columns * depth + k] * b[k * width + i % columns];
    ASSERT_EQ(c[i], expected) << rows << " x " << columns << " x " << depth
                              << (is_int4 ? ", int4" : ", int8");
  }
}

TEST(GroupMatmul, IsExactAndNeverSaturates) {
  for (const CpuFeatures& has : {CpuFeatures(), cpu_features(active_isa())}) {
    const Kernels simd = kernels_for(active_isa(), has);
    for (const NumberFormat format : {NumberFormat::int4, NumberFormat::int8}) {
      for (int64_t rows = 1; rows <= 14; ++rows) {
        for (const int64_t columns : {int64_t{3}, simd.max_panel_width - 1, simd.max_panel_width})
          expect_exact_groups(simd, format, rows, columns, 1 + rows % 13 * (rows % 2), rows % 5 == 0);
      }
      expect_exact_groups(simd, format, 12, simd.max_panel_width, 13, false);
    }
  }
}

}  // namespace
}  // namespace taper::detail::cpu
