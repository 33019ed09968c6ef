// The method is FlashAttention's. A block of queries meets one block of keys at a time. An online softmax
// keeps each query's maximum and sum, and rescales the results so far when the maximum grows.
// inner_loops/attention.h says how the scores lie in memory.
#include "backends/cpu/kernels/attention/attention.h"

#include <algorithm>
#include <limits>

#include "backends/cpu/kernels/attention/masks.h"
#include "backends/cpu/kernels/kernels.h"

namespace taper::detail::cpu {
namespace {

// A block of scores fits L1. The number is even, as a word of bfloat16 holds two keys.
constexpr int64_t kKeyBlock = 128;
constexpr int64_t kMaxQueryBlock = 4 * kSplat;
// With more blocks of queries than this, a head's keys and values are worth copying close together.
constexpr int64_t kMaxBlocksWithoutCopy = 4;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// The queries of a head, cut into blocks of whole vectors that are as even as they can be.
struct QueryBlocks {
  QueryBlocks(int64_t queries, int64_t max_block)
      : queries(queries), vectors(ceil_div(queries, kernels().lanes)), count(ceil_div(queries, max_block)) {}

  ItemRange operator[](int64_t block) const {
    const int64_t lanes = kernels().lanes;
    return {vectors * block / count * lanes, std::min(vectors * (block + 1) / count * lanes, queries)};
  }

  int64_t queries;
  int64_t vectors;
  int64_t count;
};

// Rows of keys or values as the kernels read them.
struct HeadRows {
  const Word* data;
  int64_t stride;
};

// One thread's view of the present head of keys and values. That is the head itself, or a copy whose rows are
// close together, are whole vectors, or are rounded to bfloat16.
class KeysAndValues {
 public:
  KeysAndValues(const Attention& a, bool rounds, bool is_read_often)
      : a_(a),
        rounds_(rounds),
        key_words_(rounds ? a.features / 2 : a.features),
        value_width_(round_up(a.value_features, simd_.lanes)),
        copies_keys_(rounds || (is_read_often && a.key.row_stride() != a.features)),
        copies_values_(rounds || value_width_ != a.value_features ||
                       (is_read_often && a.value.row_stride() != a.value_features)),
        keys_(copies_keys_ ? a.keys * key_words_ : 0),
        values_(copies_values_ ? a.keys * value_width_ : 0) {}

  int64_t key_words() const { return key_words_; }

  // Makes a head the present one, for the keys in that range. Its start must be even.
  void select(int64_t batch, int64_t head, ItemRange keys) {
    const float* key = a_.key.row(batch, head, 0);
    const float* value = a_.value.row(batch, head, 0);
    if (key != key_ || value != value_ || keys.begin < copied_.begin || keys.begin > copied_.end)
      copied_ = {keys.begin, keys.begin};
    key_ = key;
    value_ = value;
    const ItemRange missing{copied_.end, std::min(round_up(keys.end, 2), a_.keys)};
    if (missing.size() <= 0) return;
    if (copies_keys_) copy_keys(missing);
    if (copies_values_) copy_values(missing);
    copied_.end = missing.end;
  }

  HeadRows keys_from(int64_t key) const {
    if (copies_keys_) return {keys_.data() + key * key_words_, key_words_};
    return {as_words(key_ + key * a_.key.row_stride()), a_.key.row_stride()};
  }

  // In bfloat16, a word holds one feature of two values.
  HeadRows values_from(int64_t key) const {
    if (copies_values_) return {values_.data() + (rounds_ ? key / 2 : key) * value_width_, value_width_};
    return {as_words(value_ + key * a_.value.row_stride()), a_.value.row_stride()};
  }

