// The gradient of attention. One thread takes the queries of some heads that share their keys, a block at a
// time, and computes their whole rows of softmax weights W again. With G the gradient of the result and S
// that of the scores,
//
//   grad W = G * V^T,   grad Q = S * K,   (grad K)^T += Q^T * S,   (grad V)^T += G^T * W.
//
// The last two are summed transposed, so that S and W serve as the right side of a matmul as they lie.
#include <algorithm>
#include <limits>

#include "backends/cpu/kernels/attention/attention.h"
#include "backends/cpu/kernels/attention/masks.h"
#include "backends/cpu/kernels/kernels.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kQueryBlock = 64;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// A matrix whose rows are contiguous, and lie `stride` apart.
struct Rows {
  float* row(int64_t index) const { return data + index * stride; }

  float* data;
  int64_t stride;
};

// The right side of a matmul. The panel whose first column is j starts at data + j * column_step.
struct Panels {
  const Word* data;
  int64_t ldb;
  int64_t column_step;
};

// A matrix whose rows are padded to whole vectors needs no packing.
Panels as_panels(const Rows& matrix) { return {as_words(matrix.data), matrix.stride, 1}; }

struct QueryIndex {
  int64_t batch;
  int64_t head;
  int64_t query;
};

// Replaces each row[j] with change(row[j], mask[j]).
template <class T, class Change>
void apply_mask(float* row, int64_t count, const Operand& mask, const QueryIndex& index, Change change) {
  const auto* values = reinterpret_cast<const T*>(mask_row(mask, index.batch, index.head, index.query));
  const int64_t stride = mask.strides[3];
  for (int64_t j = 0; j < count; ++j) row[j] = change(row[j], values[j * stride]);
}

// One thread's buffers.
class BackwardWorker {
 public:
  BackwardWorker(const Attention& a, const std::array<Heads, 3>& grads)
      : a_(a),
        query_grad_(grads[0]),
        key_grad_(grads[1]),
        value_grad_(grads[2]),
        masks_(a),
        width_(kernel_.tile.columns),
        padded_keys_(round_up(a.keys, width_)),
        scores_stride_(padded_keys_ + kSplat),
        key_stride_(round_up(a.features, kSplat)),
        packed_keys_(padded_keys_ * a.features),
        packed_values_(padded_keys_ * a.value_features),
        key_rows_(a.keys * key_stride_),
        weights_(kQueryBlock * scores_stride_),
        score_grads_(kQueryBlock * scores_stride_),
        transposed_(kQueryBlock * std::max(a.features, a.value_features)),
        sums_((a.features + a.value_features) * scores_stride_) {}

  // Writes the gradients of `count` query heads that share their keys and values. What those heads add to the
  // gradients of the keys and values goes to head number `part` of each.
  void run(int64_t batch, int64_t part, int64_t count) {
    const int64_t key_head = part * count / (a_.heads / a_.key_heads);
    pack_as_columns(packed_keys_.data(), a_.key, batch, key_head, a_.features);
    pack_as_columns(packed_values_.data(), a_.value, batch, key_head, a_.value_features);
    simd_.copy_rows(key_rows_.data(), key_stride_, a_.key.row(batch, key_head, 0), a_.key.row_stride(),
                    a_.keys, a_.features);
    std::fill_n(sums_.data(), (a_.features + a_.value_features) * scores_stride_, 0.0F);
    const int64_t block = ceil_div(a_.queries, ceil_div(a_.queries, kQueryBlock));
    for (int64_t head = part * count; head < (part + 1) * count; ++head) {
      for (int64_t first = 0; first < a_.queries; first += block)
        run_block(batch, head, first, std::min(block, a_.queries - first));
    }
    simd_.transpose(key_grad_.row(batch, part, 0), key_grad_.row_stride(), key_sums().data, scores_stride_,
                    a_.features, a_.keys);
    simd_.transpose(value_grad_.row(batch, part, 0), value_grad_.row_stride(), value_sums().data,
                    scores_stride_, a_.value_features, a_.keys);
  }

 private:
  enum class Write : uint8_t { assign, add };

  // The transposed gradients of the keys and of the values.
  Rows key_sums() const { return {sums_.data(), scores_stride_}; }
  Rows value_sums() const { return {sums_.data() + a_.features * scores_stride_, scores_stride_}; }

