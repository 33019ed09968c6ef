// One direction of a recurrent layer over sequences of unequal length, and its gradient. Eager training on
// sequences of equal length comes here too, so that the tape holds one node and not several for each step.
#include "ops/aten/nn/recurrent.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

Cell checked_cell(int64_t cell) {
  check(cell >= 0 && cell <= static_cast<int64_t>(Cell::relu), "{} is not a kind of cell", cell);
  return static_cast<Cell>(cell);
}

void check_ragged_shape(const Tensor& t, const Shape& shape, const Tensor& like, const char* name) {
  check(t.defined(), "{} is missing", name);
  check(t.shape() == shape, "{} must have the shape {}, not {}", name, shape, t.shape());
  check_same_dtype(t, like);
}

// Replaces the first rows of `state`.
Tensor with_first_rows(const Tensor& state, const Tensor& rows) {
  return rows.size(0) == state.size(0) ? rows : cat({rows, state.slice(0, rows.size(0))});
}

// Runs one step at a time in operators. Returns the hidden state and the cell state of each row.
std::array<Tensor, 2> run_ragged_steps(Cell cell, const RaggedLayout& layout, const Tensor& gates,
                                       const Tensor& weight, const Tensor& bias, const Tensor& projection,
                                       bool reverse, RecurrentState state) {
  const TensorList inputs = gates.split_with_sizes(layout.batch_sizes());
  TensorList outputs(inputs.size());
  TensorList memories(inputs.size());
  for (int64_t i = 0; i < layout.steps(); ++i) {
    const int64_t step = reverse ? layout.steps() - 1 - i : i;
    const int64_t rows = layout.batch_sizes()[step];
    const RecurrentState before{state.hidden.slice(0, 0, rows),
                                cell == Cell::lstm ? state.memory.slice(0, 0, rows) : Tensor()};
    const RecurrentState after = cell_step(cell, inputs[step], linear(before.hidden, weight, bias), before);
    outputs[step] = projection.defined() ? linear(after.hidden, projection) : after.hidden;
    memories[step] = after.memory;
    // Going forwards, the sequences that have ended are not needed again.
    state.hidden = reverse ? with_first_rows(state.hidden, outputs[step]) : outputs[step];
    if (cell == Cell::lstm)
      state.memory = reverse ? with_first_rows(state.memory, after.memory) : after.memory;
  }
  return {cat(outputs), cell == Cell::lstm ? cat(memories) : gates.new_zeros({0})};
}

// The derivatives of all steps. They depend only on the forward pass, so they are computed for all rows at
// once, and what is left to do step by step is linear. recur_ragged_backward describes the first three.
struct StepSlopes {
  Tensor gates;
  Tensor carried = {};
  Tensor memory = {};
  Tensor candidate = {};  // Of a GRU's output by the input's share of the candidate gate.
};

// `total` has the gates before their activations.
StepSlopes lstm_slopes(const Tensor& total, const Tensor& memory_before, const Tensor& memory) {
  const TensorList gates = total.chunk(4, 1);
  const Tensor input = sigmoid(gates[0]);
  const Tensor forget = sigmoid(gates[1]);
  const Tensor candidate = tanh(gates[2]);
  const Tensor output = sigmoid(gates[3]);
  const Tensor squashed = tanh(memory);
  return {cat({sigmoid_backward(candidate, input), sigmoid_backward(memory_before, forget),
               tanh_backward(input, candidate), sigmoid_backward(squashed, output)},
              1),
          forget, tanh_backward(output, squashed)};
}

StepSlopes gru_slopes(const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden_before) {
  const TensorList x = from_input.chunk(3, 1);
  const TensorList h = from_hidden.chunk(3, 1);
  const Tensor reset = sigmoid(x[0] + h[0]);
  const Tensor update = sigmoid(x[1] + h[1]);
  const Tensor candidate = tanh(addcmul(x[2], reset, h[2]));
  const Tensor by_candidate = tanh_backward(1 - update, candidate);
  return {.gates = cat({sigmoid_backward(by_candidate * h[2], reset),
                        sigmoid_backward(hidden_before - candidate, update), by_candidate * reset},
                       1),
          .carried = update,
          .candidate = by_candidate};
}

