#include "backends/cpu/kernels/recurrence.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <vector>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// Multiplies by one weight at each step. It plans again only when the number of rows changes.
class StepMatmul {
 public:
  StepMatmul(const PackedWeight& weight, int64_t columns)
      : weight_(weight), shape_{0, columns, weight.depth} {}

  void run(const Context& context, int64_t rows, const float* in, float* out, const Epilogue& epilogue) {
    if (rows != shape_.m) {
      shape_.m = rows;
      plan_ = plan_gemm(shape_, choose_micro_kernel(shape_, NumberFormat::float32, weight_), weight_);
    }
    plan_.reuse = calls_++ % 2 == 0 ? WeightReuse::forwards : WeightReuse::backwards;
    run_gemm(context, plan_, [&](int64_t /*item*/) {
      return GemmOperands{{as_words(in), shape_.k}, weight_, out, shape_.n, &epilogue};
    });
  }

 private:
  RightMatrix weight_;
  GemmShape shape_;
  GemmPlan plan_{};
  int64_t calls_ = 0;
};

// Runs time steps for some rows of the batch.
class StepRunner {
 public:
  StepRunner(Cell cell, int64_t features, const PackedWeight& weight, const float* bias, int64_t max_rows)
      : cell_(cell),
        bias_(bias),
        n_(features),
        width_(gate_count(cell) * n_),
        matmul_(weight, width_),
        gates_(max_rows * width_) {}

  // Writes the next hidden state to `out`, and updates an LSTM's `memory` in place.
  void step(const Context& context, int64_t rows, const float* from_input, const float* hidden, float* memory,
            float* out) {
    rows_ = rows;
    // A GRU's last gate needs the hidden state's share apart from the input's.
    Epilogue epilogue(bias_);
    if (cell_ != Cell::gru) {
      epilogue.tile.residual = from_input;
      epilogue.tile.residual_stride = width_;
    }
    matmul_.run(context, rows, hidden, gates_.data(), epilogue);
    if (cell_ == Cell::lstm)
      finish_lstm_step(out, memory);
    else if (cell_ == Cell::gru)
      finish_gru_step(out, from_input, hidden);
    else
      finish_plain_step(out);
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
  void finish_lstm_step(float* out, float* memory) const {
    constexpr int64_t kInput = 0;
    constexpr int64_t kForget = 1;
    constexpr int64_t kCandidate = 2;
    constexpr int64_t kOutput = 3;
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
    if (cell_ == Cell::tanh) return set_state(out, PointwiseOp::tanh, {gate(0)});
    set_state(out, PointwiseOp::clamp, {gate(0)}, {{0, std::numeric_limits<double>::infinity()}});
  }

  Cell cell_;
  const float* bias_;
  int64_t rows_ = 0;  // In the present step.
  int64_t n_;         // The features of a state.
  int64_t width_;     // The features of all gates.
  StepMatmul matmul_;
  Scratch<float> gates_;
};

// Runs the sequences from `first` up to `end`.
void run_sequences(const Context& context, const Recurrence& r, int64_t first, int64_t end) {
  if (first == end || r.features == 0) return;
  StepRunner runner(r.cell, r.features, r.weight, r.bias, end - first);
  const float* hidden = r.initial + first * r.features;
  float* const memory = r.cell == Cell::lstm ? r.memory + first * r.features : nullptr;
  for (int64_t i = 0; i < r.steps; ++i) {
    const int64_t at = ((r.reverse ? r.steps - 1 - i : i) * r.batch + first) * r.features;
    runner.step(context, end - first, r.gates + at * gate_count(r.cell), hidden, memory, r.out + at);
    hidden = r.out + at;
  }
}

// A batch that fills a tile on every thread is shared out once, so the threads need not meet between steps.
// Otherwise they share the matmul of each step.
bool is_shared_out(const Context& context, int64_t batch) {
  return batch >= context.threads() * kernels().default_micro_kernel(NumberFormat::float32)->tile.rows;
}

// Calls body(context, first, end) for ranges of sequences that have about equally many steps.
void share_ragged(const Context& context, const RaggedRecurrence& r,
                  FunctionRef<void(const Context&, int64_t, int64_t)> body) {
  const int64_t batch = r.batch_sizes[0];
  if (!is_shared_out(context, batch)) return body(context, 0, batch);
  std::vector<int64_t> steps_before(batch + 1);
  for (const int64_t size : r.batch_sizes)
    for (int64_t i = 1; i <= size; ++i) ++steps_before[i];
  std::partial_sum(steps_before.begin(), steps_before.end(), steps_before.begin());
  const int64_t parts = context.threads();
  const auto start_of = [&](int64_t part) -> int64_t {
    return std::ranges::lower_bound(steps_before, part * steps_before.back() / parts) - steps_before.begin();
  };
  context.parallel_for(parts, std::ssize(r.batch_sizes) * r.features * r.features,
                       [&](int64_t begin, int64_t end) {
                         if (start_of(begin) < start_of(end))
                           body(Context::serial(), start_of(begin), start_of(end));
                       });
}

// Calls body(offset, rows) for each step of the sequences from `first` up to `end`. `offset` is that of their
// first row, in an array that has a state for each row.
void for_ragged_steps(const RaggedRecurrence& r, bool from_last, int64_t first, int64_t end,
                      FunctionRef<void(int64_t, int64_t)> body) {
  const int64_t steps = std::ssize(r.batch_sizes);
  std::vector<int64_t> first_rows(steps);
  std::exclusive_scan(r.batch_sizes.begin(), r.batch_sizes.end(), first_rows.begin(), int64_t{0});
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t step = from_last ? steps - 1 - i : i;
    const int64_t rows = std::min(end, r.batch_sizes[step]) - first;
    if (rows > 0) body((first_rows[step] + first) * r.features, rows);
  }
}

