// One thread takes all the queries that read a head's keys, a block at a time, and computes their whole rows
// of scores again. The gradients of keys and values are summed transposed, so that those rows serve as they
// lie.
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kQueryBlock = 64;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

class Worker {
 public:
  Worker(const Attention& a, const std::array<Heads, 3>& grads)
      : a_(a),
        grads_(grads),
        width_(simd_.max_panel_width),
        padded_(round_up(a.keys, width_)),
        lds_(padded_ + kSplat),
        ldk_(round_up(a.features, kSplat)),
        keys_(padded_ * a.features),
        values_(padded_ * a.value_features),
        key_rows_(a.keys * ldk_),
        weights_(kQueryBlock * lds_),
        changes_(kQueryBlock * lds_),
        turned_(kQueryBlock * std::max(a.features, a.value_features)),
        sums_((a.features + a.value_features) * lds_) {}

  void run(int64_t batch, int64_t key_head) {
    pack(keys_.data(), a_.key, batch, key_head, a_.features);
    pack(values_.data(), a_.value, batch, key_head, a_.value_features);
    simd_.copy_rows(key_rows_.data(), ldk_, a_.key.row(batch, key_head, 0), a_.key.strides[2], a_.keys,
                    a_.features);
    std::fill_n(sums_.data(), (a_.features + a_.value_features) * lds_, 0.0F);
    const int64_t group = a_.heads / a_.key_heads;
    const int64_t block = ceil_div(a_.queries, ceil_div(a_.queries, kQueryBlock));
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (int64_t first = 0; first < a_.queries; first += block)
        run_block(batch, head, first, std::min(block, a_.queries - first));
    }
    simd_.transpose(grads_[1].row(batch, key_head, 0), grads_[1].strides[2], sums_.data(), lds_, a_.features,
                    a_.keys);
    simd_.transpose(grads_[2].row(batch, key_head, 0), grads_[2].strides[2],
                    sums_.data() + a_.features * lds_, lds_, a_.value_features, a_.keys);
  }

 private:
  void pack(float* out, const Heads& heads, int64_t batch, int64_t head, int64_t features) const {
    for (int64_t j = 0; j < a_.keys; j += width_) {
      pack_panel(out + j * features, width_, {heads.row(batch, head, j), 1, heads.strides[2]}, features,
                 std::min(width_, a_.keys - j));
    }
  }

  // C = A * B, or C += A * B. The panels of B start `panel_step` floats apart for each column.
  void multiply(int64_t m, int64_t n, int64_t k, const float* a, int64_t lda, const float* b, int64_t ldb,
                int64_t panel_step, float* c, int64_t ldc, bool adds) const {
    const Segment run{0, k};
    for (int64_t j = 0; j < n; j += width_) {
      simd_.multiply({.rows = m,
                      .columns = std::min(width_, n - j),
                      .a = a,
                      .lda = lda,
                      .segments = {&run, 1},
                      .b = b + j * panel_step,
                      .ldb = ldb,
                      .c = c + j,
                      .ldc = ldc,
                      .partial = adds ? c + j : nullptr,
                      .ldp = ldc});
    }
  }

  template <class T, class Change>
  static void masked(float* row, int64_t count, const Operand& mask, const std::array<int64_t, 3>& at,
                     Change change) {
    const auto* m = reinterpret_cast<const T*>(
        mask.at(at[0] * mask.strides[0] + at[1] * mask.strides[1] + at[2] * mask.strides[2]));
    for (int64_t j = 0, stride = mask.strides[3]; j < count; ++j) row[j] = change(row[j], m[j * stride]);
  }

  void finish_scores(float* row, int64_t count, const std::array<int64_t, 3>& at) const {
    const float scale = a_.scale;
    const float fill = a_.fill;
    if (!a_.mask) {
      for (int64_t j = 0; j < count; ++j) row[j] *= scale;
    } else if (a_.mask->dtype == DType::bool_) {
      masked<uint8_t>(row, count, *a_.mask, at,
                      [=](float s, uint8_t on) { return s * scale + (on != 0 ? 0 : kMinusInfinity); });
    } else {
      masked<float>(row, count, *a_.mask, at, [=](float s, float bias) { return s * scale + bias; });
    }
    if (a_.keep)
      masked<uint8_t>(row, count, *a_.keep, at, [=](float s, uint8_t on) { return on != 0 ? s : fill; });
    if (a_.causal) std::fill(row + std::min(at[2] + 1, count), row + count, kMinusInfinity);
  }

  void run_block(int64_t batch, int64_t head, int64_t first, int64_t rows) {
    const int64_t count = a_.causal ? std::min(a_.keys, first + rows) : a_.keys;
    const int64_t whole = round_up(count, simd_.lanes);
    const float* query = a_.query.row(batch, head, first);
    const float* grad = a_.out.row(batch, head, first);
    const int64_t ldq = a_.query.strides[2];
    const int64_t ldg = a_.out.strides[2];
    float* const weights = weights_.data();
    float* const changes = changes_.data();
    multiply(rows, whole, a_.features, query, ldq, keys_.data(), width_, a_.features, weights, lds_, false);
    multiply(rows, whole, a_.value_features, grad, ldg, values_.data(), width_, a_.value_features, changes,
             lds_, false);
    for (int64_t i = 0; i < rows; ++i) finish_scores(weights + i * lds_, count, {batch, head, first + i});
    std::array<RunningSoftmax, kQueryBlock> state;
    state.fill({kMinusInfinity, 0, 1});
    simd_.softmax_block(weights, lds_, count, 1, std::span(state).first(rows));
    for (int64_t i = 0; i < rows; ++i) {
      simd_.softmax_backward(weights + i * lds_, changes + i * lds_, count,
                             state[i].sum == 0 && a_.safe ? 0 : 1 / state[i].sum, a_.scale);
      if (a_.keep) {
        masked<uint8_t>(changes + i * lds_, count, *a_.keep, {batch, head, first + i},
                        [](float change, uint8_t on) { return on != 0 ? change : 0; });
      }
    }
    multiply(rows, a_.features, count, changes, lds_, key_rows_.data(), ldk_, 1,
             grads_[0].row(batch, head, first), grads_[0].strides[2], false);
    const auto add_turned = [&](const float* left, int64_t stride, int64_t features, const float* right,
                                float* sums) {
      simd_.transpose(turned_.data(), kQueryBlock, left, stride, rows, features);
      multiply(features, count, rows, turned_.data(), kQueryBlock, right, lds_, 1, sums, lds_, true);
    };
    add_turned(query, ldq, a_.features, changes, sums_.data());
    add_turned(grad, ldg, a_.value_features, weights, sums_.data() + a_.features * lds_);
  }

  const Attention& a_;
  const std::array<Heads, 3>& grads_;
  const Kernels& simd_ = kernels();
  int64_t width_, padded_, lds_, ldk_;
  Scratch<float> keys_, values_, key_rows_, weights_, changes_, turned_, sums_;
};

}  // namespace

void attend_backward(const Context& context, const Attention& a, const std::array<Heads, 3>& grads) {
  const int64_t cost = a.heads / a.key_heads * a.queries * a.keys * (a.features + a.value_features + 32) / 4;
  context.parallel_for(a.batch * a.key_heads, cost, [&](int64_t begin, int64_t end) {
    Worker worker(a, grads);
    for (int64_t head = begin; head < end; ++head) worker.run(head / a.key_heads, head % a.key_heads);
  });
}

}  // namespace taper::detail::cpu
