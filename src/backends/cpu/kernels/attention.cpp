// The method is FlashAttention's. A block of queries meets one block of keys at a time. An online softmax
// keeps each query's maximum and sum, and rescales the results so far when the maximum grows.
#include "backends/cpu/kernels/attention.h"

#include <algorithm>
#include <limits>

#include "backends/cpu/kernels/matmul/packed_weight.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kQueryBlock = 48;  // A multiple of the height of every default tile.
constexpr int64_t kKeyBlock = 512;   // A multiple of every panel width.
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
// Beside any ordinary score, a score this low has a weight of exactly 0.
constexpr float kHiddenScore = -1e30F;

// The masks hide all keys outside [begin, end) from a query.
struct VisibleKeys {
  int64_t begin;
  int64_t end;
  bool is_unmasked;  // Whether the masks leave all the scores inside that range as they are.
};

template <class T, class IsVisible, class IsNeutral>
VisibleKeys scan_mask(const T* row, int64_t stride, int64_t keys, IsVisible is_visible,
                      IsNeutral is_neutral) {
  VisibleKeys visible{0, keys, true};
  while (visible.end > 0 && !is_visible(row[(visible.end - 1) * stride])) --visible.end;
  // If no key is visible, the result depends on just how each one is masked.
  if (visible.end == 0) return {0, keys, false};
  while (!is_visible(row[visible.begin * stride])) ++visible.begin;
  int changes = 0;  // The loop does not stop early, so that the compiler vectorizes it.
  for (int64_t j = visible.begin; j < visible.end; ++j) changes |= is_neutral(row[j * stride]) ? 0 : 1;
  visible.is_unmasked = changes == 0;
  return visible;
}

// Applies the masks to the scores. Heads mostly share their masks, so it remembers what it found in each row.
class Masks {
 public:
  explicit Masks(const Attention& a) : a_(a), scanned_(a.queries) {
    std::fill_n(scanned_.data(), a.queries, ScannedRow{});
  }

  // It returns a reference, as copying a value that was just written field by field stalls the CPU.
  const VisibleKeys& find_visible(int64_t batch, int64_t head, int64_t query) {
    const int64_t keys = a_.causal ? std::min(a_.keys, query + 1) : a_.keys;
    const Operand* mask = a_.mask ? a_.mask : a_.keep;
    ScannedRow& scanned = scanned_[query];
    // Scanning one mask tells nothing if there are two, or if the fill does not hide a key.
    if (!mask || (a_.keep && (a_.mask || a_.fill > kHiddenScore))) {
      scanned.visible = {0, keys, !mask};
      return scanned.visible;
    }
    const std::byte* row = mask_row(*mask, batch, head, query);
    if (scanned.row == row) return scanned.visible;
    const bool repeats_last_query = query > 0 && scanned_[query - 1].row == row && !a_.causal;
    scanned = {row, repeats_last_query ? scanned_[query - 1].visible : scan(*mask, row, keys)};
    return scanned.visible;
  }

  // These two take one query's scores for `count` keys from `key` on. This one is for a query whose last
  // find_visible() said is_unmasked. It only hides the other keys, and leaves the scaling to the softmax.
  void hide_outside(float* scores, int64_t query, int64_t key, int64_t count) const {
    const int64_t seen = hide_future(scores, query, key, count);
    const VisibleKeys& visible = scanned_[query].visible;
    // Adding, unlike assigning, keeps a score that is NaN.
    for (int64_t j = 0; j < std::min(visible.begin - key, seen); ++j) scores[j] += kMinusInfinity;
    for (int64_t j = std::max<int64_t>(visible.end - key, 0); j < seen; ++j) scores[j] += kMinusInfinity;
  }

  // Scales the scores, and applies every mask in full.
  void scale_and_mask(float* scores, int64_t batch, int64_t head, int64_t query, int64_t key,
                      int64_t count) const {
    const int64_t seen = hide_future(scores, query, key, count);
    const auto apply = [&]<class T>(const Operand& mask, T /*type*/, auto change) {
      const int64_t stride = mask.strides[3];
      const T* row = reinterpret_cast<const T*>(mask_row(mask, batch, head, query)) + key * stride;
      for (int64_t j = 0; j < seen; ++j) scores[j] = change(scores[j], row[j * stride]);
    };
    const float scale = a_.scale;
    const float fill = a_.fill;
    if (!a_.mask) {
      for (int64_t j = 0; j < seen; ++j) scores[j] *= scale;
    } else if (a_.mask->dtype == DType::bool_) {
      apply(*a_.mask, uint8_t{},
            [&](float score, uint8_t flag) { return score * scale + (flag != 0 ? 0 : kMinusInfinity); });
    } else if (a_.mask->strides[3] == 1) {
      const float* bias = reinterpret_cast<const float*>(mask_row(*a_.mask, batch, head, query)) + key;
      add_({scores, {bias, scores}, seen, {{scale}}});
    } else {
      apply(*a_.mask, float{}, [&](float score, float bias) { return score * scale + bias; });
    }
    if (a_.keep)
      apply(*a_.keep, uint8_t{}, [&](float score, uint8_t flag) { return flag != 0 ? score : fill; });
  }

