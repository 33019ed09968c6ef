#include "backends/cpu/kernels/attention.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/machine.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kQueryBlock = 48;
constexpr int64_t kKeyBlock = 512;  // A multiple of every panel width.
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
// Beside any ordinary score, one this low has a weight of exactly 0.
constexpr float kHidden = -1e30F;

// The keys [begin, end) that count for one query. If it is `plain`, the masks leave all of those as they are.
struct Reach {
  int64_t begin, end;
  bool plain;
};

template <class T, class Counts, class Plain>
Reach scan(const T* row, int64_t stride, int64_t keys, Counts counts, Plain plain) {
  Reach reach{0, keys, true};
  while (reach.end > 0 && !counts(row[(reach.end - 1) * stride])) --reach.end;
  // With none that counts, the answer depends on just how each is masked.
  if (reach.end == 0) return {0, keys, false};
  while (!counts(row[reach.begin * stride])) ++reach.begin;
  int changed = 0;  // Counted to the end, so that the compiler vectorizes it.
  for (int64_t j = reach.begin; j < reach.end; ++j) changed |= plain(row[j * stride]) ? 0 : 1;
  reach.plain = changed == 0;
  return reach;
}

// One thread's buffers, with what it has learned of the last head's keys and masks.
class Worker {
 public:
  explicit Worker(const Attention& a)
      : a_(a),
        width_(simd_.max_panel_width),
        value_width_(panel_width(a.value_features)),
        // A query or two, as in decoding, reads each key too seldom to repay packing.
        pack_(a.queries > 2 || a.value_features % simd_.lanes != 0),
        pairs_(a.may_round && simd_.multiply_pairs && a.queries > 16 && a.features % 2 == 0 &&
               a.value_features % simd_.lanes == 0),
        block_(std::min(kKeyBlock, round_up(a.keys, width_))),
        lds_(block_ + (block_ % 256 == 0 ? kSplat : 0)),
        keys_(pack_ ? round_up(a.keys, width_) * a.features : 0),
        values_(pack_ ? padded_keys() * round_up(a.value_features, value_width_) : 0),
        rounded_(pairs_ ? std::max(kQueryBlock, width_) * a.features / 2 : 0),
        scores_(kQueryBlock * lds_),
        known_(a.queries) {
    std::fill_n(known_.data(), a.queries, Known{});
  }

  void run(int64_t batch, int64_t head, int64_t first, int64_t rows) {
    int64_t begin = a_.keys;
    int64_t end = 0;
    bool plain = a_.scale > 0;
    for (int64_t query = first; query < first + rows; ++query) {
      const Reach& reach = find_reach(batch, head, query);
      begin = std::min(begin, reach.begin / width_ * width_);
      end = std::max(end, reach.end);
      plain = plain && reach.plain;
    }
    end = std::min(round_up(end, kSplat), a_.causal ? std::min(first + rows, a_.keys) : a_.keys);
    select_head(batch, head / (a_.heads / a_.key_heads), end);
    float* out = a_.out.row(batch, head, first);
    const int64_t ldo = a_.out.strides[2];
    std::array<RunningSoftmax, kQueryBlock> state;
    state.fill({kMinusInfinity, 0, 1});
    for (int64_t key = begin; key < end; key += block_) {
      const int64_t count = std::min(block_, end - key);
      compute_scores(a_.query.row(batch, head, first), rows, key, count);
      for (int64_t i = 0; i < rows; ++i)
        apply_masks(scores_.data() + i * lds_, batch, head, first + i, key, count, plain);
      simd_.softmax_block(scores_.data(), lds_, count, plain ? a_.scale : 1, std::span(state).first(rows));
      if (key > begin) scale_rows(out, rows, [&](int64_t i) { return state[i].rescale; });
      add_values(out, ldo, rows, key, count, key > begin);
    }
    scale_rows(out, rows, [&](int64_t i) { return state[i].sum == 0 && a_.safe ? 0 : 1 / state[i].sum; });
  }

 private:
  struct Known {
    const std::byte* row;
    Reach reach;
  };

  int64_t padded_keys() const { return pairs_ ? round_up(a_.keys, 2) : a_.keys; }

  static const std::byte* row_of(const Operand& mask, int64_t batch, int64_t head, int64_t query) {
    return mask.at(batch * mask.strides[0] + head * mask.strides[1] + query * mask.strides[2]);
  }

