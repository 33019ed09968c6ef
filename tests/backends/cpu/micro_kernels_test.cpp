// Every row of the table of micro-kernels, run through the driver, against a plain matmul. The operands are
// small integers, which every format holds and sums exactly, so the results must be equal in any order of
// sums.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "backends/cpu/kernels/matmul/matrix_units.h"
#include "support/amx_stand_in.h"

namespace taper::detail::cpu {
namespace {

// Random words of one format, with the values that they hold.
struct RandomWords {
  RandomWords(NumberFormat format, int64_t count, std::mt19937& random)
      : per_word(values_per_word(format)), words(count), values(count * per_word) {
    const int bits = 32 / per_word;
    const bool is_integer = format == NumberFormat::uint8 || format == NumberFormat::int8;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<int>(random() % 16) - (format == NumberFormat::uint8 ? 0 : 8);
      const uint32_t encoded = is_integer
                                   ? static_cast<uint8_t>(values[i])
                                   : std::bit_cast<uint32_t>(static_cast<float>(values[i])) >> (32 - bits);
      Word& word = words[i / per_word];
      word = Word{static_cast<uint32_t>(word) | encoded << (i % per_word * bits)};
    }
  }

  int per_word;
  std::vector<Word> words;
  std::vector<int> values;
};

enum class RightSide : uint8_t { row_major, column_major, packed };

struct MatmulCase {
  int64_t m;
  int64_t n;
  std::vector<int64_t>
      segment_lengths;  // With several, A is read through offsets, as a convolution reads it.
  RightSide right;
  int64_t batch = 1;
};

// Computes clamp(A * B + bias + residual) with `kernel`. Each item of the batch writes its own columns of C.
void expect_plain_result(const MicroKernel& kernel, const MatmulCase& c, std::mt19937& random) {
  constexpr float kLimit = 900;
  constexpr float kUntouched = 12345;
  std::vector<Segment> segments;
  std::vector<int64_t> offset_of_k;
  int64_t lda = 0;
  for (const int64_t length : c.segment_lengths) {
    segments.push_back({lda, length});
    for (int64_t i = 0; i < length; ++i) offset_of_k.push_back(lda + i);
    lda += length + 1;
  }
  const int64_t k = std::ssize(offset_of_k);
  const bool is_gathered = segments.size() > 1;
  std::vector<int64_t> row_offsets(c.m);
  for (int64_t row = 0; row < c.m; ++row) row_offsets[row] = (is_gathered ? c.m - 1 - row : row) * lda;
  GemmShape shape{c.m, c.n, k, c.batch};
  if (is_gathered) {
    shape.row_offsets = row_offsets.data();
    shape.segments = segments;
  }

  const RandomWords a(kernel.left, c.batch * c.m * lda, random);
  const RandomWords b(kernel.right, c.batch * k * c.n, random);
  const int64_t row_stride = c.right == RightSide::row_major ? c.n : 1;
  const int64_t column_stride = c.right == RightSide::row_major ? 1 : k;
  const PanelLayout layout = panel_layout(kernel, c.n);
  const int64_t packed_words = ceil_div(c.n, layout.width) * layout.panel_words(k);
  std::vector<Word> panels(c.batch * packed_words);
  std::vector<RightMatrix> rights;
  for (int64_t item = 0; item < c.batch; ++item) {
    const StridedMatrix strided{b.words.data() + item * k * c.n, row_stride, column_stride, kernel.right};
    if (c.right == RightSide::packed)
      rights.emplace_back(pack_for_kernel(Context(), &panels[item * packed_words], kernel, strided, k, c.n));
    else
      rights.emplace_back(strided);
  }

  const int64_t columns = c.batch * c.n;
  const int64_t ldc = columns + 1;
  const RandomWords bias(NumberFormat::float32, columns, random);
  const RandomWords residual(NumberFormat::float32, c.m * ldc, random);
  const int32_t zero = kernel.left == NumberFormat::uint8 ? 7 : 0;
  std::vector<float> expected(c.m * ldc, kUntouched);
  std::vector<int32_t> column_sums(columns);
  for (int64_t row = 0; row < c.m; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t item = column / c.n;
      int sum = bias.values[column] + residual.values[row * ldc + column];
      column_sums[column] = 0;
      for (int64_t i = 0; i < k; ++i) {
        const int* left = &a.values[(item * c.m * lda + row_offsets[row] + offset_of_k[i]) * a.per_word];
        const int* right =
            &b.values[(item * k * c.n + i * row_stride + column % c.n * column_stride) * b.per_word];
        for (int j = 0; j < a.per_word; ++j) {
          sum += (left[j] - zero) * right[j];
          column_sums[column] += right[j];
        }
      }
      expected[row * ldc + column] = std::clamp(static_cast<float>(sum), -kLimit, kLimit);
    }
  }

