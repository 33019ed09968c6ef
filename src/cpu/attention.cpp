#include "cpu/attention.h"

#include <algorithm>
#include <limits>

#include "base/memory.h"
#include "cpu/gemm.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kQueryBlock = 48;
constexpr int64_t kKeyBlock = 512;  // A multiple of every panel width.
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// One thread's buffers, and the packed keys and values of the head that it worked on last.
class Worker {
 public:
  explicit Worker(const Attention& a)
      : a_(a),
        simd_(kernels()),
        width_(simd_.max_panel_width),
        value_width_(panel_width(a.value_features)),
        // A query or two, as in decoding, reads each key too seldom to repay packing.
        pack_(a.queries > 2 || a.value_features % simd_.lanes != 0),
        block_(std::min(kKeyBlock, round_up(a.keys, width_))),
        keys_(pack_ ? round_up(a.keys, width_) * a.features : 0),
        values_(pack_ ? a.keys * round_up(a.value_features, value_width_) : 0),
        scores_((kQueryBlock + 1) * block_) {}

  void run(int64_t batch, int64_t head, int64_t first, int64_t rows) {
    select_head(batch, head / (a_.heads / a_.key_heads));
    float* out = a_.out.row(batch, head, first);
    const int64_t ldo = a_.out.strides[2];
    std::array<RunningSoftmax, kQueryBlock> state;
    state.fill({kMinusInfinity, 0});
    const int64_t keys = a_.causal ? std::min(a_.keys, first + rows) : a_.keys;
    for (int64_t key = 0; key < keys; key += block_) {
      const int64_t count = std::min(block_, keys - key);
      compute_scores(a_.query.row(batch, head, first), rows, key, count);
      for (int64_t i = 0; i < rows; ++i) {
        float* scores = scores_.data() + i * block_;
        const int64_t seen = a_.causal ? std::clamp<int64_t>(first + i + 1 - key, 0, count) : count;
        const float rescale = simd_.softmax_block(scores, seen, a_.scale,
                                                  mask_row(batch, head, first + i, key, seen), state[i]);
        std::fill(scores + seen, scores + count, 0.0F);
        if (key > 0 && rescale != 1) scale_row(out + i * ldo, rescale);
      }
      add_values(out, rows, key, count);
    }
    for (int64_t i = 0; i < rows; ++i) scale_row(out + i * ldo, state[i].sum == 0 ? 0 : 1 / state[i].sum);
  }

 private:
  void select_head(int64_t batch, int64_t head) {
    const float* key = a_.key.row(batch, head, 0);
    const float* value = a_.value.row(batch, head, 0);
    if (key == key_ && value == value_) return;
    key_ = key;
    value_ = value;
    if (!pack_) return;
    const int64_t ldk = a_.key.strides[2];
    for (int64_t j = 0; j < a_.keys; j += width_) {
      pack_panel(keys_.data() + j * a_.features, width_, {key + j * ldk, 1, ldk}, a_.features,
                 std::min(width_, a_.keys - j));
    }
    for (int64_t j = 0; j < a_.value_features; j += value_width_) {
      pack_panel(values_.data() + j * a_.keys, value_width_, {value + j, a_.value.strides[2], 1}, a_.keys,
                 std::min(value_width_, a_.value_features - j));
    }
  }

  void compute_scores(const float* query, int64_t rows, int64_t key, int64_t count) {
    const int64_t ldq = a_.query.strides[2];
    const int64_t ldk = a_.key.strides[2];
    for (int64_t i = 0; !pack_ && i < rows; ++i)
      simd_.dots(scores_.data() + i * block_, count, query + i * ldq, key_ + key * ldk, ldk, a_.features);
    const Segment features{0, a_.features};
    for (int64_t j = 0; pack_ && j < count; j += width_) {
      simd_.multiply({.rows = rows,
                      .columns = std::min(width_, count - j),
                      .a = query,
                      .lda = ldq,
                      .segments = {&features, 1},
                      .b = keys_.data() + (key + j) * a_.features,
                      .ldb = width_,
                      .c = scores_.data() + j,
                      .ldc = block_});
    }
  }

  void add_values(float* out, int64_t rows, int64_t key, int64_t count) {
    const Segment keys{0, count};
    const int64_t ldv = pack_ ? value_width_ : a_.value.strides[2];
    for (int64_t j = 0; j < a_.value_features; j += value_width_) {
      const float* panel = pack_ ? values_.data() + j * a_.keys : value_ + j;
      simd_.multiply({.rows = rows,
                      .columns = std::min(value_width_, a_.value_features - j),
                      .a = scores_.data(),
                      .lda = block_,
                      .segments = {&keys, 1},
                      .b = panel + key * ldv,
                      .ldb = ldv,
                      .c = out + j,
                      .ldc = a_.out.strides[2],
                      .accumulate = key > 0});
    }
  }

  const float* mask_row(int64_t batch, int64_t head, int64_t query, int64_t key, int64_t count) {
    if (!a_.mask) return nullptr;
    const Shape& s = a_.mask->strides;
    std::byte* from = a_.mask->at(batch * s[0] + head * s[1] + query * s[2] + key * s[3]);
    const bool is_bool = a_.mask->dtype == DType::bool_;
    if (!is_bool && s[3] == 1) return reinterpret_cast<const float*>(from);
    float* row = scores_.data() + kQueryBlock * block_;
    if (from == mask_from_ && count == mask_count_) return row;
    mask_from_ = from;
    mask_count_ = count;
    convert({reinterpret_cast<std::byte*>(row), DType::float32}, {from, a_.mask->dtype, s[3]}, count);
    for (int64_t j = 0; is_bool && j < count; ++j) row[j] = row[j] == 0 ? kMinusInfinity : 0;
    return row;
  }

  void scale_row(float* row, float factor) const {
    for (int64_t j = 0, count = a_.value_features; j < count; ++j) row[j] *= factor;
  }

  const Attention& a_;
  const Kernels& simd_;
  int64_t width_, value_width_;
  bool pack_;
  int64_t block_;
  Scratch<float> keys_, values_, scores_;
  const float* key_ = nullptr;
  const float* value_ = nullptr;
  const std::byte* mask_from_ = nullptr;
  int64_t mask_count_ = 0;
};

}  // namespace

void attend(const Context& context, const Attention& a) {
  const int64_t cost = a.keys * (a.features + a.value_features + 32) / 8;
  context.parallel_for(a.batch * a.heads * a.queries, cost, [&](int64_t unit, int64_t end) {
    Worker worker(a);
    while (unit < end) {
      const int64_t head = unit / a.queries;
      const int64_t first = unit % a.queries;
      const int64_t rows = std::min({kQueryBlock, a.queries - first, end - unit});
      worker.run(head / a.heads, head % a.heads, first, rows);
      unit += rows;
    }
  });
}

}  // namespace taper::detail::cpu