  // Heads mostly share their masks, so a row is scanned once.
  const Reach& find_reach(int64_t batch, int64_t head, int64_t query) {
    const int64_t keys = a_.causal ? std::min(a_.keys, query + 1) : a_.keys;
    const Operand* mask = a_.mask ? a_.mask : a_.keep;
    Known& known = known_[query];
    if (!mask || (a_.keep && (a_.mask || a_.fill > kHidden))) return known.reach = {0, keys, !mask};
    const std::byte* row = row_of(*mask, batch, head, query);
    if (std::exchange(known.row, row) == row) return known.reach;
    if (query > 0 && known_[query - 1].row == row && !a_.causal) return known.reach = known_[query - 1].reach;
    const auto is_set = [](uint8_t flag) { return flag != 0; };
    if (mask->dtype == DType::bool_)
      return known.reach =
                 scan(reinterpret_cast<const uint8_t*>(row), mask->strides[3], keys, is_set, is_set);
    return known.reach = scan(
               reinterpret_cast<const float*>(row), mask->strides[3], keys,
               [](float bias) { return !(bias <= kHidden); }, [](float bias) { return bias == 0; });
  }

  // Scores that are not `plain` are scaled here too.
  void apply_masks(float* scores, int64_t batch, int64_t head, int64_t query, int64_t key, int64_t count,
                   bool plain) const {
    const int64_t seen = a_.causal ? std::clamp<int64_t>(query + 1 - key, 0, count) : count;
    if (plain) {
      const Reach& reach = known_[query].reach;
      for (int64_t j = 0, end = std::min(reach.begin - key, seen); j < end; ++j) scores[j] += kMinusInfinity;
      for (int64_t j = std::max<int64_t>(reach.end - key, 0); j < seen; ++j) scores[j] += kMinusInfinity;
    } else {
      const auto each = [&]<class T>(const Operand& mask, T /*type*/, auto change) {
        const int64_t stride = mask.strides[3];
        const T* row = reinterpret_cast<const T*>(row_of(mask, batch, head, query)) + key * stride;
        for (int64_t j = 0; j < seen; ++j) scores[j] = change(scores[j], row[j * stride]);
      };
      const float scale = a_.scale;
      const float fill = a_.fill;
      if (!a_.mask) {
        for (int64_t j = 0; j < seen; ++j) scores[j] *= scale;
      } else if (a_.mask->dtype == DType::bool_) {
        each(*a_.mask, uint8_t{},
             [&](float s, uint8_t flag) { return s * scale + (flag != 0 ? 0 : kMinusInfinity); });
      } else if (a_.mask->strides[3] == 1) {
        const float* bias = reinterpret_cast<const float*>(row_of(*a_.mask, batch, head, query)) + key;
        add_({scores, {bias, scores}, seen, {{scale}}});
      } else {
        each(*a_.mask, float{}, [&](float s, float bias) { return s * scale + bias; });
      }
      if (a_.keep) each(*a_.keep, uint8_t{}, [&](float s, uint8_t flag) { return flag != 0 ? s : fill; });
    }
    std::fill(scores + seen, scores + count, kMinusInfinity);
  }

  // Packs the head's keys and values as far as `end`.
  void select_head(int64_t batch, int64_t head, int64_t end) {
    const float* key = a_.key.row(batch, head, 0);
    const float* value = a_.value.row(batch, head, 0);
    if (key != key_ || value != value_) packed_ = 0;
    key_ = key;
    value_ = value;
    const int64_t ldk = a_.key.strides[2];
    const int64_t ldv = a_.value.strides[2];
    for (; pack_ && packed_ < end; packed_ += width_) {
      const int64_t count = std::min(width_, a_.keys - packed_);
      if (pairs_) {
        pack_pairs(key + packed_ * ldk, value + packed_ * ldv, count);
        continue;
      }
      pack_panel(keys_.data() + packed_ * a_.features, width_, {key + packed_ * ldk, 1, ldk}, a_.features,
                 count);
      for (int64_t j = 0; j < a_.value_features; j += value_width_) {
        pack_panel(values_.data() + j * a_.keys + packed_ * value_width_, value_width_,
                   {value + packed_ * ldv + j, ldv, 1}, count, std::min(value_width_, a_.value_features - j));
      }
    }
  }

  // Into `rounded_`.
  void round_rows(const float* first, int64_t stride, int64_t rows) {
    for (int64_t i = 0; i < rows; ++i)
      simd_.round_to_pairs(rounded_.data() + i * a_.features / 2, first + i * stride, a_.features);
  }

  // A word holds two features of a key, or one feature of two values.
  void pack_pairs(const float* key, const float* value, int64_t count) {
    const int64_t words = a_.features / 2;
    round_rows(key, a_.key.strides[2], count);
    pack_panel(keys_.data() + packed_ * words, width_, {rounded_.data(), 1, words}, words, count);
    for (int64_t j = 0; j < a_.value_features; j += value_width_) {
      const int64_t columns = std::min(value_width_, a_.value_features - j);
      for (int64_t i = 0; i < count; i += 2) {
        const float* first = value + i * a_.value.strides[2] + j;
        simd_.pair_rows(values_.data() + (j * padded_keys() + (packed_ + i) * value_width_) / 2, first,
                        i + 1 < count ? first + a_.value.strides[2] : nullptr, columns);
      }
    }
  }

