// The inner loops that `simd/` compiles once for each instruction set. Everything above them
// (strides, blocking, threads) is compiled once.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/machine.h"
#include "core/fused/quant_params.h"

namespace taper::detail::cpu {

// What a kernel does to its sums before they leave the registers: clamp(sum + bias + residual).
struct Tail {
  const float* bias = nullptr;  // One for each column.
  const float* residual = nullptr;
  int64_t ldr = 0;
  bool clamp = false;
  float low = 0, high = 0;
};

// What each 32 bits of a product's right side hold. The values of a word follow each other along K.
enum class Words : uint8_t {
  floats,
  // The left side has such words too, of unsigned bytes where these are signed. K counts words.
  bfloat16_pairs,
  byte_quads,
  // The left side has floats, and K counts values.
  bfloat16s,
  float16s,
  int8s,
  int4s,
};
constexpr bool is_widened(Words words) { return words >= Words::bfloat16s; }
constexpr int values_in_word(Words words) { return std::array{1, 2, 4, 2, 2, 4, 8}[static_cast<int>(words)]; }

// byte = clamp(round(x * inverse) + zero, low, high), and `low` for a NaN.
struct Quantizer {
  float inverse = 1;
  int32_t zero = 0, low = 0, high = 0;
};

// What surrounds the Tail of a product of bytes. Its sums become
// (sum - zero * column_sum) * scale * the column's scale + (residual - residual_zero) * residual_scale.
struct IntegerTail {
  const int32_t* column_sums = nullptr;  // Of B.
  const float* scales = nullptr;         // These two describe A: one for each row, or one for all.
  const int32_t* zeros = nullptr;
  bool by_row = false;
  const uint8_t* residual = nullptr;
  int64_t ldr = 0;
  float residual_scale = 0;
  int32_t residual_zero = 0;
  uint8_t* out = nullptr;  // If the results are to be bytes, this takes them in place of C.
  int64_t ldo = 0;
  Quantizer quantizer = {};
};

// A packed panel of words that are widened.
struct NarrowPanel {
  Words words;
  const float* data;
  int64_t width, columns;
  const float* scales;        // One for each column, or null.
  const float* group_scales;  // For 4 bits, in their place: a panel of bfloat16s.
};

// A run of consecutive values in each row of A. A matrix has one; a convolution has one per tap.
struct Segment {
  int64_t offset, length;
};

// Rows of C: C = tail(A * B + partial). They are one panel wide at most, or Kernels::span(rows) full panels.
struct Strip {
  int64_t rows, columns;
  const float* a;
  int64_t lda;
  const int64_t* row_offsets = nullptr;  // Where each row of A starts, in place of multiples of lda.
  std::span<const Segment> segments;
  const float* b;  // Readable up to a whole number of vectors in each row.
  int64_t ldb, panel_stride = 0;
  float* c;
  int64_t ldc;
  const float* partial = nullptr;  // Sums over the earlier part of K.
  int64_t ldp = 0;
  Tail tail = {};
  std::span<const float> upcoming = {};  // Prefetched evenly through the work.

  // For pairs and quads.
  bool has_more = false;          // Of K, so C takes the bare sums, in whole vectors.
  const float* scales = nullptr;  // One for each column, before the tail.
  IntegerTail integers = {};
};

// Some rows of a depthwise convolution, for some channels. The input has its padding written out, and in it
// and in the weight a pixel takes `depth` floats, which is a whole number of vectors.
struct DepthwiseRows {
  int64_t rows, width, channels, depth;
  const float* in;
  int64_t row_step;                   // From the input of one row of results to that of the next.
  std::span<const int64_t> tap_rows;  // Where each row of the kernel reads.
  int64_t taps, stride, dilation;     // Along a row.
  const float* weight;
  float* out;
  int64_t ldo;
  Tail tail;
};

// Winograd's F(m x m, 3 x 3), for m of 2 or 4: a tile of (m + 2)^2 pixels gives m^2 results.
struct WinogradInput {
  int64_t m, channels;
  const float* const* pixels;
  float* out;  // Each transformed pixel is `stride` floats after the one before.
  int64_t stride;
};
struct WinogradOutput {
  int64_t m, channels;
  const float* in;
  int64_t stride;
  int64_t rows, columns, width;  // The results that lie inside the image, and its width.
  float* out;
  int64_t ldo;
  Tail tail;
};
// F(4 x 4) interpolates at 0, these, their negatives and infinity. They round less than 1 and 2 do.
inline constexpr float kWinogradNear = 0.625F, kWinogradFar = 1.5F;

struct NormRow {
  float* out;
  const float* in;
  int64_t count;
  const float* weight;  // These two may be null.
  const float* bias;
  float eps;
  bool center;  // False for RMS norm.
};
struct Moments {
  float mean, rstd;
};

// What a softmax that arrives in blocks remembers of the earlier ones, and the factor that the last block
// put on what was summed before it.
struct RunningSoftmax {
  float max, sum, rescale;
};

// Adds to each column's total of a - center_a, and to that of its product with b - center_b. The centers and
// `total` may be null.
struct ColumnSums {
  int64_t rows, columns;
  const float* a;
  int64_t lda;
  const float* b;
  int64_t ldb;
  const float *center_a, *center_b;
  float *total, *product;
};

// The gradient of layer norm on contiguous rows, or with a null mean of RMS norm. The weight may be null.
struct NormGradient {
  int64_t rows, count;
  const float *grad, *in, *mean, *rstd, *weight;
  float *out, *weight_sums, *bias_sums;
};

struct Update {
  int64_t count;
  float* param;
  const float* grad;
  bool maximize;
  double rate, weight_decay;
};

struct AdamUpdate {
  Update common;
  float *average, *square, *maximum;  // The last may be null.
  double beta1, beta2, eps, root_scale;
  double kept;  // Of the parameter, by decoupled weight decay.
};

struct SgdUpdate {
  Update common;
  float* velocity;  // May be null.
  double momentum, dampening;
  bool nesterov;
};

// C = start + A * B in float64, for one panel of B. Its rows are padded to a whole number of vectors.
struct DoubleTile {
  static constexpr int kRows = 6;  // At most.
  int64_t rows, columns, depth;
  const double* a;
  int64_t a_row_stride, a_column_stride;
  const double* b;
  const double* start;  // Null for zeros.
  int64_t start_stride;
  double* c;
  int64_t ldc;
};

struct Kernels {
  int64_t lanes, max_panel_width, max_tile_rows;