 private:
  void copy_keys(ItemRange keys) const {
    const int64_t stride = a_.key.row_stride();
    if (!rounds_) {
      return simd_.gather_rows(reinterpret_cast<float*>(keys_.data()) + keys.begin * key_words_, key_words_,
                               key_ + keys.begin * stride, stride, nullptr, keys.size(), a_.features);
    }
    simd_.round_to_bfloat16(keys_.data() + keys.begin * key_words_, key_words_, key_ + keys.begin * stride,
                            stride, keys.size(), a_.features);
  }

  void copy_values(ItemRange keys) const {
    const int64_t stride = a_.value.row_stride();
    if (!rounds_) {
      return simd_.copy_rows(reinterpret_cast<float*>(values_.data()) + keys.begin * value_width_,
                             value_width_, value_ + keys.begin * stride, stride, keys.size(),
                             a_.value_features);
    }
    for (int64_t i = keys.begin; i < keys.end; i += 2) {
      const float* row = value_ + i * stride;
      simd_.interleave_as_bfloat16(values_.data() + i / 2 * value_width_, row,
                                   i + 1 < keys.end ? row + stride : nullptr, value_width_);
    }
  }

  const Kernels& simd_ = kernels();
  const Attention& a_;
  bool rounds_;
  int64_t key_words_;
  int64_t value_width_;
  bool copies_keys_;
  bool copies_values_;
  Scratch<Word> keys_;
  Scratch<Word> values_;
  const float* key_ = nullptr;
  const float* value_ = nullptr;
  ItemRange copied_{0, 0};
};

// One thread's buffers.
class AttentionWorker {
 public:
  AttentionWorker(const Attention& a, bool rounds, bool is_read_often)
      : a_(a),
        rounds_(rounds),
        loops_(rounds ? simd_.bfloat16_attention : simd_.float32_attention),
        head_(a, rounds, is_read_often),
        masks_(a),
        results_stride_(round_up(a.value_features, simd_.lanes)),
        memory_(width_ * (2 * head_.key_words() + results_stride_ + 4 * kKeyBlock)),
        transposed_queries_(memory_.data()),
        rounded_queries_(transposed_queries_ + width_ * head_.key_words()),
        results_(rounded_queries_ + width_ * head_.key_words()),
        scores_(results_ + width_ * results_stride_),
        mask_rows_(scores_ + width_ * kKeyBlock),
        bias_(mask_rows_ + width_ * kKeyBlock),
        keep_(bias_ + width_ * kKeyBlock) {}

  void run(int64_t batch, int64_t head, ItemRange queries) {
    batch_ = batch;
    head_index_ = head;
    queries_ = queries;
    find_visible();
    head_.select(batch, head / (a_.heads / a_.key_heads), seen_by_any_);
    transpose_queries();
    max_.fill(kMinusInfinity);
    sum_.fill(0);
    // The blocks of keys start at fixed places, so a result does not depend on which queries share its block.
    const int64_t step = round_up(ceil_div(a_.keys, ceil_div(a_.keys, kKeyBlock)), kKeyAlignment);
    for (int64_t key = seen_by_any_.begin / step * step; key < seen_by_any_.end; key += step)
      run_keys({std::max(key, seen_by_any_.begin), std::min(key + step, seen_by_any_.end)});
  }

 private:
  // The softmax sums this many keys side by side.
  static constexpr int64_t kKeyAlignment = 4;

  // Finds the keys that each query sees, that any sees, and that all see.
  void find_visible() {
    seen_by_any_ = {a_.keys, 0};
    seen_by_all_ = {0, a_.keys};
    is_unmasked_ = true;
    const int64_t distinct = masks_.is_same_for_all_queries() ? 1 : queries_.size();
    for (int64_t i = 0; i < distinct; ++i) {
      const VisibleKeys& visible = masks_.find_visible(batch_, head_index_, queries_.begin + i);
      visible_[i] = {visible.begin, visible.end};
      seen_by_any_ = {std::min(seen_by_any_.begin, visible.begin), std::max(seen_by_any_.end, visible.end)};
      seen_by_all_ = {std::max(seen_by_all_.begin, visible.begin), std::min(seen_by_all_.end, visible.end)};
      is_unmasked_ = is_unmasked_ && visible.is_unmasked;
    }
    distinct_ranges_ = distinct;
    seen_by_any_ = {seen_by_any_.begin / kKeyAlignment * kKeyAlignment,
                    std::min(round_up(seen_by_any_.end, kKeyAlignment), a_.keys)};
  }