 private:
  struct ScannedRow {
    const std::byte* row;
    VisibleKeys visible;
  };

  static VisibleKeys scan(const Operand& mask, const std::byte* row, int64_t keys) {
    if (mask.dtype == DType::bool_) {
      const auto is_set = [](uint8_t flag) { return flag != 0; };
      return scan_mask(reinterpret_cast<const uint8_t*>(row), mask.strides[3], keys, is_set, is_set);
    }
    const auto is_visible = [](float bias) { return !(bias <= kHiddenScore); };  // True for NaN.
    const auto is_neutral = [](float bias) { return bias == 0; };
    return scan_mask(reinterpret_cast<const float*>(row), mask.strides[3], keys, is_visible, is_neutral);
  }

  // Applies the causal mask, and returns how many scores it leaves.
  int64_t hide_future(float* scores, int64_t query, int64_t key, int64_t count) const {
    const int64_t seen = a_.causal ? std::clamp<int64_t>(query + 1 - key, 0, count) : count;
    std::fill(scores + seen, scores + count, kMinusInfinity);
    return seen;
  }

  const Attention& a_;
  PointwiseFunction add_ = kernels().float_pointwise(PointwiseOp::add);
  Scratch<ScannedRow> scanned_;  // One for each query.
};

// Returns the micro-kernel of both matmuls. Rounding the operands to bfloat16 pays only for many queries.
const MicroKernel& choose_kernel(const Attention& a) {
  const Kernels& simd = kernels();
  if (a.may_round && a.queries > 16 && a.features % 2 == 0 && a.value_features % simd.lanes == 0) {
    if (const MicroKernel* kernel = simd.default_micro_kernel(NumberFormat::bfloat16)) return *kernel;
  }
  return *simd.default_micro_kernel(NumberFormat::float32);
}

// One thread's buffers. They keep the packed keys and values of the last head.
class AttentionWorker {
 public:
  AttentionWorker(const Attention& a, const MicroKernel& kernel)
      : a_(a),
        kernel_(kernel),
        rounds_(kernel.left == NumberFormat::bfloat16),
        // A query or two, as in decoding, reads each key too seldom to repay packing.
        packs_(a.queries > 2 || a.value_features % simd_.lanes != 0),
        key_width_(kernel.tile.columns),
        value_width_(panel_width(a.value_features)),
        key_words_(words_for(a.features)),
        value_words_(words_for(a.keys)),
        key_block_(std::min(kKeyBlock, round_up(a.keys, key_width_))),
        // Rows that lie a multiple of 1 KB apart would crowd into a few sets of L1.
        scores_stride_(key_block_ + (key_block_ % 256 == 0 ? kSplat : 0)),
        keys_(packs_ ? round_up(a.keys, key_width_) * key_words_ : 0),
        values_(packs_ ? round_up(a.value_features, value_width_) * value_words_ : 0),
        rounded_(rounds_ ? std::max(kQueryBlock, key_width_) * key_words_ : 0),
        scores_(kQueryBlock * scores_stride_),
        masks_(a) {}

  // Computes `rows` results of one head, from query `first` on.
  void run(int64_t batch, int64_t head, int64_t first, int64_t rows) {
    const VisibleKeys visible = find_visible(batch, head, first, rows);
    select_head(batch, head / (a_.heads / a_.key_heads), visible.end);
    float* const out = a_.out.row(batch, head, first);
    std::array<RunningSoftmax, kQueryBlock> state;
    state.fill({kMinusInfinity, 0, 1});
    for (int64_t key = visible.begin; key < visible.end; key += key_block_) {
      const int64_t count = std::min(key_block_, visible.end - key);
      compute_scores(a_.query.row(batch, head, first), rows, key, count);
      for (int64_t i = 0; i < rows; ++i) {
        if (visible.is_unmasked)
          masks_.hide_outside(scores_row(i), first + i, key, count);
        else
          masks_.scale_and_mask(scores_row(i), batch, head, first + i, key, count);
      }
      simd_.softmax_block(scores_.data(), scores_stride_, count, visible.is_unmasked ? a_.scale : 1,
                          std::span(state).first(rows));
      const bool has_earlier_blocks = key > visible.begin;
      if (has_earlier_blocks) scale_rows(out, rows, [&](int64_t i) { return state[i].rescale; });
      add_values(out, rows, key, count, has_earlier_blocks);
    }
    scale_rows(out, rows, [&](int64_t i) { return state[i].sum == 0 && a_.safe ? 0 : 1 / state[i].sum; });
  }