  // Packs a head so that each of its rows is a column of a panel.
  void pack_as_columns(Word* out, const Heads& heads, int64_t batch, int64_t head, int64_t features) const {
    for (int64_t j = 0; j < a_.keys; j += width_) {
      const StridedMatrix columns{as_words(heads.row(batch, head, j)), 1, heads.row_stride()};
      kernel_.right_packer.pack(out + j * features, width_, columns, features, std::min(width_, a_.keys - j));
    }
  }

  // C = A * B, or C += A * B, where A is m by k and B is k by n.
  void multiply(int64_t m, int64_t n, int64_t k, const Rows& a, const Panels& b, const Rows& c,
                Write write) const {
    const Segment whole{0, k};
    for (int64_t j = 0; j < n; j += width_) {
      kernel_.multiply({.rows = m,
                        .columns = std::min(width_, n - j),
                        .a = as_words(a.data),
                        .lda = a.stride,
                        .segments = {&whole, 1},
                        .b = b.data + j * b.column_step,
                        .ldb = b.ldb,
                        .c = c.data + j,
                        .ldc = c.stride,
                        .partial = write == Write::add ? c.data + j : nullptr,
                        .ldp = c.stride});
    }
  }

  // sums += left^T * right, where `left` is `rows` by `features` and `right` is `rows` by `keys`.
  void add_transposed_product(const Rows& sums, const Rows& left, const Rows& right, int64_t rows,
                              int64_t features, int64_t keys) const {
    const Rows transposed{transposed_.data(), kQueryBlock};
    simd_.transpose(transposed.data, transposed.stride, left.data, left.stride, rows, features);
    multiply(features, keys, rows, transposed, as_panels(right), sums, Write::add);
  }

  void scale_and_mask(float* scores, int64_t count, const QueryIndex& index,
                      const VisibleKeys& visible) const {
    const float scale = a_.scale;
    const float fill = a_.fill;
    if (visible.is_unmasked) {
      std::fill(scores, scores + visible.begin, kMinusInfinity);
      for (int64_t j = visible.begin; j < visible.end; ++j) scores[j] *= scale;
      std::fill(scores + visible.end, scores + count, kMinusInfinity);
      return;
    }
    if (!a_.mask) {
      for (int64_t j = 0; j < count; ++j) scores[j] *= scale;
    } else if (a_.mask->dtype == DType::bool_) {
      apply_mask<uint8_t>(scores, count, *a_.mask, index, [=](float score, uint8_t flag) {
        return score * scale + (flag != 0 ? 0 : kMinusInfinity);
      });
    } else {
      apply_mask<float>(scores, count, *a_.mask, index,
                        [=](float score, float bias) { return score * scale + bias; });
    }
    if (a_.keep) {
      apply_mask<uint8_t>(scores, count, *a_.keep, index,
                          [=](float score, uint8_t flag) { return flag != 0 ? score : fill; });
    }
    if (a_.causal) std::fill(scores + std::min(index.query + 1, count), scores + count, kMinusInfinity);
  }

  void run_block(int64_t batch, int64_t head, int64_t first, int64_t rows) {
    // The last keys may be hidden from the whole block.
    std::array<VisibleKeys, kQueryBlock> visible;
    int64_t keys = 0;
    for (int64_t i = 0; i < rows; ++i) {
      visible[i] = masks_.find_visible(batch, head, first + i);
      keys = std::max(keys, visible[i].end);
    }
    const Rows query{a_.query.row(batch, head, first), a_.query.row_stride()};
    const Rows out_grad{a_.out.row(batch, head, first), a_.out.row_stride()};
    const Rows weights{weights_.data(), scores_stride_};
    const Rows score_grads{score_grads_.data(), scores_stride_};

    // The scores and the weights' gradient are computed in whole vectors, as later matmuls read them so.
    const int64_t columns = round_up(keys, simd_.lanes);
    multiply(rows, columns, a_.features, query, {packed_keys_.data(), width_, a_.features}, weights,
             Write::assign);
    multiply(rows, columns, a_.value_features, out_grad, {packed_values_.data(), width_, a_.value_features},
             score_grads, Write::assign);

    for (int64_t i = 0; i < rows; ++i)
      scale_and_mask(weights.row(i), keys, {batch, head, first + i}, visible[i]);
    std::array<RunningSoftmax, kQueryBlock> state;
    state.fill({kMinusInfinity, 0, 1});
    simd_.softmax_block(weights.data, weights.stride, keys, 1, std::span(state).first(rows));
    for (int64_t i = 0; i < rows; ++i) {
      const float normalizer = state[i].sum == 0 && a_.safe ? 0 : 1 / state[i].sum;
      simd_.softmax_backward(weights.row(i), score_grads.row(i), keys, normalizer, a_.scale);
      // A score that was replaced by the fill does not depend on the query or the key.
      if (a_.keep) {
        apply_mask<uint8_t>(score_grads.row(i), keys, *a_.keep, {batch, head, first + i},
                            [](float grad, uint8_t flag) { return flag != 0 ? grad : 0; });
      }
    }

    const Rows query_grad{query_grad_.row(batch, head, first), query_grad_.row_stride()};
    multiply(rows, a_.features, keys, score_grads, as_panels({key_rows_.data(), key_stride_}), query_grad,
             Write::assign);
    add_transposed_product(key_sums(), query, score_grads, rows, a_.features, keys);
    add_transposed_product(value_sums(), out_grad, weights, rows, a_.value_features, keys);
  }