  const float one = 1;
  const QuantizedEpilogue quantized{column_sums.data(), &one, &zero};
  Epilogue epilogue;
  epilogue.tile = {.bias = reinterpret_cast<const float*>(bias.words.data()),
                   .residual = reinterpret_cast<const float*>(residual.words.data()),
                   .residual_stride = ldc,
                   .clamp = true,
                   .low = -kLimit,
                   .high = kLimit};
  if (kernel.left == NumberFormat::uint8) epilogue.quantized = &quantized;
  std::vector<float> actual(c.m * ldc, kUntouched);
  run_gemm(Context(), plan_gemm(shape, kernel, rights[0]), [&](int64_t item) {
    return GemmOperands{.a = {a.words.data() + item * c.m * lda, lda, kernel.left},
                        .b = rights[item],
                        .c = actual.data() + item * c.n,
                        .ldc = ldc,
                        .epilogue = &epilogue,
                        .first_column = item * c.n};
  });
  EXPECT_TRUE(actual == expected) << kernel.name << ": " << c.batch << " of " << c.m << " by " << c.n
                                  << " by " << k << " in " << segments.size() << " segments, right side "
                                  << static_cast<int>(c.right);
}

void expect_plain_results(const MicroKernel& kernel) {
  using enum RightSide;
  std::mt19937 random(0);
  const int64_t lanes = kernels().lanes;
  const int64_t width = kernel.tile.columns;
  // Every height and every width of a tile.
  for (int64_t m = 1; m <= kernel.tile.rows + 1; ++m) {
    for (int64_t n = lanes / 2; n <= width; n += lanes / 2) {
      expect_plain_result(kernel, {m, n, {9}, packed}, random);
      expect_plain_result(kernel, {m, n - 1, {3, 8, 1}, packed}, random);
    }
  }
  for (const RightSide right : {row_major, column_major, packed}) {
    const MatmulCase cases[] = {
      {1, 5 * width, {21}, right},                          // Several panels at once.
      {2, 3 * width - 1, {21}, right},                      // The same, and a partial panel.
      {7, width + 3, {1100}, right},                        // Several blocks of K.
      {5, 3, {701, 1, 700}, right},                         // Blocks of K that cut a segment.
      {277, width + 1, {5}, right},                         // Several blocks of rows.
      {300, lanes / 2, {4, 4, 4}, right, 3},                // A grouped convolution.
      {2 * kernel.tile.rows + 1, 2 * width, {6}, right, 2}  // A batch.
    };
    for (const MatmulCase& c : cases) expect_plain_result(kernel, c, random);
  }
}

TEST(MicroKernels, EachRowMatchesAPlainMatmul) {
  const Kernels simd = kernels_for(active_isa(), cpu_features(active_isa()));
  int rows_run = 0;
  for (const MicroKernel& kernel : simd.micro_kernels) {
    if (!kernel.runs_on(simd.cpu_features)) continue;
    ASSERT_TRUE(!kernel.is_matrix_unit || is_verified(kernel)) << kernel.name;
    expect_plain_results(kernel);
    ++rows_run;
  }
  EXPECT_GE(rows_run, 2);
}