  // Null where the step has no SIMD form.
  PointwiseFunction (*step)(PointwiseOp);

  void (*multiply)(const Strip&);
  void (*multiply_quads)(const Strip&);
  // These three are null where the CPU has no such instructions. The second fills up its last word with 0,
  // and makes subnormal values 0, as the first would. `out` may be `in`.
  void (*multiply_pairs)(const Strip&);
  void (*round_to_pairs)(float* out, const float* in, int64_t count);
  // A word for each column of two rows, of whole vectors. A null second row is zeros.
  void (*pair_rows)(float* out, const float* first, const float* second, int64_t count);
  // Writes rows [first, first + count) of the panel as floats. Both are whole words, or whole groups.
  void (*widen)(float* out, const NarrowPanel&, int64_t first, int64_t count);
  // A times the whole panel, for a few rows. Those of `out` are as wide as the panel.
  void (*multiply_narrow)(float* out, const float* a, int64_t lda, int64_t rows, const NarrowPanel&,
                          int64_t depth);
  void (*quantize)(uint8_t* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t count,
                   const Quantizer&);
  // The least and the greatest of 0 and the values. Both are NaN if one is not finite.
  std::array<float, 2> (*range)(const float* in, int64_t count);
  void (*dequantize)(float* out, const uint8_t* in, int64_t count, float scale, int32_t zero);
  // How many panels so few rows need side by side to keep the multipliers and the memory busy.
  int64_t (*span)(int64_t rows);
  void (*depthwise)(const DepthwiseRows&);
  void (*winograd_input)(const WinogradInput&);
  // False if a sum is not finite.
  bool (*winograd_output)(const WinogradOutput&);
  // For each row, the sum of its squares and that of its magnitudes.
  void (*measure_rows)(float* squares, float* magnitudes, const float* in, int64_t ldi, int64_t rows,
                       int64_t columns);
  // out[j] = dot(a, b + j * ldb), each of `length` values.
  void (*dots)(float* out, int64_t count, const float* a, const float* b, int64_t ldb, int64_t length);
  // out[j * ldo + i] = in[i * ldi + j]
  void (*transpose)(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t columns);
  // Fills each row of `out` to `width`, a whole number of vectors: `columns` values and then zeros.
  void (*copy_rows)(float* out, int64_t width, const float* in, int64_t ldi, int64_t rows, int64_t columns);
  // Returns whether it met a subnormal value.
  bool (*copy_finding_subnormals)(float* out, const float* in, int64_t count);
  // Converts the whole vectors among `count` values, and returns how many values those are.
  int64_t (*to_bfloat16)(uint16_t* out, const float* in, int64_t count);
  // On bools: out = c[0] ^ c[1] a ^ c[2] b ^ c[3] a b.
  void (*combine_flags)(uint8_t* out, const uint8_t* a, const uint8_t* b, int64_t count,
                        std::array<bool, 4> c);

  // With add, maximum or minimum.
  float (*reduce)(PointwiseOp, const float* in, int64_t count);
  void (*softmax)(float* out, const float* in, int64_t count, bool log);
  Moments (*normalize)(const NormRow&);
  // Turns each row of scores into exp(scale * (score - max)), for a positive scale.
  void (*softmax_block)(float* scores, int64_t stride, int64_t count, float scale, std::span<RunningSoftmax>);

  // Copies rows that start at `offsets`, or if that is null at multiples of `ldi`.
  void (*gather_rows)(float* out, int64_t ldo, const float* in, int64_t ldi, const int64_t* offsets,
                      int64_t rows, int64_t columns);
  void (*sum_columns)(const ColumnSums&);
  // The same two sums along one row.
  std::array<float, 2> (*sum_products)(const float* a, float center_a, const float* b, float center_b,
                                       int64_t count);
  // It adds to the sums.
  void (*normalize_backward)(const NormGradient&);
  // Normalizes the weights, and turns their gradient into that of the scores before they were scaled.
  void (*softmax_backward)(float* weights, float* changes, int64_t count, float normalizer, float scale);
  // In each channel, adds the gradient at whichever offset `in` is largest.
  void (*add_at_maximum)(float* out, const float* in, std::span<const int64_t> offsets, const float* grad,
                         int64_t count);
  void (*draw_mask)(uint8_t* out, int64_t begin, int64_t end, uint64_t key, double chance);
  void (*adam)(const AdamUpdate&);
  void (*sgd)(const SgdUpdate&);

  int64_t double_panel_width;
  PointwiseFunction (*double_step)(PointwiseOp);
  void (*multiply_doubles)(const DoubleTile&);
  double (*sum_doubles)(const double* in, int64_t count);

  // For measuring the machine. The first returns its FLOPs, and the second reads whole vectors.
  double (*multiply_in_registers)(int64_t turns);
  void (*read_through)(const float* in, int64_t count);
};

Kernels kernels_for(Isa isa, const DotProducts& has);
// Those of the active instruction set.
const Kernels& kernels();

}  // namespace taper::detail::cpu