  const Kernels& simd_ = kernels();
  const MicroKernel& kernel_ = *simd_.default_micro_kernel(NumberFormat::float32);
  const Attention& a_;
  const Heads& query_grad_;
  const Heads& key_grad_;
  const Heads& value_grad_;
  MaskScanner masks_;
  int64_t width_;          // The width of a panel.
  int64_t padded_keys_;    // The number of keys, rounded up to whole panels.
  int64_t scores_stride_;  // The row stride of every buffer that has a column for each key.
  int64_t key_stride_;
  Scratch<Word> packed_keys_;
  Scratch<Word> packed_values_;
  Scratch<float> key_rows_;  // The keys, with each row padded to whole vectors.
  Scratch<float> weights_;
  Scratch<float> score_grads_;
  Scratch<float> transposed_;
  Scratch<float> sums_;
};

// Cuts each item's query heads into parts of `count`. The keys' and values' `grads` have a head for each
// part.
void run_parts(const Context& context, const Attention& a, const std::array<Heads, 3>& grads, int64_t count) {
  const int64_t parts = a.heads / count;
  const int64_t cost = count * a.queries * a.keys * (a.features + a.value_features + 32) / 4;
  context.share(a.batch * parts, cost, [&](NextRange next_range) {
    BackwardWorker worker(a, grads);
    for_each_item(next_range, [&](int64_t unit) { worker.run(unit / parts, unit % parts, count); });
  });
}

// Sets each head of `out` to the sum of its query heads' `parts`, whose rows have that many features.
void sum_groups(const Context& context, const Attention& a, const Heads& out, const Heads& parts,
                int64_t features) {
  const int64_t group = a.heads / a.key_heads;
  context.parallel_for(a.batch * a.key_heads * a.keys, group * features, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t batch = i / a.keys / a.key_heads;
      const int64_t key_head = i / a.keys % a.key_heads;
      float* __restrict const sums = out.row(batch, key_head, i % a.keys);
      std::fill_n(sums, features, 0.0F);
      for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
        const float* const part = parts.row(batch, head, i % a.keys);
        for (int64_t j = 0; j < features; ++j) sums[j] += part[j];
      }
    }
  });
}

}  // namespace

void attend_backward(const Context& context, const Attention& a, const std::array<Heads, 3>& grads) {
  // With fewer heads of keys than this, threads share the query heads instead. The number of threads has no
  // say in that, as the order of the sums must not depend on it.
  constexpr int64_t kMinKeyHeads = 16;
  const int64_t group = a.heads / a.key_heads;
  if (group == 1 || a.batch * a.key_heads >= kMinKeyHeads || a.queries < kQueryBlock)
    return run_parts(context, a, grads, group);

  const int64_t row = a.features + a.value_features;
  const Scratch<float> parts(a.batch * a.heads * a.keys * row);
  const Heads key_parts{parts.data(), {a.heads * a.keys * row, a.keys * row, row}};
  const Heads value_parts{parts.data() + a.features, key_parts.strides};
  run_parts(context, a, {grads[0], key_parts, value_parts}, 1);
  sum_groups(context, a, grads[1], key_parts, a.features);
  sum_groups(context, a, grads[2], value_parts, a.value_features);
}

}  // namespace taper::detail::cpu
