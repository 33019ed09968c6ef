// Attention of a few queries to the pages of a cache. Reading the pages is all the cost, so the query heads
// that share a head of keys go through it together, and the threads share the work of all sequences.
//
// The keys are cut into spans at fixed places. Each span gives each query a maximum, a sum and a result, and
// those are merged in order. So a result depends neither on the threads nor on the other sequences.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels/attention/masks.h"
#include "backends/cpu/kernels/kernels.h"
#include "text/execution/packed_attention.h"

namespace taper::text {
namespace {

constexpr int64_t kSpanTokens = 2 * kPageTokens;
// Rows that lie a multiple of 512 bytes apart would crowd into a few sets of L1.
constexpr int64_t kScoreStride = kSpanTokens + 16;
constexpr float kNoScore = -std::numeric_limits<float>::infinity();

class PagedAttention {
 public:
  PagedAttention(const AttentionOperands& a, std::span<const QueryGroup* const> groups)
      : a_(a),
        cache_(a.layer.cache),
        sharing_(a.heads / cache_.heads),
        work_(groups.size()),
        totals_(lay_out(groups)),
        states_(totals_.results),
        results_(totals_.results * cache_.value_features) {}

  void run(const Context& context) const {
    const int64_t features = cache_.key_features + cache_.value_features;
    // A key that comes from memory costs about as much as its arithmetic for three queries.
    const int64_t cost = totals_.keys / totals_.units * (features + 32) * (totals_.most_rows + 3) / 8;
    context.parallel_for(totals_.units, cost, [&](int64_t begin, int64_t end) {
      const Scratch<float> scores((totals_.most_rows + 1) * kScoreStride);
      const Scratch<int64_t> query_offsets(totals_.most_rows);
      const GroupWork* work = work_.data();
      for (int64_t unit = begin; unit < end; ++unit) {
        while (unit >= work->first_unit + cache_.heads * work->spans) ++work;
        run_span(*work, unit - work->first_unit, scores.data(), query_offsets.data());
      }
    });
    const int64_t heads = totals_.groups * cache_.heads;
    context.parallel_for(heads, totals_.results * cache_.value_features / heads / 4,
                         [&](int64_t begin, int64_t end) {
                           for (int64_t i = begin; i < end; ++i)
                             merge(work_[i / cache_.heads], i % cache_.heads);
                         });
  }

 private:
  // A unit of work is one span of one head of keys.
  struct GroupWork {
    const QueryGroup* group;
    const StepMask* mask;  // Null if there is nothing to apply.
    int64_t first_key;
    int64_t spans;
    int64_t rows;  // The queries of all heads that share a head of keys.
    int64_t first_unit;
    int64_t first_result;  // The group's results are [heads, spans, rows].
  };

  struct Totals {
    int64_t groups = 0;
    int64_t units = 0;
    int64_t keys = 0;
    int64_t results = 0;
    int64_t most_rows = 0;
  };

  Totals lay_out(std::span<const QueryGroup* const> groups) const {
    Totals totals;
    for (const QueryGroup* group : groups) {
      const StepMask* mask = group->masks.empty() ? nullptr : &group->masks[a_.layer.mask];
      const int64_t first_key = mask ? mask->first_key : 0;
      const int64_t spans = ceil_div(group->keys, kSpanTokens) - first_key / kSpanTokens;
      const int64_t rows = sharing_ * group->rows.size();
      work_[totals.groups++] = {
        group,         mask && mask->tensor.defined() ? mask : nullptr, first_key, spans, rows, totals.units,
        totals.results};
      totals.units += cache_.heads * spans;
      totals.keys += cache_.heads * (group->keys - first_key);
      totals.results += cache_.heads * spans * rows;
      totals.most_rows = std::max(totals.most_rows, rows);
    }
    return totals;
  }

  // Returns the head and the index in its group of the query that a row stands for.
  std::pair<int64_t, int64_t> query_of(int64_t key_head, int64_t row) const {
    return {key_head * sharing_ + row % sharing_, row / sharing_};
  }

  // Multiplies a strip of any width.
  void multiply(cpu::Strip strip) const {
    const int64_t width = kernel_.tile.columns;
    for (int64_t left = strip.columns; left > 0; left -= width) {
      strip.columns = std::min(left, width);
      kernel_.multiply(strip);
      strip.prefetch = {};
      strip.b += width;
      strip.c += width;
      if (strip.partial) strip.partial += width;
    }
  }

  // Scales the scores, and applies the cap and the mask. It returns the scale that is left for the softmax.
  float adjust_scores(const GroupWork& work, int64_t head, ItemRange keys, float* scores) const {
    const AttentionLayer& layer = a_.layer;
    if (!work.mask && layer.cap == 0 && layer.scale > 0) return layer.scale;
    const int64_t count = keys.size();
    float* const bias = scores + work.rows * kScoreStride;
    for (int64_t row = 0; row < work.rows; ++row) {
      float* const own = scores + row * kScoreStride;
      float factor = layer.scale;
      if (layer.cap != 0) {
        for (int64_t j = 0; j < count; ++j) own[j] *= layer.scale / layer.cap;
        simd_.float_pointwise(PointwiseOp::tanh)({own, {own}, count});
        factor = layer.cap;
      }
      if (work.mask) {
        const auto [query_head, query] = query_of(head, row);
        const cpu::Operand& mask = work.mask->operand;
        cpu::read_mask_row(bias, mask, cpu::mask_row(mask, 0, query_head, query), keys.begin, count, 0,
                           kNoScore);
      } else {
        std::fill_n(bias, count, 0.0F);
      }
      for (int64_t j = 0; j < count; ++j) own[j] = own[j] * factor + bias[j];
    }
    return 1;
  }