  // Writes rows as columns. The spare lanes of the last vector become zeros, which are quick to compute with.
  void transpose(float* out, const float* rows, int64_t stride, int64_t length) const {
    if (const int64_t used = queries_.size() % simd_.lanes; used != 0)
      simd_.copy_rows(out, width_, out, width_, length, 0);
    simd_.transpose(out, width_, rows, stride, queries_.size(), length);
  }

  void transpose_queries() const {
    const float* rows = a_.query.row(batch_, head_index_, queries_.begin);
    const int64_t stride = a_.query.row_stride();
    const int64_t words = head_.key_words();
    if (!rounds_) return transpose(transposed_queries_, rows, stride, words);
    simd_.round_to_bfloat16(as_words(rounded_queries_), words, rows, stride, queries_.size(), a_.features);
    transpose(transposed_queries_, rounded_queries_, words, words);
  }

  // Returns a block of a mask as floats, which may be in `buffer`.
  KeyTerms read_mask(const Operand& mask, ItemRange keys, float* buffer, float if_true,
                     float if_false) const {
    const std::byte* first = mask_row(mask, batch_, head_index_, queries_.begin);
    if (mask.strides[2] == 0) {
      read_mask_row(buffer, mask, first, keys.begin, keys.size(), if_true, if_false);
      return {buffer, false};
    }
    if (mask.dtype == DType::float32 && mask.strides[3] == 1) {
      transpose(buffer, reinterpret_cast<const float*>(first) + keys.begin, mask.strides[2], keys.size());
      return {buffer, true};
    }
    for (int64_t i = 0; i < queries_.size(); ++i) {
      read_mask_row(mask_rows_ + i * kKeyBlock, mask, mask_row(mask, batch_, head_index_, queries_.begin + i),
                    keys.begin, keys.size(), if_true, if_false);
    }
    transpose(buffer, mask_rows_, kKeyBlock, keys.size());
    return {buffer, true};
  }

  void weigh_scores(ItemRange keys) {
    SoftmaxBlock block{.queries = queries_.size(),
                       .keys = keys.size(),
                       .scores = scores_,
                       .scale = a_.scale,
                       .cap = a_.cap,
                       .fill = a_.fill,
                       .max = max_.data(),
                       .sum = sum_.data(),
                       .rescale = rescale_.data()};
    if (!is_unmasked_ && a_.mask) block.bias = read_mask(*a_.mask, keys, bias_, 0, kMinusInfinity);
    if (!is_unmasked_ && a_.keep) block.keep = read_mask(*a_.keep, keys, keep_, 1, 0);
    std::array<int32_t, kMaxQueryBlock> first_visible;
    std::array<int32_t, kMaxQueryBlock> end_visible;
    if (keys.begin < seen_by_all_.begin || keys.end > seen_by_all_.end) {
      const auto in_block = [&](int64_t key) {
        return static_cast<int32_t>(std::clamp(key, keys.begin, keys.end) - keys.begin);
      };
      first_visible.fill(in_block(visible_[0].begin));
      end_visible.fill(in_block(visible_[0].end));
      for (int64_t i = 1; i < distinct_ranges_; ++i) {
        first_visible[i] = in_block(visible_[i].begin);
        end_visible[i] = in_block(visible_[i].end);
      }
      block.first_visible = first_visible.data();
      block.end_visible = end_visible.data();
    }
    loops_.weigh_scores(block);
  }