#ifdef __x86_64__
// On a CPU that has AMX, the test above runs these rows, and the stand-in would never be called.
std::vector<const MicroKernel*> rows_for_the_stand_in() {
  std::vector<const MicroKernel*> rows;
  for (const MicroKernel& kernel : kernels().micro_kernels) {
    if (kernel.is_matrix_unit && !kernel.runs_on(cpu_features(active_isa()))) rows.push_back(&kernel);
  }
  EXPECT_EQ(rows.size(), active_isa() == Isa::avx512 && !cpu_features(active_isa()).byte_matrices ? 2 : 0);
  return rows;
}

TEST(MatrixUnits, AmxMatchesAPlainMatmulOnItsStandIn) {
  const AmxStandIn stand_in;
  for (const MicroKernel* kernel : rows_for_the_stand_in()) {
    const int64_t before = AmxStandIn::multiplications();
    EXPECT_TRUE(matches_plain_matmul(*kernel)) << kernel->name;
    EXPECT_GT(AmxStandIn::multiplications(), before);
    expect_plain_results(*kernel);
  }
}

TEST(MatrixUnits, AFaultyUnitFailsItsCheck) {
  const AmxStandIn stand_in(/*faulty=*/true);
  for (const MicroKernel* kernel : rows_for_the_stand_in())
    EXPECT_FALSE(matches_plain_matmul(*kernel)) << kernel->name;
}
#endif

// The rows of a panel that pad its last chunk would be those of the next panel.
TEST(MatrixUnits, ANanInOnePanelDoesNotReachAnother) {
#ifdef __x86_64__
  const AmxStandIn stand_in;
#endif
  constexpr Word kOnes{0x3F803F80};
  constexpr Word kNans{0x7FC07FC0};
  for (const MicroKernel& kernel : kernels().micro_kernels) {
    if (!kernel.is_matrix_unit || kernel.left != NumberFormat::bfloat16) continue;
    if (kernel.runs_on(cpu_features(active_isa())) ? !is_verified(kernel) : active_isa() != Isa::avx512)
      continue;
    const int64_t width = kernel.tile.columns;
    const GemmShape shape{2, 2 * width, 3};
    const std::vector a{kOnes, kOnes, kOnes, kNans, kNans, kNans};
    std::vector b(shape.k * width, kOnes);
    b.resize(2 * b.size(), kNans);
    const PackedWeight weight = packed_weight(b.data(), kernel.right, shape.k, shape.n);
    std::vector<float> c(shape.m * shape.n);
    run_gemm(Context(), plan_gemm(shape, kernel, weight), [&](int64_t) {
      return GemmOperands{{a.data(), shape.k, kernel.left}, weight, c.data(), shape.n};
    });
    for (int64_t i = 0; i < std::ssize(c); ++i) ASSERT_TRUE(i < width ? c[i] == 6 : std::isnan(c[i])) << i;
  }
}

// Those who call a default kernel directly, and the weights in a file, rely on this.
TEST(MicroKernels, DefaultRowsReadTheStoredLayout) {
  for (const MicroKernel& kernel : kernels().micro_kernels) {
    if (!kernel.is_default()) continue;
    EXPECT_EQ(kernel.left_packer.pack, nullptr) << kernel.name;
    for (const int64_t n : {1, 17, 100, 1000})
      EXPECT_TRUE(panel_layout(kernel, n) == weight_layout(kernel.right, n)) << kernel.name;
  }
  EXPECT_NE(kernels_for(active_isa(), CpuFeatures()).default_micro_kernel(NumberFormat::uint8), nullptr);
  EXPECT_EQ(kernels_for(active_isa(), CpuFeatures()).default_micro_kernel(NumberFormat::bfloat16), nullptr);
}

