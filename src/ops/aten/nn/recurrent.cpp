// LSTM, GRU and plain recurrent layers. The input's contribution to the gates does not depend on the state,
// so one large matmul computes it for all time steps.
#include "ops/aten/nn/recurrent.h"

#include "backends/cpu/kernels/matmul/packed_weight.h"
#include "ops/support/define.h"

namespace taper::detail {

RecurrentState cell_step(Cell cell, const Tensor& x, const Tensor& h, const RecurrentState& state) {
  check(x.shape() == h.shape(), "the input gives gates of shape {}, but the hidden state gives {}", x.shape(),
        h.shape());
  if (cell == Cell::tanh || cell == Cell::relu) return {cell == Cell::tanh ? tanh(x + h) : relu(x + h)};
  const int64_t gates = gate_count(cell);
  const Size width = size_of(x, -1) / gates;
  const Shape expected = (cell == Cell::lstm ? state.memory : state.hidden).shape();
  check(x.dim() == 2 && expected == Shape{x.size(0), x.size(1) / gates} && x.size(1) % gates == 0,
        "gates of shape {} do not match a state of shape {}", x.shape(), expected);
  const auto gate = [&](const Tensor& t, int64_t first, int64_t count = 1) {
    return t.slice(-1, width * first, width * (first + count));
  };
  if (cell == Cell::gru) {
    // The gates are in the order: reset, update, candidate.
    const Tensor activated = sigmoid(gate(x, 0, 2) + gate(h, 0, 2));
    const Tensor candidate = tanh(addcmul(gate(x, 2), gate(activated, 0), gate(h, 2)));
    return {addcmul(candidate, gate(activated, 1), state.hidden - candidate)};
  }
  // An LSTM's gates are in the order: input, forget, candidate, output.
  const Tensor total = x + h;
  const Tensor activated = sigmoid(total);
  const Tensor memory = addcmul(gate(activated, 1) * state.memory, gate(activated, 0), tanh(gate(total, 2)));
  return {gate(activated, 3) * tanh(memory), memory};
}

namespace {

// Runs a sequence one step at a time in operators. `gates` is the input's contribution, as [time, batch,
// gates].
Tensor run_steps(Cell cell, const Tensor& gates, const Tensor& weight, const Tensor& bias,
                 const Tensor& projection, bool reverse, RecurrentState& state) {
  const TensorList steps = gates.unbind(0);
  TensorList outputs(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    const size_t time = reverse ? steps.size() - 1 - i : i;
    state = cell_step(cell, steps[time], linear(state.hidden, weight, bias), state);
    if (projection.defined()) state.hidden = linear(state.hidden, projection);
    outputs[time] = state.hidden;
  }
  return stack(outputs);
}

// Runs one direction of one layer. `weights` holds weight_ih and weight_hh, then bias_ih and bias_hh if the
// layer has biases, and then weight_hr if it has a projection. The input is [time, batch, features], unless
// it has the rows of a `ragged` layout.
Tensor run_direction(Cell cell, const Tensor& input, const std::optional<RaggedLayout>& ragged,
                     std::span<const Tensor> weights, bool has_biases, bool reverse, RecurrentState& state) {
  const Tensor gates = linear(input, weights[0], has_biases ? weights[2] : Tensor());
  const Tensor bias = has_biases ? weights[3] : Tensor();
  const Tensor projection = weights.size() % 2 == 1 ? weights.back() : Tensor();
  if (ragged) return run_ragged(cell, *ragged, gates, weights[1], bias, projection, reverse, state);
  // A function transform has rules for the operators of a step, and would run a whole sequence for each
  // example.
  if (dispatch_state().transform) return run_steps(cell, gates, weights[1], bias, projection, reverse, state);
  // recur_ragged has a gradient rule of its own. It fixes the sizes, so it does not suit a captured graph.
  const bool is_eager_training = dispatch_state().grad_enabled && !dispatch_state().mode &&
                                 is_tracked(TensorList{gates, weights[1], bias, state.hidden, state.memory});
  if (kHasTraining && is_eager_training && gates.numel() > 0 && itemsize(gates.dtype()) > 2 &&
      !is_complex(gates.dtype())) {
    const Tensor rows = gates.flatten(0, 1);
    const RaggedLayout layout(Shape::filled(gates.size(0), gates.size(1)), rows.size(0));
    return run_ragged(cell, layout, rows, weights[1], bias, projection, reverse, state)
        .unflatten(0, {gates.size(0), gates.size(1)});
  }
  if (projection.defined() || gates.dtype() != DType::float32)
    return run_steps(cell, gates, weights[1], bias, projection, reverse, state);
  check_same_dtype(gates, weights[1]);
  check(weights[1].shape() == Shape{gates.size(-1), state.hidden.size(-1)},
        "a hidden weight of shape {} does not match a state of shape {}", weights[1].shape(),
        state.hidden.shape());
  const auto [outputs, memory] = recur(gates, pack_weight({weights[1]}, Tensor(), 1, 0), bias, state.hidden,
                                       state.memory, static_cast<int64_t>(cell), reverse);
  state = {outputs[reverse ? 0 : -1], memory};
  return outputs;
}

// Runs a stack of layers. It returns the output sequence, and the final hidden states and cell states.
template <class Args>
std::array<Tensor, 3> run_stack(Cell cell, const Args& a, Tensor x, const std::optional<RaggedLayout>& ragged,
                                const RecurrentState& initial) {
  const int64_t directions = a.bidirectional ? 2 : 1;
  check(a.num_layers > 0 && initial.hidden.dim() == 3 &&
            initial.hidden.size(0) == checked_mul(a.num_layers, directions),
        "a hidden state of shape {} does not suit {} layers in {} directions", initial.hidden.shape(),
        a.num_layers, directions);
  // Only an LSTM with a projection has a hidden state whose size differs from the cell state's.
  const bool has_projection = cell == Cell::lstm && initial.memory.size(-1) != initial.hidden.size(-1);
  const int64_t per_direction = (a.has_biases ? 4 : 2) + (has_projection ? 1 : 0);
  const int64_t expected = per_direction * a.num_layers * directions;
  check(std::ssize(a.params) == expected, "expected {} weights and biases, not {}", expected,
        a.params.size());
  TensorList hidden;
  TensorList memory;
  for (int64_t layer = 0; layer < a.num_layers; ++layer) {
    if (layer > 0) x = dropout(x, a.dropout, a.train);
    TensorList outputs;
    for (int64_t i = layer * directions; i < (layer + 1) * directions; ++i) {
      RecurrentState state{initial.hidden[i], cell == Cell::lstm ? initial.memory[i] : Tensor()};
      outputs.push_back(run_direction(cell, x, ragged,
                                      std::span(a.params).subspan(i * per_direction, per_direction),
                                      a.has_biases, i % directions == 1, state));
      hidden.push_back(state.hidden);
      memory.push_back(state.memory);
    }
    x = directions == 1 ? outputs[0] : cat(outputs, -1);
  }
  return {x, stack(hidden), cell == Cell::lstm ? stack(memory) : Tensor()};
}

// Runs a stack of layers on the padded `input` or the packed `data`, whichever the operator has.
template <class Args>
std::array<Tensor, 3> run_layers(Cell cell, const Args& a, const RecurrentState& initial) {
  if constexpr (requires { a.batch_sizes; }) {
    check_rank(a.data, 2, 2, "the data");
    const RaggedLayout layout(read_counts(a.batch_sizes, "the batch sizes"), size_of(a.data, 0).value());
    return run_stack(cell, a, a.data, layout, initial);
  } else {
    check_rank(a.input, 3, 3);
    const Tensor x = a.batch_first ? a.input.transpose(0, 1) : a.input;
    check(x.size(0) > 0, "the sequence is empty");
    std::array<Tensor, 3> results = run_stack(cell, a, x, std::nullopt, initial);
    if (a.batch_first) results[0] = results[0].transpose(0, 1);
    return results;
  }
}

// For the cells that have no cell state.
template <class Args>
std::array<Tensor, 2> run_simple_layers(Cell cell, const Args& a) {
  const auto results = run_layers(cell, a, {a.hx});
  return {results[0], results[1]};
}

template <class Args>
RecurrentState run_cell(Cell cell, const Args& a, const RecurrentState& state) {
  return cell_step(cell, linear(a.input, a.w_ih, a.b_ih), linear(state.hidden, a.w_hh, a.b_hh), state);
}

RecurrentState lstm_state(const TensorList& hx) {
  check(hx.size() == 2, "an LSTM's state is 2 tensors, not {}", hx.size());
  return {hx[0], hx[1]};
}

}  // namespace

// Runs all time steps of one direction in one kernel call. `packed` is weight_hh after pack_weight(). The
// results are the hidden state of each step, and an LSTM's last cell state.
TAPER_OP(recur,
         "taper::recur(Tensor gates, Tensor packed, Tensor? bias, Tensor hidden, Tensor? memory, int cell, "
         "bool reverse) -> (Tensor, Tensor)"){
  .meta =
      [](const Args& a) {
        check(a.cell >= 0 && a.cell <= static_cast<int64_t>(Cell::relu), "{} is not a kind of cell", a.cell);
        const auto cell = static_cast<Cell>(a.cell);
        check_rank(a.hidden, 2, 2, "the hidden state");
        const int64_t width = gate_count(cell) * a.hidden.size(1);
        check(a.gates.dim() == 3 && a.gates.size(1) == a.hidden.size(0) && a.gates.size(2) == width &&
                  (cell != Cell::lstm || a.memory.shape() == a.hidden.shape()),
              "gates of shape {} do not match a state of shape {}", a.gates.shape(), a.hidden.shape());
        check(a.packed.dtype() == DType::float32 && a.packed.is_contiguous() &&
                  a.packed.numel() == round_up(width, cpu::panel_width(width)) * a.hidden.size(1) &&
                  (!a.bias.defined() || a.bias.shape() == Shape{width}),
              "the weight or the bias does not suit {} gates", width);
        return std::array{
          Spec{Shape{a.gates.size(0)} + a.hidden.shape(), check_same_dtype(a.packed, a.hidden)},
          Spec{cell == Cell::lstm ? a.hidden.shape() : Shape{0}, DType::float32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Tensor gates = as_dense(a.gates, DType::float32);
        const Tensor bias = as_dense(a.bias, DType::float32);
        const Tensor hidden = as_dense(a.hidden, DType::float32);
        if (out[1].numel() > 0) copy_into(c, out[1], a.memory);
        const cpu::PackedWeight weight =
            cpu::packed_weight(pointer(a.packed), cpu::NumberFormat::float32, hidden.size(1), gates.size(2));
        cpu::recur(c, {static_cast<Cell>(a.cell), gates.size(0), hidden.size(0), hidden.size(1), a.reverse,
                       pointer<float>(gates), weight, pointer<float>(bias), pointer<float>(hidden),
                       pointer<float>(out[1]), pointer<float>(out[0])});
      },
  .ref =
      [](const Args& a) {
        RecurrentState state{a.hidden, a.memory};
        // Undo the packing.
        const Tensor weight = a.packed.mT().flatten(0, 2).slice(0, 0, size_of(a.gates, 2));
        const Tensor outputs =
            run_steps(static_cast<Cell>(a.cell), a.gates, weight, a.bias, Tensor(), a.reverse, state);
        return std::array{outputs, state.memory.defined() ? state.memory : outputs.new_zeros({0})};
      },
  .flops = [](const Args& a) { return 2 * a.gates.numel() * a.hidden.size(1); },
};

TAPER_OP(lstm_input,
         "aten::lstm.input(Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers, "
         "float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return run_layers(Cell::lstm, a, lstm_state(a.hx)); },
};

TAPER_OP(gru_input,
         "aten::gru.input(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, float "
         "dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor)"){
  .tags = Tag::random, .ref = [](const Args& a) { return run_simple_layers(Cell::gru, a); }};
TAPER_OP(rnn_tanh_input,
         "aten::rnn_tanh.input(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, "
         "float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor)"){
  .tags = Tag::random, .ref = [](const Args& a) { return run_simple_layers(Cell::tanh, a); }};
TAPER_OP(rnn_relu_input,
         "aten::rnn_relu.input(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, "
         "float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor)"){
  .tags = Tag::random, .ref = [](const Args& a) { return run_simple_layers(Cell::relu, a); }};

TAPER_OP(lstm_data,
         "aten::lstm.data(Tensor data, Tensor batch_sizes, Tensor[] hx, Tensor[] params, bool has_biases, "
         "int num_layers, float dropout, bool train, bool bidirectional) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::random | Tag::data_dependent,
  .ref = [](const Args& a) { return run_layers(Cell::lstm, a, lstm_state(a.hx)); },
};

TAPER_OP(gru_data,
         "aten::gru.data(Tensor data, Tensor batch_sizes, Tensor hx, Tensor[] params, bool has_biases, "
         "int num_layers, float dropout, bool train, bool bidirectional) -> (Tensor, Tensor)"){
  .tags = Tag::random | Tag::data_dependent,
  .ref = [](const Args& a) { return run_simple_layers(Cell::gru, a); }};
TAPER_OP(rnn_tanh_data,
         "aten::rnn_tanh.data(Tensor data, Tensor batch_sizes, Tensor hx, Tensor[] params, bool has_biases, "
         "int num_layers, float dropout, bool train, bool bidirectional) -> (Tensor, Tensor)"){
  .tags = Tag::random | Tag::data_dependent,
  .ref = [](const Args& a) { return run_simple_layers(Cell::tanh, a); }};
TAPER_OP(rnn_relu_data,
         "aten::rnn_relu.data(Tensor data, Tensor batch_sizes, Tensor hx, Tensor[] params, bool has_biases, "
         "int num_layers, float dropout, bool train, bool bidirectional) -> (Tensor, Tensor)"){
  .tags = Tag::random | Tag::data_dependent,
  .ref = [](const Args& a) { return run_simple_layers(Cell::relu, a); }};

TAPER_OP(gru_cell,
         "aten::gru_cell(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> Tensor"){
  .ref = [](const Args& a) { return run_cell(Cell::gru, a, {a.hx}).hidden; },
};

TAPER_OP(rnn_tanh_cell,
         "aten::rnn_tanh_cell(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> Tensor"){
  .ref = [](const Args& a) { return run_cell(Cell::tanh, a, {a.hx}).hidden; },
};

TAPER_OP(rnn_relu_cell,
         "aten::rnn_relu_cell(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> Tensor"){
  .ref = [](const Args& a) { return run_cell(Cell::relu, a, {a.hx}).hidden; },
};

TAPER_OP(lstm_cell,
         "aten::lstm_cell(Tensor input, Tensor[] hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> (Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const RecurrentState state = run_cell(Cell::lstm, a, lstm_state(a.hx));
        return std::array{state.hidden, state.memory};
      },
};

}  // namespace taper::detail
