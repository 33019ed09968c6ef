// Attention of a few queries to the pages of a cache. Reading the pages is all the cost, so the query heads
// that share a head of keys go through it together, and the threads share the work of all sequences.
//
// The keys are cut into spans at fixed places. Each span gives each query a maximum, a sum and a result, and
// those are merged in order. So a result depends neither on the threads nor on the other sequences.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels/attention/masks.h"
#include "backends/cpu/kernels/kernels.h"
#include "text/execution/packed_attention.h"

namespace taper::text {
namespace {

constexpr int64_t kSpanPages = 2;
constexpr int64_t kSpanTokens = kSpanPages * kPageTokens;
// Rows that lie a multiple of 512 bytes apart would crowd into a few sets of L1.
constexpr int64_t kScoreMargin = 16;
constexpr int64_t kScoreStride = kSpanTokens + kScoreMargin;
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
      const Scratch<float> memory(floats_of_thread());
      const Span first = span_of(work_.data(), begin);
      Span span = first;
      for (int64_t unit = begin; unit < end; ++unit) {
        const bool is_last = unit + 1 == end;
        const Span next = is_last ? first : span_of(span.work, unit + 1);
        // The heads of the next layer follow those of this one, and this thread will get the same units.
        run_span(span, distances_to(span, next, next.head + (is_last ? cache_.heads : 0)), memory.data());
        span = next;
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

  struct Span {
    const GroupWork* work;
    int64_t index;  // Among the units of its group.
    int64_t head;
    ItemRange keys;
  };

  // The unit belongs to `work`, or to a later group.
  Span span_of(const GroupWork* work, int64_t unit) const {
    while (unit >= work->first_unit + cache_.heads * work->spans) ++work;
    const int64_t index = unit - work->first_unit;
    const int64_t start = (work->first_key / kSpanTokens + index % work->spans) * kSpanTokens;
    return {work,
            index,
            index / work->spans,
            {std::max(start, work->first_key), std::min(start + kSpanTokens, work->group->keys)}};
  }

  // For each page of a span, how many bytes from its head of keys lies the one that is read in its place
  // next.
  using Distances = std::array<intptr_t, kSpanPages>;

  Distances distances_to(const Span& span, const Span& next, int64_t next_head) const {
    const auto address = [&](const Span& of, int64_t head, int64_t page) {
      const int64_t token =
          std::min(of.keys.begin / kSpanTokens * kSpanTokens + page * kPageTokens, of.keys.end - 1);
      const Page& found = *(*of.work->group->pages)[token / kPageTokens];
      return reinterpret_cast<intptr_t>(found.keys(cache_, 0)) +
             head * cache_.head_words() * intptr_t{sizeof(float)};
    };
    Distances distances;
    for (int64_t page = 0; page < kSpanPages; ++page)
      distances[page] = address(next, next_head, page) - address(span, span.head, page);
    return distances;
  }

  // Returns the head and the index in its group of the query that a row stands for.
  std::pair<int64_t, int64_t> query_of(int64_t key_head, int64_t row) const {
    return {key_head * sharing_ + row % sharing_, row / sharing_};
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

  // One span of one head.
  struct Unit {
    intptr_t ahead_of(ItemRange tokens) const { return distances[tokens.begin / kPageTokens % kSpanPages]; }
    // The words that take the place of these ones in the next unit. They may lie outside any page.
    std::span<const cpu::Word> next_words(ItemRange tokens, const float* words, int64_t count) const {
      return {reinterpret_cast<const cpu::Word*>(reinterpret_cast<intptr_t>(words) + ahead_of(tokens)),
              static_cast<size_t>(count)};
    }

    const Pages& pages;
    int64_t head;
    ItemRange keys;
    int64_t rows;
    const float* queries;  // [rows, features]
    float* scores;         // [rows, keys]. The value before each row and the one after it may be written.
    float* results;        // [rows, features]
    float* panel_sums;     // Room for [rows, max_panel_width].
    Distances distances;
  };

  void score(const Unit& unit) const {
    const int64_t features = cache_.key_features;
    const cpu::Segment all_features{0, features};
    for_page_parts(unit.pages, unit.keys, simd_.max_panel_width, [&](const Page& page, ItemRange part) {
      const int64_t slot = part.begin % kPageTokens;
      float* const scores = unit.scores + (part.begin - unit.keys.begin);
      if (cache_.is_bfloat16) {
        cpu::LowPrecisionPanel panel = page.key_panel(cache_, unit.head, slot);
        panel.columns = slot % panel.width + part.size();
        simd_.multiply_widening(unit.panel_sums, unit.queries, features, unit.rows, panel, features,
                                unit.ahead_of(part));
        return simd_.gather_rows(scores, kScoreStride, unit.panel_sums + slot % panel.width, panel.width,
                                 nullptr, unit.rows, part.size());
      }
      kernel_.multiply({.rows = unit.rows,
                        .columns = part.size(),
                        .a = cpu::as_words(unit.queries),
                        .lda = features,
                        .segments = {&all_features, 1},
                        .b = cpu::as_words(page.keys(cache_, unit.head) + slot),
                        .ldb = kPageTokens,
                        .c = scores,
                        .ldc = kScoreStride,
                        .prefetch = unit.next_words(part, page.keys(cache_, unit.head) + slot * features,
                                                    part.size() * features)});
    });
  }

  // Adds the values of some tokens of a page, for the features from `feature` on that fill a panel.
  void add_values(const Unit& unit, const Page& page, ItemRange tokens, int64_t feature) const {
    const int64_t features = cache_.value_features;
    const int64_t slot = tokens.begin % kPageTokens;
    const float* const weights = unit.scores + (tokens.begin - unit.keys.begin);
    float* const results = unit.results + feature;
    if (cache_.is_bfloat16) {
      cpu::LowPrecisionPanel panel = page.value_panel(cache_, unit.head, feature);
      panel.data += slot / 2 * panel.width;
      simd_.multiply_widening(unit.panel_sums, weights - slot % 2, kScoreStride, unit.rows, panel,
                              round_up(slot % 2 + tokens.size(), 2), unit.ahead_of(tokens));
      for (int64_t row = 0; row < unit.rows; ++row) {
        float* __restrict const out = results + row * features;
        const float* __restrict const sums = unit.panel_sums + row * panel.width;
        for (int64_t j = 0; j < panel.width; ++j) out[j] += sums[j];
      }
      return;
    }
    const cpu::Segment all_tokens{0, tokens.size()};
    const int64_t columns = std::min(features - feature, simd_.max_panel_width);
    const float* const values = page.values(cache_, unit.head) + slot * features;
    kernel_.multiply(
        {.rows = unit.rows,
         .columns = columns,
         .a = cpu::as_words(weights),
         .lda = kScoreStride,
         .segments = {&all_tokens, 1},
         .b = cpu::as_words(values + feature),
         .ldb = features,
         .c = results,
         .ldc = features,
         .partial = results,
         .ldp = features,
         .prefetch = unit.next_words(tokens, values + feature * tokens.size(), columns * tokens.size())});
  }

  int64_t floats_of_thread() const {
    return kScoreMargin + (totals_.most_rows + 1) * kScoreStride +
           totals_.most_rows * (simd_.max_panel_width + cache_.key_features);
  }

  // Meanwhile it prefetches the words that lie at `distances` from those that it reads.
  void run_span(const Span& span, const Distances& distances, float* memory) const {
    const GroupWork& work = *span.work;
    const QueryGroup& group = *work.group;
    const int64_t head = span.head;
    const ItemRange keys = span.keys;
    if (a_.layer.kind == AttentionLayer::Kind::cached)
      write_pages(*group.pages, cache_, head,
                  {std::max(keys.begin, group.keys - group.rows.size()), keys.end}, a_.new_rows(group));

    float* const scores = memory + kScoreMargin;
    float* const panel_sums = scores + (work.rows + 1) * kScoreStride;
    float* const queries = panel_sums + work.rows * simd_.max_panel_width;
    for (int64_t row = 0; row < work.rows; ++row) {
      const auto [query_head, query] = query_of(head, row);
      std::copy_n(a_.query.row(0, query_head, group.rows.begin + query), cache_.key_features,
                  queries + row * cache_.key_features);
    }
    const int64_t first_result = work.first_result + span.index * work.rows;
    const Unit unit{*group.pages,
                    head,
                    keys,
                    work.rows,
                    queries,
                    scores,
                    results_.data() + first_result * cache_.value_features,
                    panel_sums,
                    distances};
    score(unit);

    const std::span states(states_.data() + first_result, work.rows);
    std::ranges::fill(states, cpu::RunningSoftmax{kNoScore, 0, 1});
    const float scale = adjust_scores(work, head, keys, scores);
    simd_.softmax_block(scores, kScoreStride, keys.size(), scale, states);
    for (int64_t row = 0; row < work.rows; ++row) {
      states[row].max *= scale;
      // A word of bfloat16 values may hold a token from outside the span.
      scores[row * kScoreStride - 1] = scores[row * kScoreStride + keys.size()] = 0;
    }

    std::fill_n(unit.results, work.rows * cache_.value_features, 0.0F);
    for_page_parts(unit.pages, keys, kPageTokens, [&](const Page& page, ItemRange part) {
      for (int64_t feature = 0; feature < cache_.value_features; feature += simd_.max_panel_width)
        add_values(unit, page, part, feature);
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