void run_ragged_forward(const Context& context, const RaggedRecurrence& r, const RaggedForward& a,
                        int64_t first, int64_t end) {
  const int64_t n = r.features;
  const bool is_lstm = r.cell == Cell::lstm;
  StepRunner runner(r.cell, n, r.weight, a.bias, end - first);
  std::vector<float> hidden(a.hidden + first * n, a.hidden + end * n);
  std::vector<float> memory;
  if (is_lstm) memory.assign(a.memory + first * n, a.memory + end * n);
  for_ragged_steps(r, r.reverse, first, end, [&](int64_t at, int64_t rows) {
    runner.step(context, rows, a.gates + at * gate_count(r.cell), hidden.data(), memory.data(),
                a.outputs + at);
    std::copy_n(a.outputs + at, rows * n, hidden.data());
    if (is_lstm) std::copy_n(memory.data(), rows * n, a.memories + at);
  });
}

void run_ragged_backward(const Context& context, const RaggedRecurrence& r, const RaggedBackward& a,
                         int64_t first, int64_t end) {
  const int64_t n = r.features;
  const int64_t gates = gate_count(r.cell);
  const bool is_lstm = r.cell == Cell::lstm;
  // The gradients of the states are carried from step to step in those of the initial states.
  float* const hidden = a.of_hidden + first * n;
  float* const memory = is_lstm ? a.of_memory + first * n : nullptr;
  std::fill_n(hidden, (end - first) * n, 0.0F);
  if (is_lstm) std::fill_n(memory, (end - first) * n, 0.0F);
  const Scratch<float> bypassed((end - first) * n);  // What a GRU's update gate passes straight back.
  StepMatmul matmul(r.weight, n);
  for_ragged_steps(r, !r.reverse, first, end, [&](int64_t at, int64_t rows) {
    const auto set = [&](float* out, PointwiseOp op, const float* x, const float* y,
                         const float* z = nullptr) {
      kernels().float_pointwise(op)({out, {{{x, n}, {y, n}, {z, n}}}, n, kUnit, rows, n});
    };
    float* const total = a.of_outputs + at;
    float* const of_gates = a.of_gates + at * gates;
    set(total, PointwiseOp::add, hidden, a.grad + at);
    if (is_lstm) {
      set(memory, PointwiseOp::mul_add, memory, total, a.memory_slopes + at);
      if (a.grad_memory) set(memory, PointwiseOp::add, memory, a.grad_memory + at);
    }
    for (int64_t gate = 0; gate < gates; ++gate) {
      const StridedOperand of_state(is_lstm && gate < gates - 1 ? memory : total, n);
      const StridedOperand slope(a.gate_slopes + at * gates + gate * n, gates * n);
      kernels().float_pointwise(PointwiseOp::mul)(
          {of_gates + gate * n, {of_state, slope}, n, kUnit, rows, gates * n});
    }
    Epilogue epilogue;
    if (is_lstm) {
      set(memory, PointwiseOp::mul, memory, a.carried_slopes + at);
    } else if (r.cell == Cell::gru) {
      set(bypassed.data(), PointwiseOp::mul, total, a.carried_slopes + at);
      epilogue.tile.residual = bypassed.data();
      epilogue.tile.residual_stride = n;
    }
    matmul.run(context, rows, of_gates, hidden, epilogue);
  });
}

}  // namespace

void recur(const Context& context, const Recurrence& r) {
  if (!is_shared_out(context, r.batch)) return run_sequences(context, r, 0, r.batch);
  const int64_t parts = context.threads();
  context.parallel_for(parts, r.steps * r.features * r.features, [&](int64_t begin, int64_t end) {
    run_sequences(Context::serial(), r, begin * r.batch / parts, end * r.batch / parts);
  });
}

void recur_ragged(const Context& context, const RaggedRecurrence& recurrence, const RaggedForward& arrays) {
  share_ragged(context, recurrence, [&](const Context& inner, int64_t first, int64_t end) {
    run_ragged_forward(inner, recurrence, arrays, first, end);
  });
}

void recur_ragged_backward(const Context& context, const RaggedRecurrence& recurrence,
                           const RaggedBackward& arrays) {
  share_ragged(context, recurrence, [&](const Context& inner, int64_t first, int64_t end) {
    run_ragged_backward(inner, recurrence, arrays, first, end);
  });
}

}  // namespace taper::detail::cpu