TEST(MicroKernels, TheStrategyFollowsTheOperandsAndTheRows) {
  using enum GemmStrategy;
  constexpr int64_t kSize = 64;
  const StridedMatrix row_major{nullptr, kSize, 1};
  const StridedMatrix column_major{nullptr, 1, kSize};
  const PackedWeight floats = packed_weight(nullptr, NumberFormat::float32, kSize, kSize);
  const PackedWeight bytes = packed_weight(nullptr, NumberFormat::int8, kSize / 4, kSize);
  struct Choice {
    int64_t m;
    RightMatrix b;
    GemmStrategy expected;
  };
  const Choice choices[] = {
    {1, floats, prepacked},          {500, floats, prepacked},
    {3, row_major, read_in_place},   {3, column_major, GemmStrategy::dot_products},
    {4, row_major, pack_each_block}, {500, column_major, pack_once},
    {6, bytes, widen_in_registers},  {7, bytes, widen_each_block},
  };
  for (const Choice& choice : choices) {
    const GemmShape shape{choice.m, kSize, kSize};
    const MicroKernel& kernel = choose_micro_kernel(shape, NumberFormat::float32, choice.b);
    EXPECT_EQ(kernel.name, "float32");
    EXPECT_EQ(plan_gemm(shape, kernel, choice.b).strategy, choice.expected) << choice.m;
  }
}

TEST(MicroKernels, GroupsOfFewChannelsTakeTheGroupedTile) {
  const Segment taps[] = {{0, 8}, {64, 8}};
  const auto chosen = [&](int64_t outputs, int64_t groups, std::span<const Segment> segments) {
    const GemmShape shape{.m = 49, .n = outputs, .k = 16, .batch = groups, .segments = segments};
    const PackedWeight weight = packed_weight(nullptr, NumberFormat::float32, shape.k, outputs);
    return choose_micro_kernel(shape, NumberFormat::float32, weight).name;
  };
  const int64_t lanes = kernels().lanes;
  EXPECT_EQ(chosen(lanes, 8, taps), "float32_grouped");
  EXPECT_EQ(chosen(lanes / 2, 8, taps), "float32_grouped");
  EXPECT_EQ(chosen(lanes + 1, 8, taps), "float32");
  EXPECT_EQ(chosen(lanes, 1, taps), "float32_grouped");
  EXPECT_EQ(chosen(lanes, 8, {}), "float32");
}

// A kernel that pads an odd K must not multiply an infinity by the padding, or read the word after the row.
TEST(MicroKernels, AnInfinityAtTheEndOfAnOddRowStaysInfinite) {
  constexpr float kInf = std::numeric_limits<float>::infinity();
  const float a[] = {1, 1, kInf, std::numeric_limits<float>::quiet_NaN()};
  for (const MicroKernel& kernel : kernels().micro_kernels) {
    if (kernel.left != NumberFormat::float32 || !kernel.runs_on(kernels().cpu_features)) continue;
    for (const int64_t n : {int64_t{1}, kernels().lanes}) {
      const std::vector<float> b(3 * n, kInf);
      const StridedMatrix right{as_words(b.data()), n, 1};
      std::vector<float> c(n);
      run_gemm(Context(), plan_gemm({1, n, 3}, kernel, right),
               [&](int64_t) { return GemmOperands{{as_words(a), 4}, right, c.data(), n}; });
      EXPECT_EQ(c, std::vector(n, kInf)) << kernel.name;
    }
  }
}

TEST(MicroKernels, AWeightOfAnotherLayoutIsRefused) {
  PackedWeight weight = packed_weight(nullptr, NumberFormat::float32, 8, 8);
  weight.layout.width += kernels().lanes;
  EXPECT_THROW(choose_micro_kernel({1, 8, 8}, NumberFormat::float32, weight), Error);
}

}  // namespace
}  // namespace taper::detail::cpu