 private:
  // Returns the words that hold that many values.
  int64_t words_for(int64_t values) const { return rounds_ ? ceil_div(values, 2) : values; }
  float* scores_row(int64_t row) const { return scores_.data() + row * scores_stride_; }

  // Returns the keys that any of the queries sees, widened to start at a panel and to end at a vector.
  VisibleKeys find_visible(int64_t batch, int64_t head, int64_t first, int64_t rows) {
    // The softmax can take only a positive scale.
    VisibleKeys all{a_.keys, 0, a_.scale > 0};
    for (int64_t query = first; query < first + rows; ++query) {
      const VisibleKeys& visible = masks_.find_visible(batch, head, query);
      all.begin = std::min(all.begin, visible.begin);
      all.end = std::max(all.end, visible.end);
      all.is_unmasked = all.is_unmasked && visible.is_unmasked;
    }
    const int64_t limit = a_.causal ? std::min(first + rows, a_.keys) : a_.keys;
    return {all.begin / key_width_ * key_width_, std::min(round_up(all.end, kSplat), limit), all.is_unmasked};
  }

  // Makes a head of keys and values the current one, and packs it as far as key `end`.
  void select_head(int64_t batch, int64_t head, int64_t end) {
    const float* key = a_.key.row(batch, head, 0);
    const float* value = a_.value.row(batch, head, 0);
    if (key != key_ || value != value_) packed_keys_ = 0;
    key_ = key;
    value_ = value;
    if (!packs_) return;
    for (; packed_keys_ < end; packed_keys_ += key_width_) {
      const int64_t count = std::min(key_width_, a_.keys - packed_keys_);
      pack_keys(packed_keys_, count);
      pack_values(packed_keys_, count);
    }
  }

  // Returns rows of queries or of keys in the kernel's format. A rounded copy lasts until the next call.
  StridedMatrix in_kernel_format(const float* first, int64_t stride, int64_t rows) {
    if (!rounds_) return {as_words(first), stride, 1};
    for (int64_t i = 0; i < rows; ++i)
      simd_.round_to_bfloat16(rounded_.data() + i * key_words_, first + i * stride, a_.features);
    return {rounded_.data(), key_words_, 1, NumberFormat::bfloat16};
  }

  // The scores' matmul sums over features, so each key is a column of a panel.
  void pack_keys(int64_t first, int64_t count) {
    const int64_t stride = a_.key.row_stride();
    StridedMatrix keys = in_kernel_format(key_ + first * stride, stride, count);
    std::swap(keys.row_stride, keys.column_stride);
    kernel_.right_packer.pack(keys_.data() + first * key_words_, key_width_, keys, key_words_, count);
  }

  // The results' matmul sums over keys, so each value is a row of every panel. In bfloat16, a word holds one
  // feature of two values.
  void pack_values(int64_t first, int64_t count) {
    const int64_t stride = a_.value.row_stride();
    for (int64_t j = 0; j < a_.value_features; j += value_width_) {
      const int64_t columns = std::min(value_width_, a_.value_features - j);
      const float* from = value_ + first * stride + j;
      Word* to = values_.data() + j * value_words_ + words_for(first) * value_width_;
      if (!rounds_) {
        kernel_.right_packer.pack(to, value_width_, {as_words(from), stride, 1}, count, columns);
        continue;
      }
      for (int64_t i = 0; i < count; i += 2, to += value_width_) {
        const float* row = from + i * stride;
        simd_.interleave_as_bfloat16(to, row, i + 1 < count ? row + stride : nullptr, columns);
      }
    }
  }

  // Writes the unscaled scores of `rows` queries for `count` keys from `key` on.
  void compute_scores(const float* query, int64_t rows, int64_t key, int64_t count) {
    const int64_t query_stride = a_.query.row_stride();
    if (!packs_) {
      const int64_t key_stride = a_.key.row_stride();
      for (int64_t i = 0; i < rows; ++i) {
        simd_.dot_products(scores_row(i), count, query + i * query_stride, key_ + key * key_stride,
                           key_stride, a_.features);
      }
      return;
    }
    const StridedMatrix queries = in_kernel_format(query, query_stride, rows);
    const Segment features{0, key_words_};
    for (int64_t j = 0; j < count; j += key_width_) {
      kernel_.multiply({.rows = rows,
                        .columns = std::min(key_width_, round_up(count - j, simd_.lanes)),
                        .a = queries.data,
                        .lda = queries.row_stride,
                        .segments = {&features, 1},
                        .b = keys_.data() + (key + j) * key_words_,
                        .ldb = key_width_,
                        .c = scores_.data() + j,
                        .ldc = scores_stride_,
                        .raw_sums = true});
    }
  }

