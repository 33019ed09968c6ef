// Attention for a query or two, as in decoding. Reading the keys and values is then all the cost. So the
// query heads that share a head of keys go through it together, and threads share the keys of one head.
//
// The keys are cut into spans of a fixed length. Each span gives each query a maximum, a sum and a result,
// and those are merged in order. So the results do not depend on the number of threads.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels/attention/masks.h"
#include "backends/cpu/kernels/kernels.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kSpan = 128;
// Rows that lie a multiple of 512 bytes apart would crowd into a few sets of L1.
constexpr int64_t kScoresStride = kSpan + kSplat;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// A "group" is one head of keys in one item of the batch. Its rows are the queries of all heads that share
// it.
class SpanAttention {
 public:
  explicit SpanAttention(const Attention& a)
      : a_(a),
        sharing_heads_(a.heads / a.key_heads),
        rows_(sharing_heads_ * a.queries),
        groups_(a.batch * a.key_heads),
        visible_(groups_ * rows_),
        seen_(find_visible()),
        first_span_(seen_.begin / kSpan),
        spans_(ceil_div(seen_.end, kSpan) - first_span_),
        states_(groups_ * spans_ * rows_),
        results_(groups_ * spans_ * rows_ * a.value_features) {}

  void run(const Context& context) const {
    const int64_t keys = std::min(kSpan, seen_.size());
    const int64_t cost = keys * (a_.features + a_.value_features + 32) * (rows_ + 1) / 8;
    context.parallel_for(groups_ * spans_, cost, [&](int64_t begin, int64_t end) {
      const Scratch<float> scores((rows_ + 1) * kScoresStride);
      for (int64_t unit = begin; unit < end; ++unit) run_span(unit, scores.data());
    });
    context.parallel_for(groups_ * rows_, spans_ * a_.value_features / 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) merge(i / rows_, i % rows_);
    });
  }

 private:
  struct Query {
    int64_t batch;
    int64_t head;
    int64_t index;
  };

  Query query_of(int64_t group, int64_t row) const {
    return {group / a_.key_heads, group % a_.key_heads * sharing_heads_ + row / a_.queries, row % a_.queries};
  }

  // Fills `visible_`, and returns the keys that any query sees.
  ItemRange find_visible() const {
    MaskScanner masks(a_);
    ItemRange seen{a_.keys, 0};
    for (int64_t i = 0; i < groups_ * rows_; ++i) {
      const Query query = query_of(i / rows_, i % rows_);
      visible_[i] = masks.find_visible(query.batch, query.head, query.index);
      seen = {std::min(seen.begin, visible_[i].begin), std::max(seen.end, visible_[i].end)};
    }
    return seen;
  }

  // Scales and masks one query's scores, as SoftmaxBlock describes. `buffer` has room for as many.
  void scale_and_mask(float* scores, float* buffer, const Query& query, const VisibleKeys& visible,
                      ItemRange keys) const {
    const int64_t count = keys.size();
    const auto apply = [&](PointwiseOp op) { simd_.float_pointwise(op)({scores, {scores}, count}); };
    const auto scale = [&](float factor) {
      for (int64_t j = 0; j < count; ++j) scores[j] *= factor;
    };
    const auto read = [&](const Operand& mask, float if_true, float if_false) {
      read_mask_row(buffer, mask, mask_row(mask, query.batch, query.head, query.index), keys.begin, count,
                    if_true, if_false);
    };
    scale(a_.cap == 0 ? a_.scale : a_.scale / a_.cap);
    if (a_.cap != 0) {
      apply(PointwiseOp::tanh);
      scale(a_.cap);
    }
    if (!visible.is_unmasked && a_.mask) {
      read(*a_.mask, 0, kMinusInfinity);
      for (int64_t j = 0; j < count; ++j) scores[j] += buffer[j];
    }
    if (!visible.is_unmasked && a_.keep) {
      read(*a_.keep, 1, 0);
      for (int64_t j = 0; j < count; ++j) scores[j] = buffer[j] == 0 ? a_.fill : scores[j];
    }
    const auto in_span = [&](int64_t key) { return std::clamp(key, keys.begin, keys.end) - keys.begin; };
    std::fill(scores, scores + in_span(visible.begin), kMinusInfinity);
    std::fill(scores + in_span(visible.end), scores + count, kMinusInfinity);
  }

  void run_span(int64_t unit, float* scores) const {
    const int64_t group = unit / spans_;
    const std::span<const VisibleKeys> visible(visible_.data() + group * rows_, rows_);
    const int64_t start = (first_span_ + unit % spans_) * kSpan;
    const ItemRange keys{std::max(start, std::ranges::min(visible, {}, &VisibleKeys::begin).begin),
                         std::min(start + kSpan, std::ranges::max(visible, {}, &VisibleKeys::end).end)};
    const std::span states(states_.data() + unit * rows_, rows_);
    float* const results = results_.data() + unit * rows_ * a_.value_features;
    std::ranges::fill(states, RunningSoftmax{kMinusInfinity, 0, 1});
    if (keys.size() <= 0) {
      std::fill_n(results, rows_ * a_.value_features, 0.0F);
      return;
    }

    const int64_t batch = group / a_.key_heads;
    const float* const key_rows = a_.key.row(batch, group % a_.key_heads, keys.begin);
    for (int64_t row = 0; row < rows_; ++row) {
      const Query query = query_of(group, row);
      float* const own = scores + row * kScoresStride;
      simd_.dot_products(own, keys.size(), a_.query.row(batch, query.head, query.index), key_rows,
                         a_.key.row_stride(), a_.features);
      scale_and_mask(own, scores + rows_ * kScoresStride, query, visible[row], keys);
    }
    simd_.softmax_block(scores, kScoresStride, keys.size(), 1, states);

    const MicroKernel& kernel = *simd_.default_micro_kernel(NumberFormat::float32);
    const Segment all_keys{0, keys.size()};
    const float* const value_rows = a_.value.row(batch, group % a_.key_heads, keys.begin);
    const int64_t width = kernel.tile.columns;
    const int64_t joined_width = kernel.panels_at_once(rows_) * width;
    for (int64_t j = 0; j < a_.value_features;) {
      const int64_t rest = a_.value_features - j;
      const int64_t columns = joined_width <= rest ? joined_width : std::min(width, rest);
      kernel.multiply({.rows = rows_,
                       .columns = columns,
                       .a = as_words(scores),
                       .lda = kScoresStride,
                       .segments = {&all_keys, 1},
                       .b = as_words(value_rows + j),
                       .ldb = a_.value.row_stride(),
                       .panel_stride = width,
                       .c = results + j,
                       .ldc = a_.value_features});
      j += columns;
    }
  }

  void merge(int64_t group, int64_t row) const {
    const int64_t features = a_.value_features;
    const auto index = [&](int64_t span) { return (group * spans_ + span) * rows_ + row; };
    float max = kMinusInfinity;
    for (int64_t span = 0; span < spans_; ++span) max = std::max(max, states_[index(span)].max);
    const Query query = query_of(group, row);
    float* __restrict const out = a_.out.row(query.batch, query.head, query.index);
    std::fill_n(out, features, 0.0F);
    float sum = 0;
    for (int64_t span = 0; span < spans_; ++span) {
      const RunningSoftmax& state = states_[index(span)];
      const float factor = state.max == max ? 1 : std::exp(state.max - max);
      const float* const result = results_.data() + index(span) * features;
      sum += state.sum * factor;
      for (int64_t j = 0; j < features; ++j) out[j] += result[j] * factor;
    }
    const float normalizer = sum == 0 && a_.safe ? 0 : 1 / sum;
    for (int64_t j = 0; j < features; ++j) out[j] *= normalizer;
  }

  const Kernels& simd_ = kernels();
  const Attention& a_;
  int64_t sharing_heads_;
  int64_t rows_;  // In a group.
  int64_t groups_;
  Scratch<VisibleKeys> visible_;  // [groups, rows]
  ItemRange seen_;
  int64_t first_span_;
  int64_t spans_;
  Scratch<RunningSoftmax> states_;  // [groups, spans, rows]
  Scratch<float> results_;          // [groups, spans, rows, features]
};

}  // namespace

void attend_by_keys(const Context& context, const Attention& a) { SpanAttention(a).run(context); }

}  // namespace taper::detail::cpu
