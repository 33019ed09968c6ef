// LSTM, GRU and plain recurrent layers. The input's share of every step is one large product.
#include "ops/define.h"

namespace taper::detail {
namespace {

enum class Cell : uint8_t { lstm, gru, tanh, relu };

struct State {
  Tensor hidden, memory = {};  // Only an LSTM has the second.
};

// `x` and `h` are the input and the hidden state after their weights and biases.
State advance(Cell cell, const Tensor& x, const Tensor& h, const State& state) {
  check(x.shape() == h.shape(), "the input gives gates of shape {}, but the hidden state gives {}", x.shape(),
        h.shape());
  if (cell == Cell::tanh || cell == Cell::relu) return {cell == Cell::tanh ? tanh(x + h) : relu(x + h)};
  const int64_t gates = cell == Cell::lstm ? 4 : 3;
  const Size width = size_of(x, -1) / gates;
  const Shape expected = (cell == Cell::lstm ? state.memory : state.hidden).shape();
  check(x.dim() == 2 && expected == Shape{x.size(0), x.size(1) / gates} && x.size(1) % gates == 0,
        "gates of shape {} do not match a state of shape {}", x.shape(), expected);
  const auto gate = [&](const Tensor& t, int64_t first, int64_t count = 1) {
    return t.slice(-1, width * first, width * (first + count));
  };
  if (cell == Cell::gru) {
    const Tensor open = sigmoid(gate(x, 0, 2) + gate(h, 0, 2));
    const Tensor candidate = tanh(addcmul(gate(x, 2), gate(open, 0), gate(h, 2)));
    return {addcmul(candidate, gate(open, 1), state.hidden - candidate)};
  }
  const Tensor total = x + h;
  const Tensor open = sigmoid(total);
  const Tensor memory = addcmul(gate(open, 1) * state.memory, gate(open, 0), tanh(gate(total, 2)));
  return {gate(open, 3) * tanh(memory), memory};
}

// A weight that every step uses, packed once if the kernels can take it.
class Reused {
 public:
  Reused(Tensor weight, Tensor bias) : weight_(std::move(weight)), bias_(std::move(bias)) {
    if (weight_.dtype() == DType::float32 && weight_.dim() == 2 && !Mode::current)
      packed_ = pack_weight(weight_, 1);
  }
  Tensor apply(const Tensor& x) const {
    if (!packed_.defined() || x.dtype() != DType::float32) return linear(x, weight_, bias_);
    return packed_linear(x, packed_, weight_.shape(), bias_, Tensor(), static_cast<int64_t>(Step::identity),
                         0, 0);
  }

 private:
  Tensor weight_, bias_, packed_;
};

// One direction of one layer. Its weights are input, hidden, then both biases and a projection if it has
// them.
Tensor run_direction(Cell cell, const Tensor& input, std::span<const Tensor> weights, bool has_biases,
                     bool reverse, State& state) {
  const TensorList steps = linear(input, weights[0], has_biases ? weights[2] : Tensor()).unbind(0);
  const Reused recurrent(weights[1], has_biases ? weights[3] : Tensor());
  const bool projects = weights.size() % 2 == 1;
  TensorList outputs(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    const size_t time = reverse ? steps.size() - 1 - i : i;
    state = advance(cell, steps[time], recurrent.apply(state.hidden), state);
    if (projects) state.hidden = linear(state.hidden, weights.back());
    outputs[time] = state.hidden;
  }
  return stack(outputs);
}

template <class Args>
std::array<Tensor, 3> run_layers(Cell cell, const Args& a, const State& initial) {
  const int64_t directions = a.bidirectional ? 2 : 1;
  check_rank(a.input, 3, 3);
  check(a.num_layers > 0 && initial.hidden.dim() == 3 &&
            initial.hidden.size(0) == checked_mul(a.num_layers, directions),
        "a hidden state of shape {} does not suit {} layers in {} directions", initial.hidden.shape(),
        a.num_layers, directions);
  const int64_t each = (a.has_biases ? 4 : 2) +
                       (cell == Cell::lstm && initial.memory.size(-1) != initial.hidden.size(-1) ? 1 : 0);
  check(std::ssize(a.params) == each * a.num_layers * directions, "expected {} weights and biases, not {}",
        each * a.num_layers * directions, a.params.size());
  Tensor x = a.batch_first ? a.input.transpose(0, 1) : a.input;
  check(x.size(0) > 0, "the sequence is empty");
  TensorList hidden;
  TensorList memory;
  for (int64_t layer = 0; layer < a.num_layers; ++layer) {
    if (layer > 0) x = dropout(x, a.dropout, a.train);
    TensorList outputs;
    for (int64_t i = layer * directions; i < (layer + 1) * directions; ++i) {
      State state{initial.hidden[i], cell == Cell::lstm ? initial.memory[i] : Tensor()};
      outputs.push_back(run_direction(cell, x, std::span(a.params).subspan(i * each, each), a.has_biases,
                                      i % directions == 1, state));
      hidden.push_back(state.hidden);
      memory.push_back(state.memory);
    }
    x = directions == 1 ? outputs[0] : cat(outputs, -1);
  }
  return {a.batch_first ? x.transpose(0, 1) : x, stack(hidden),
          cell == Cell::lstm ? stack(memory) : Tensor()};
}

template <class Args>
std::array<Tensor, 2> run_simple_layers(Cell cell, const Args& a) {
  const auto results = run_layers(cell, a, {a.hx});
  return {results[0], results[1]};
}

template <class Args>
State run_cell(Cell cell, const Args& a, const State& state) {
  return advance(cell, linear(a.input, a.w_ih, a.b_ih), linear(state.hidden, a.w_hh, a.b_hh), state);
}

State lstm_state(const TensorList& hx) {
  check(hx.size() == 2, "an LSTM's state is 2 tensors, not {}", hx.size());
  return {hx[0], hx[1]};
}

}  // namespace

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
TAPER_OP(gru_cell,
         "aten::gru_cell(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> Tensor"){
  .tags = Tag::thin,
  .ref = [](const Args& a) { return run_cell(Cell::gru, a, {a.hx}).hidden; },
};

TAPER_OP(rnn_tanh_cell,
         "aten::rnn_tanh_cell(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> Tensor"){
  .tags = Tag::thin,
  .ref = [](const Args& a) { return run_cell(Cell::tanh, a, {a.hx}).hidden; },
};

TAPER_OP(rnn_relu_cell,
         "aten::rnn_relu_cell(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> Tensor"){
  .tags = Tag::thin,
  .ref = [](const Args& a) { return run_cell(Cell::relu, a, {a.hx}).hidden; },
};

TAPER_OP(lstm_cell,
         "aten::lstm_cell(Tensor input, Tensor[] hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? "
         "b_hh=None) -> (Tensor, Tensor)"){
  .tags = Tag::thin,
  .ref =
      [](const Args& a) {
        const State state = run_cell(Cell::lstm, a, lstm_state(a.hx));
        return std::array{state.hidden, state.memory};
      },
};

}  // namespace taper::detail