  // Multiplies the softmax's weights by `count` values from `key` on. It adds to `out` if `accumulates`.
  void add_values(float* out, int64_t rows, int64_t key, int64_t count, bool accumulates) {
    if (rounds_) {
      for (int64_t i = 0; i < rows; ++i)
        simd_.round_to_bfloat16(as_words(scores_row(i)), scores_row(i), count);
    }
    const Segment keys{0, words_for(count)};
    const int64_t ldb = packs_ ? value_width_ : a_.value.row_stride();
    const int64_t ldc = a_.out.row_stride();
    const bool may_join_panels = kernel_.panels_at_once && value_width_ == kernel_.tile.columns;
    const int64_t joined_width = may_join_panels ? kernel_.panels_at_once(rows) * value_width_ : value_width_;
    int64_t j = 0;
    while (j < a_.value_features) {
      const int64_t rest = a_.value_features - j;
      const int64_t columns = joined_width <= rest ? joined_width : std::min(value_width_, rest);
      const Word* panel = packs_ ? values_.data() + j * value_words_ : as_words(value_ + j);
      kernel_.multiply({.rows = rows,
                        .columns = columns,
                        .a = as_words(scores_.data()),
                        .lda = scores_stride_,
                        .segments = {&keys, 1},
                        .b = panel + words_for(key) * ldb,
                        .ldb = ldb,
                        .panel_stride = packs_ ? value_width_ * value_words_ : value_width_,
                        .c = out + j,
                        .ldc = ldc,
                        .partial = accumulates ? out + j : nullptr,
                        .ldp = ldc,
                        .raw_sums = true});
      j += columns;
    }
  }

  // Multiplies row i of the results by factor(i).
  template <class Factor>
  void scale_rows(float* out, int64_t rows, Factor factor) const {
    alignas(64) std::array<float, kQueryBlock * kSplat> factors;
    for (int64_t i = 0; i < rows; ++i) std::fill_n(factors.data() + i * kSplat, kSplat, factor(i));
    const int64_t stride = a_.out.row_stride();
    const StridedOperand one_for_each_row(factors.data(), kSplat, false);
    multiply_({out, {StridedOperand(out, stride), one_for_each_row}, a_.value_features, kUnit, rows, stride});
  }

  const Kernels& simd_ = kernels();
  PointwiseFunction multiply_ = simd_.float_pointwise(PointwiseOp::mul);
  const Attention& a_;
  const MicroKernel& kernel_;
  bool rounds_;  // Whether the matmuls take bfloat16.
  bool packs_;   // Whether the keys and values are packed. Otherwise they are read where they lie.
  // The widths and the depths of the panels.
  int64_t key_width_;
  int64_t value_width_;
  int64_t key_words_;
  int64_t value_words_;
  int64_t key_block_;
  int64_t scores_stride_;
  Scratch<Word> keys_;
  Scratch<Word> values_;
  Scratch<Word> rounded_;
  Scratch<float> scores_;
  Masks masks_;
  // The current head, and how many of its keys and values are packed.
  const float* key_ = nullptr;
  const float* value_ = nullptr;
  int64_t packed_keys_ = 0;
};

}  // namespace

void attend(const Context& context, const Attention& a) {
  const MicroKernel& kernel = choose_kernel(a);
  const int64_t blocks = ceil_div(a.queries, kQueryBlock);
  const int64_t block = std::min(kQueryBlock, round_up(ceil_div(a.queries, blocks), kernel.tile.rows));
  // The unit of work is one query of one head.
  const auto run = [&](int64_t unit, int64_t end) {
    AttentionWorker worker(a, kernel);
    while (unit < end) {
      const int64_t head = unit / a.queries;
      const int64_t first = unit % a.queries;
      const int64_t rows = std::min({block, a.queries - first, end - unit});
      worker.run(head / a.heads, head % a.heads, first, rows);
      unit += rows;
    }
  };
  const int64_t cost = a.keys * (a.features + a.value_features + 32) / 8;
  // Two threads that share a head both pack its keys, which only a long head repays.
  const int64_t granule = a.queries <= 8 * kQueryBlock ? a.queries : block;
  context.parallel_for(a.batch * a.heads * a.queries, cost, run, granule);
}

}  // namespace taper::detail::cpu
