#include "backends/cpu/kernels/recurrence.h"

#include <array>
#include <limits>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// Runs the whole sequence for some rows of the batch.
class SequenceRunner {
 public:
  SequenceRunner(const Recurrence& recurrence, int64_t first_row, int64_t rows)
      : r_(recurrence),
        first_row_(first_row),
        rows_(rows),
        n_(r_.features),
        width_(gate_count(r_.cell) * n_),
        gates_(rows * width_) {}

  void run(const Context& context) const {
    if (rows_ == 0 || n_ == 0) return;
    const GemmShape shape{rows_, width_, n_};
    const RightMatrix weight = r_.weight;
    GemmPlan plan = plan_gemm(shape, choose_micro_kernel(shape, NumberFormat::float32, weight), weight);
    const float* hidden = r_.initial + first_row_ * n_;
    for (int64_t i = 0; i < r_.steps; ++i) {
      const int64_t step = r_.reverse ? r_.steps - 1 - i : i;
      const int64_t row = step * r_.batch + first_row_;
      const float* const from_input = r_.gates + row * width_;
      float* const out = r_.out + row * n_;
      // A GRU's last gate needs the hidden state's share apart from the input's.
      Epilogue epilogue(r_.bias);
      if (r_.cell != Cell::gru) {
        epilogue.tile.residual = from_input;
        epilogue.tile.residual_stride = width_;
      }
      plan.reuse = i % 2 == 0 ? WeightReuse::forwards : WeightReuse::backwards;
      run_gemm(context, plan, [&](int64_t /*item*/) {
        return GemmOperands{{as_words(hidden), n_}, weight, gates_.data(), width_, &epilogue};
      });
      if (r_.cell == Cell::lstm)
        finish_lstm_step(out);
      else if (r_.cell == Cell::gru)
        finish_gru_step(out, from_input, hidden);
      else
        finish_plain_step(out);
      hidden = out;
    }
  }

 private:
  using Inputs = std::array<StridedOperand, 3>;

  StridedOperand gate(int64_t index) const { return {gates_.data() + index * n_, width_}; }
  StridedOperand state(const float* data) const { return {data, n_}; }

  // Writes op(inputs) over `count` neighbouring gates.
  void set_gates(int64_t first, int64_t count, PointwiseOp op, const Inputs& inputs) const {
    kernels().float_pointwise(op)({gates_.data() + first * n_, inputs, count * n_, kUnit, rows_, width_});
  }

  // Writes op(inputs) to a hidden state or a cell state.
  void set_state(float* out, PointwiseOp op, const Inputs& inputs,
                 const PointwiseConstants& constants = kUnit) const {
    kernels().float_pointwise(op)({out, inputs, n_, constants, rows_, n_});
  }

  // memory = forget * memory + input * candidate, and out = output * tanh(memory).
  void finish_lstm_step(float* out) const {
    constexpr int64_t kInput = 0;
    constexpr int64_t kForget = 1;
    constexpr int64_t kCandidate = 2;
    constexpr int64_t kOutput = 3;
    float* const memory = r_.memory + first_row_ * n_;
    set_gates(kInput, 2, PointwiseOp::sigmoid, {gate(kInput)});
    set_gates(kCandidate, 1, PointwiseOp::tanh, {gate(kCandidate)});
    set_gates(kOutput, 1, PointwiseOp::sigmoid, {gate(kOutput)});
    set_gates(kForget, 1, PointwiseOp::mul, {gate(kForget), state(memory)});
    set_state(memory, PointwiseOp::mul_add, {gate(kForget), gate(kInput), gate(kCandidate)});
    set_state(out, PointwiseOp::tanh, {state(memory)});
    set_state(out, PointwiseOp::mul, {state(out), gate(kOutput)});
  }

  // candidate = tanh(the input's share + reset * the hidden state's share), and
  // out = candidate + update * (hidden - candidate).
  void finish_gru_step(float* out, const float* from_input, const float* hidden) const {
    constexpr int64_t kReset = 0;
    constexpr int64_t kUpdate = 1;
    constexpr int64_t kCandidate = 2;
    set_gates(kReset, 2, PointwiseOp::add, {gate(kReset), StridedOperand(from_input, width_)});
    set_gates(kReset, 2, PointwiseOp::sigmoid, {gate(kReset)});
    set_gates(kCandidate, 1, PointwiseOp::mul_add,
              {StridedOperand(from_input + kCandidate * n_, width_), gate(kReset), gate(kCandidate)});
    set_gates(kCandidate, 1, PointwiseOp::tanh, {gate(kCandidate)});
    set_state(out, PointwiseOp::add, {state(hidden), gate(kCandidate)}, {{-1}});
    set_state(out, PointwiseOp::mul_add, {gate(kCandidate), gate(kUpdate), state(out)});
  }

  void finish_plain_step(float* out) const {
    if (r_.cell == Cell::tanh) return set_state(out, PointwiseOp::tanh, {gate(0)});
    set_state(out, PointwiseOp::clamp, {gate(0)}, {{0, std::numeric_limits<double>::infinity()}});
  }

  const Recurrence& r_;
  int64_t first_row_;
  int64_t rows_;
  int64_t n_;      // The features of a state.
  int64_t width_;  // The features of all gates.
  Scratch<float> gates_;
};

}  // namespace

void recur(const Context& context, const Recurrence& r) {
  // A batch that fills a tile on every thread is shared out once, so the threads need not meet between steps.
  // Otherwise they share the matmul of each step.
  const int64_t parts = context.threads();
  const int64_t tile_rows = kernels().default_micro_kernel(NumberFormat::float32)->tile.rows;
  if (r.batch < parts * tile_rows) return SequenceRunner(r, 0, r.batch).run(context);
  context.parallel_for(parts, r.steps * r.features * r.features, [&](int64_t begin, int64_t end) {
    const int64_t first_row = begin * r.batch / parts;
    const int64_t end_row = end * r.batch / parts;
    SequenceRunner(r, first_row, end_row - first_row).run(Context::serial());
  });
}

}  // namespace taper::detail::cpu