  void compute_scores(const float* query, int64_t rows, int64_t key, int64_t count) {
    const int64_t depth = pairs_ ? a_.features / 2 : a_.features;
    const int64_t ldq = pairs_ ? depth : a_.query.strides[2];
    if (pairs_) {
      round_rows(query, a_.query.strides[2], rows);
      query = rounded_.data();
    }
    const int64_t ldk = a_.key.strides[2];
    for (int64_t i = 0; !pack_ && i < rows; ++i)
      simd_.dots(scores_.data() + i * lds_, count, query + i * ldq, key_ + key * ldk, ldk, a_.features);
    const Segment features{0, depth};
    for (int64_t j = 0; pack_ && j < count; j += width_) {
      product_({.rows = rows,
                .columns = std::min(width_, round_up(count - j, simd_.lanes)),
                .a = query,
                .lda = ldq,
                .segments = {&features, 1},
                .b = keys_.data() + (key + j) * depth,
                .ldb = width_,
                .c = scores_.data() + j,
                .ldc = lds_,
                .has_more = true});
    }
  }

  void add_values(float* out, int64_t ldo, int64_t rows, int64_t key, int64_t count, bool accumulate) {
    const int64_t each = pairs_ ? 2 : 1;
    for (int64_t i = 0; pairs_ && i < rows; ++i)
      simd_.round_to_pairs(scores_.data() + i * lds_, scores_.data() + i * lds_, count);
    const Segment keys{0, ceil_div(count, each)};
    const int64_t ldv = pack_ ? value_width_ : a_.value.strides[2];
    const int64_t span = value_width_ == width_ && !pairs_ ? simd_.span(rows) * width_ : value_width_;
    for (int64_t j = 0, columns = 0; j < a_.value_features; j += columns) {
      columns = j + span <= a_.value_features ? span : std::min(value_width_, a_.value_features - j);
      const float* panel = pack_ ? values_.data() + j * padded_keys() / each : value_ + j;
      product_({.rows = rows,
                .columns = columns,
                .a = scores_.data(),
                .lda = lds_,
                .segments = {&keys, 1},
                .b = panel + key / each * ldv,
                .ldb = ldv,
                .panel_stride = value_width_ * (pack_ ? a_.keys : 1),
                .c = out + j,
                .ldc = ldo,
                .partial = accumulate ? out + j : nullptr,
                .ldp = ldo,
                .has_more = true});
    }
  }

  template <class Factor>
  void scale_rows(float* out, int64_t rows, Factor factor) const {
    alignas(64) std::array<float, kQueryBlock * kSplat> factors;
    for (int64_t i = 0; i < rows; ++i) std::fill_n(factors.data() + i * kSplat, kSplat, factor(i));
    const int64_t ldo = a_.out.strides[2];
    multiply_({out,
               {StridedOperand(out, ldo), StridedOperand(factors.data(), kSplat, false)},
               a_.value_features,
               kUnit,
               rows,
               ldo});
  }

  const Attention& a_;
  const Kernels& simd_ = kernels();
  PointwiseFunction add_ = simd_.step(PointwiseOp::add), multiply_ = simd_.step(PointwiseOp::mul);
  int64_t width_, value_width_;
  bool pack_, pairs_;
  void (*product_)(const Strip&) = pairs_ ? simd_.multiply_pairs : simd_.multiply;
  int64_t block_, lds_;
  Scratch<float> keys_, values_, rounded_, scores_;
  Scratch<Known> known_;
  const float* key_ = nullptr;
  const float* value_ = nullptr;
  int64_t packed_ = 0;
};

}  // namespace

void attend(const Context& context, const Attention& a) {
  const int64_t cost = a.keys * (a.features + a.value_features + 32) / 8;
  const int64_t heads = a.batch * a.heads;
  const int64_t block = round_up(ceil_div(a.queries, ceil_div(a.queries, kQueryBlock)), 6);
  const auto run = [&](int64_t unit, int64_t end) {
    Worker worker(a);
    while (unit < end) {
      const int64_t head = unit / a.queries;
      const int64_t first = unit % a.queries;
      const int64_t rows = std::min({block, a.queries - first, end - unit});
      worker.run(head / a.heads, head % a.heads, first, rows);
      unit += rows;
    }
  };
  // Cutting a short head would pack its keys twice.
  context.parallel_for(heads * a.queries, cost, run, a.queries <= 8 * kQueryBlock ? a.queries : block);
}

}  // namespace taper::detail::cpu