// The gates are computed again from the saved states, in one large matmul.
std::array<Tensor, 5> ragged_gradients(const op_recur_ragged::Args& a, const Back& b) {
  using Arg = op_recur_ragged::Arg;
  const auto cell = static_cast<Cell>(a.cell);
  const Tensor& outputs = b.results[0];
  const Tensor previous =
      RaggedLayout(a.batch_sizes, outputs.size(0)).previous_rows(a.reverse, outputs.device());
  const Tensor hidden_before = cat({a.hidden, outputs}).index_select(0, previous);
  StepSlopes slopes;
  if (cell == Cell::lstm) {
    slopes = lstm_slopes(a.gates + linear(hidden_before, a.weight, a.bias),
                         cat({a.memory, b.results[1]}).index_select(0, previous), b.results[1]);
  } else if (cell == Cell::gru) {
    slopes = gru_slopes(a.gates, linear(hidden_before, a.weight, a.bias), hidden_before);
  } else {
    slopes = {cell == Cell::tanh ? 1 - outputs * outputs : (outputs > 0).to(outputs.dtype())};
  }
  const auto [of_hidden_share, of_outputs, of_hidden, of_memory] =
      recur_ragged_backward(b.grads[0].defined() ? b.grads[0] : zeros_shaped_like(outputs),
                            cell == Cell::lstm ? b.grads[1] : Tensor(), slopes.gates, slopes.carried,
                            slopes.memory, a.weight, a.batch_sizes, a.cell, a.reverse);
  Tensor of_gates = of_hidden_share;
  if (cell == Cell::gru)
    of_gates = cat({of_hidden_share.slice(1, 0, size_of(outputs, 1) * 2), of_outputs * slopes.candidate}, 1);
  return {of_gates, b.needs(Arg::weight) ? mm(of_hidden_share.t(), hidden_before) : Tensor(),
          b.needs(Arg::bias) ? sum(of_hidden_share, 0) : Tensor(), of_hidden,
          cell == Cell::lstm ? of_memory : Tensor()};
}

// Packs a float32 matrix of `k` rows and `n` columns into `panels`, as the right side of each step's matmul.
cpu::PackedWeight pack_step_weight(const Context& c, Tensor& panels, const Tensor& matrix) {
  const int64_t k = matrix.size(0);
  const int64_t n = matrix.size(1);
  panels = allocate({{round_up(n, cpu::panel_width(n)) * k}, DType::float32});
  return cpu::pack_weight(c, pointer<cpu::Word>(panels),
                          {cpu::as_words(pointer(matrix)), matrix.stride(0), matrix.stride(1)}, k, n);
}

}  // namespace

Tensor run_ragged(Cell cell, const RaggedLayout& layout, const Tensor& gates, const Tensor& weight,
                  const Tensor& bias, const Tensor& projection, bool reverse, RecurrentState& state) {
  check(state.hidden.size(0) == layout.batch() &&
            (cell != Cell::lstm || state.memory.size(0) == layout.batch()),
        "there are {} sequences, but the state is for {}", layout.batch(), state.hidden.size(0));
  // Under autocast, the gates have a lower precision than the weight and the state.
  const bool is_one_call = !projection.defined() && gates.dtype() == weight.dtype();
  const auto [outputs, memories] =
      is_one_call ? recur_ragged(gates, weight, bias, state.hidden, state.memory, layout.batch_sizes(),
                                 static_cast<int64_t>(cell), reverse)
                  : run_ragged_steps(cell, layout, gates, weight, bias, projection, reverse, state);
  const Tensor last = layout.final_rows(reverse, outputs.device());
  state = {outputs.index_select(0, last), cell == Cell::lstm ? memories.index_select(0, last) : Tensor()};
  // The gradient reads `outputs`, so a caller who writes in place must get a copy.
  return is_one_call && is_tracked(outputs) ? outputs.clone() : outputs;
}