  void run_keys(ItemRange keys) {
    const HeadRows key_rows = head_.keys_from(keys.begin);
    loops_.score({queries_.size(), keys.size(), head_.key_words(), as_words(transposed_queries_),
                  key_rows.data, key_rows.stride, scores_});
    weigh_scores(keys);

    const bool is_last = keys.end == seen_by_any_.end;
    if (is_last) {
      // A sum is at least 1 unless all keys are masked.
      const float least = a_.safe ? 1 : 0;
      for (float& sum : sum_) sum = 1 / (sum == 0 ? least : sum);
    }
    const HeadRows value_rows = head_.values_from(keys.begin);
    loops_.add_values({.queries = queries_.size(),
                       .key_words = rounds_ ? ceil_div(keys.size(), 2) : keys.size(),
                       .features = a_.value_features,
                       .weights = as_words(scores_),
                       .values = value_rows.data,
                       .value_stride = value_rows.stride,
                       .earlier = keys.begin > seen_by_any_.begin ? results_ : nullptr,
                       .earlier_stride = results_stride_,
                       .rescale = rescale_.data(),
                       .normalizer = is_last ? sum_.data() : nullptr,
                       .out = is_last ? a_.out.row(batch_, head_index_, queries_.begin) : results_,
                       .out_stride = is_last ? a_.out.row_stride() : results_stride_});
  }

  const Kernels& simd_ = kernels();
  const int64_t width_ = simd_.max_panel_width;
  const Attention& a_;
  bool rounds_;  // Whether the matmuls take bfloat16.
  const AttentionSteps& loops_;
  KeysAndValues head_;
  MaskScanner masks_;
  int64_t results_stride_;
  Scratch<float> memory_;
  float* transposed_queries_;
  float* rounded_queries_;
  float* results_;  // Those of the earlier blocks of keys.
  float* scores_;
  float* mask_rows_;  // A block of a mask, before it is transposed into one of the next two.
  float* bias_;
  float* keep_;

  // The present block of queries.
  int64_t batch_ = 0;
  int64_t head_index_ = 0;
  ItemRange queries_{};
  std::array<ItemRange, kMaxQueryBlock> visible_;
  int64_t distinct_ranges_ = 0;  // It is 1 if the first range holds for all queries.
  ItemRange seen_by_any_{};
  ItemRange seen_by_all_{};
  bool is_unmasked_ = true;
  alignas(64) std::array<float, kMaxQueryBlock> max_;
  alignas(64) std::array<float, kMaxQueryBlock> sum_;
  alignas(64) std::array<float, kMaxQueryBlock> rescale_;
};

}  // namespace

void attend(const Context& context, const Attention& a) {
  const Kernels& simd = kernels();
  if (a.queries <= kMaxDecodingQueries && a.value_features % simd.lanes == 0)
    return attend_by_keys(context, a);
  // Rounding the operands to bfloat16 pays only for many queries.
  const bool rounds = a.may_round && simd.bfloat16_attention.score && a.queries > 16 && a.features % 2 == 0 &&
                      a.value_features % simd.lanes == 0;
  const QueryBlocks blocks(a.queries, simd.max_panel_width);
  const int64_t heads = a.batch * a.heads;
  const int64_t cost =
      ceil_div(blocks.vectors, blocks.count) * simd.lanes * a.keys * (a.features + a.value_features + 32) / 8;
  // A copy is repaid by the blocks of one thread, not by those of the whole head.
  const int64_t blocks_of_thread =
      ceil_div(heads * blocks.count, context.threads_for(heads * blocks.count, cost));
  const bool is_read_often =
      std::min(blocks.count * (a.heads / a.key_heads), blocks_of_thread) > kMaxBlocksWithoutCopy;
  context.share(heads * blocks.count, cost, [&](NextRange next_range) {
    AttentionWorker worker(a, rounds, is_read_often);
    for_each_item(next_range, [&](int64_t unit) {
      const int64_t head = unit / blocks.count;
      worker.run(head / a.heads, head % a.heads, blocks[unit % blocks.count]);
    });
  });
}

}  // namespace taper::detail::cpu