  void run_span(const GroupWork& work, int64_t unit, float* scores, int64_t* query_offsets) const {
    const QueryGroup& group = *work.group;
    const int64_t head = unit / work.spans;
    const int64_t start = (work.first_key / kSpanTokens + unit % work.spans) * kSpanTokens;
    const ItemRange keys{std::max(start, work.first_key), std::min(start + kSpanTokens, group.keys)};
    if (a_.layer.kind == AttentionLayer::Kind::cached)
      write_pages(*group.pages, cache_, head,
                  {std::max(keys.begin, group.keys - group.rows.size()), keys.end}, a_.new_rows(group));

    for (int64_t row = 0; row < work.rows; ++row) {
      const auto [query_head, query] = query_of(head, row);
      query_offsets[row] = a_.query.row(0, query_head, group.rows.begin + query) - a_.query.data;
    }
    const cpu::Segment features{0, cache_.key_features};
    for_pages(*group.pages, keys, [&](const Page& page, ItemRange part) {
      const int64_t slot = part.begin % kPageTokens;
      multiply({.rows = work.rows,
                .columns = part.size(),
                .a = cpu::as_words(a_.query.data),
                .lda = 0,
                .row_offsets = query_offsets,
                .segments = {&features, 1},
                .b = cpu::as_words(page.keys(cache_, head) + slot),
                .ldb = kPageTokens,
                .c = scores + (part.begin - keys.begin),
                .ldc = kScoreStride});
    });

    const int64_t first_result = work.first_result + unit * work.rows;
    const std::span states(states_.data() + first_result, work.rows);
    std::ranges::fill(states, cpu::RunningSoftmax{kNoScore, 0, 1});
    const float scale = adjust_scores(work, head, keys, scores);
    simd_.softmax_block(scores, kScoreStride, keys.size(), scale, states);
    for (cpu::RunningSoftmax& state : states) state.max *= scale;

    float* const results = results_.data() + first_result * cache_.value_features;
    for_pages(*group.pages, keys, [&](const Page& page, ItemRange part) {
      const cpu::Segment tokens{0, part.size()};
      multiply(
          {.rows = work.rows,
           .columns = cache_.value_features,
           .a = cpu::as_words(scores + (part.begin - keys.begin)),
           .lda = kScoreStride,
           .segments = {&tokens, 1},
           .b = cpu::as_words(page.values(cache_, head) + part.begin % kPageTokens * cache_.value_features),
           .ldb = cache_.value_features,
           .c = results,
           .ldc = cache_.value_features,
           .partial = part.begin > keys.begin ? results : nullptr,
           .ldp = cache_.value_features});
    });
  }

  void merge(const GroupWork& work, int64_t head) const {
    const int64_t features = cache_.value_features;
    for (int64_t row = 0; row < work.rows; ++row) {
      const auto index = [&](int64_t span) {
        return work.first_result + (head * work.spans + span) * work.rows + row;
      };
      float max = kNoScore;
      for (int64_t span = 0; span < work.spans; ++span) max = std::max(max, states_[index(span)].max);
      float sum = 0;
      for (int64_t span = 0; span < work.spans; ++span) {
        cpu::RunningSoftmax& state = states_[index(span)];
        state.rescale = state.max == max ? 1 : std::exp(state.max - max);
        sum += state.sum * state.rescale;
      }
      const auto [query_head, query] = query_of(head, row);
      float* __restrict const out = a_.out.row(0, query_head, work.group->rows.begin + query);
      std::fill_n(out, features, 0.0F);
      for (int64_t span = 0; span < work.spans && sum != 0; ++span) {
        const float factor = states_[index(span)].rescale / sum;
        const float* const result = results_.data() + index(span) * features;
        for (int64_t j = 0; j < features; ++j) out[j] += result[j] * factor;
      }
    }
  }

  const cpu::Kernels& simd_ = cpu::kernels();
  const cpu::MicroKernel& kernel_ = *simd_.default_micro_kernel(cpu::NumberFormat::float32);
  const AttentionOperands& a_;
  const CacheLayer& cache_;
  int64_t sharing_;  // The query heads for each head of keys.
  Scratch<GroupWork> work_;
  Totals totals_;
  Scratch<cpu::RunningSoftmax> states_;
  Scratch<float> results_;
};

}  // namespace

void attend_to_pages(const Context& context, const AttentionOperands& operands,
                     std::span<const QueryGroup* const> groups) {
  PagedAttention(operands, groups).run(context);
}

}  // namespace taper::text