// `gates` is the input's contribution to each row of a RaggedLayout, and `weight` is weight_hh. The results
// are the hidden state of each row, and an LSTM's cell state of each row.
TAPER_OP(recur_ragged,
         "taper::recur_ragged(Tensor gates, Tensor weight, Tensor? bias, Tensor hidden, Tensor? memory, "
         "int[] batch_sizes, int cell, bool reverse) -> (Tensor, Tensor)"){
  .accepts = [](const Args& a) { return a.gates.dtype() == DType::float32; },
  .meta =
      [](const Args& a) {
        const Cell cell = checked_cell(a.cell);
        check_rank(a.gates, 2, 2, "the gates");
        check_rank(a.weight, 2, 2, "the hidden weight");
        const RaggedLayout layout(a.batch_sizes, a.gates.size(0));
        const int64_t features = a.weight.size(1);
        const int64_t width = gate_count(cell) * features;
        check_ragged_shape(a.weight, {width, features}, a.gates, "the hidden weight");
        check_ragged_shape(a.gates, {a.gates.size(0), width}, a.gates, "the gates");
        check_ragged_shape(a.hidden, {layout.batch(), features}, a.gates, "the hidden state");
        if (a.bias.defined()) check_ragged_shape(a.bias, {width}, a.gates, "the bias");
        if (cell == Cell::lstm) check_ragged_shape(a.memory, a.hidden.shape(), a.gates, "the cell state");
        const Shape states{a.gates.size(0), features};
        return std::array{Spec{states, DType::float32},
                          Spec{cell == Cell::lstm ? states : Shape{0}, DType::float32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Tensor gates = as_dense(a.gates, DType::float32);
        const Tensor bias = as_dense(a.bias, DType::float32);
        const Tensor hidden = as_dense(a.hidden, DType::float32);
        const Tensor memory = as_dense(a.memory, DType::float32);
        Tensor panels;
        const cpu::PackedWeight weight = pack_step_weight(c, panels, as_dense(a.weight, DType::float32).t());
        cpu::recur_ragged(c, {static_cast<Cell>(a.cell), a.batch_sizes, hidden.size(1), a.reverse, weight},
                          {pointer<float>(gates), pointer<float>(bias), pointer<float>(hidden),
                           pointer<float>(memory), pointer<float>(out[0]), pointer<float>(out[1])});
      },
  .ref =
      [](const Args& a) {
        return run_ragged_steps(checked_cell(a.cell),
                                RaggedLayout(a.batch_sizes, size_of(a.gates, 0).value()), a.gates, a.weight,
                                a.bias, Tensor(), a.reverse, {a.hidden, a.memory});
      },
  .vjp = {Arg::gates | Arg::weight | Arg::bias | Arg::hidden | Arg::memory,
          Arg::gates | Arg::weight | Arg::bias | Arg::hidden | Arg::memory | kResult,
          [](const Args& a, const Back& b) { return ragged_gradients(a, b); }},
  .flops = [](const Args& a) { return 2 * a.gates.numel() * a.hidden.size(1); },
};

// Carries the gradients of recur_ragged's results back through the steps. Each argument but `weight` has a
// row for each row of the layout:
//
//   `gate_slopes`     the derivative of the new state by each gate. That state is the hidden state, except
//                     for an LSTM's first three gates, where it is the cell state;
//   `carried_slopes`  the direct derivative of the new state by the old: a GRU's update gate, or an LSTM's
//                     forget gate;
//   `memory_slopes`   the derivative of an LSTM's hidden state by its cell state.
//
// The results are the gradients of the hidden state's share of the gates, of each row's hidden state with all
// that later steps add to it, of the initial hidden state, and of an LSTM's initial cell state.
TAPER_OP(recur_ragged_backward,
         "taper::recur_ragged_backward(Tensor grad, Tensor? grad_memory, Tensor gate_slopes, "
         "Tensor? carried_slopes, Tensor? memory_slopes, Tensor weight, int[] batch_sizes, int cell, "
         "bool reverse) -> (Tensor, Tensor, Tensor, Tensor)"){
  .accepts = [](const Args& a) { return a.grad.dtype() == DType::float32; },
  .meta =
      [](const Args& a) {
        const Cell cell = checked_cell(a.cell);
        check_rank(a.grad, 2, 2, "the gradient");
        const RaggedLayout layout(a.batch_sizes, a.grad.size(0));
        const Shape& states = a.grad.shape();
        const int64_t width = gate_count(cell) * states[1];
        check_ragged_shape(a.weight, {width, states[1]}, a.grad, "the hidden weight");
        check_ragged_shape(a.gate_slopes, {states[0], width}, a.grad, "gate_slopes");
        if (gate_count(cell) > 1) check_ragged_shape(a.carried_slopes, states, a.grad, "carried_slopes");
        if (cell == Cell::lstm) check_ragged_shape(a.memory_slopes, states, a.grad, "memory_slopes");
        if (a.grad_memory.defined()) check_ragged_shape(a.grad_memory, states, a.grad, "grad_memory");
        const Shape initial{layout.batch(), states[1]};
        return std::array{Spec{a.gate_slopes.shape(), DType::float32}, Spec{states, DType::float32},
                          Spec{initial, DType::float32},
                          Spec{cell == Cell::lstm ? initial : Shape{0}, DType::float32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        std::array inputs{a.grad, a.grad_memory, a.gate_slopes, a.carried_slopes, a.memory_slopes, a.weight};
        for (Tensor& input : inputs) input = as_dense(input, DType::float32);
        const auto in = [&](size_t index) { return pointer<float>(inputs[index]); };
        Tensor panels;
        const cpu::PackedWeight weight = pack_step_weight(c, panels, inputs.back());
        cpu::recur_ragged_backward(
            c, {static_cast<Cell>(a.cell), a.batch_sizes, a.grad.size(1), a.reverse, weight},
            {in(0), in(1), in(2), in(3), in(4), pointer<float>(out[0]), pointer<float>(out[1]),
             pointer<float>(out[2]), pointer<float>(out[3])});
      },
  .ref =
      [](const Args& a) {
        const Cell cell = checked_cell(a.cell);
        const RaggedLayout layout(a.batch_sizes, size_of(a.grad, 0).value());
        Tensor of_hidden = a.grad.new_zeros({layout.batch(), size_of(a.grad, 1)});
        Tensor of_memory = cell == Cell::lstm ? of_hidden : a.grad.new_zeros({0});
        TensorList of_gates(layout.steps());
        TensorList totals(layout.steps());
        for (int64_t i = 0; i < layout.steps(); ++i) {
          const int64_t step = a.reverse ? i : layout.steps() - 1 - i;
          const auto now = [&](const Tensor& rows) { return layout.at_step(rows, step); };
          const int64_t rows = layout.batch_sizes()[step];
          const Tensor total = totals[step] = of_hidden.slice(0, 0, rows) + now(a.grad);
          TensorList of_states(gate_count(cell), total);
          if (cell == Cell::lstm) {
            Tensor memory = addcmul(of_memory.slice(0, 0, rows), total, now(a.memory_slopes));
            if (a.grad_memory.defined()) memory = memory + now(a.grad_memory);
            of_states = {memory, memory, memory, total};
            of_memory = with_first_rows(of_memory, memory * now(a.carried_slopes));
          }
          of_gates[step] = cat(of_states, 1) * now(a.gate_slopes);
          const Tensor before = mm(of_gates[step], a.weight);
          of_hidden = with_first_rows(
              of_hidden, cell == Cell::gru ? addcmul(before, total, now(a.carried_slopes)) : before);
        }
        return std::array{cat(of_gates), cat(totals), of_hidden, of_memory};
      },
  .flops = [](const Args& a) { return 2 * a.gate_slopes.numel() * a.grad.size(1); },
};

}  // namespace taper::detail
