#include <taper/nn/recurrent.h>
#include <taper/ops.h>

#include "nn/functional.h"
#include "nn/module.h"

namespace taper::nn {
namespace {

using namespace detail;

// The sizes of any recurrent layer or cell. A cell has one layer and one direction, and no time dimension.
struct RecurrentSizes {
  int64_t output_size() const { return proj_size > 0 ? proj_size : hidden_size; }

  int64_t input_size = 0;
  int64_t hidden_size = 0;
  bool bias = true;
  int64_t num_layers = 1;
  int64_t directions = 1;
  int64_t proj_size = 0;
  bool is_cell = true;
  int64_t batch_dim = 0;  // Of the input and the output.
};

template <class Options>
RecurrentSizes recurrent_sizes(const Options& options) {
  RecurrentSizes sizes{
    .input_size = options.input_size, .hidden_size = options.hidden_size, .bias = options.bias};
  if constexpr (requires { options.num_layers; }) {
    sizes.is_cell = false;
    sizes.num_layers = options.num_layers;
    sizes.directions = options.bidirectional ? 2 : 1;
    sizes.batch_dim = options.batch_first ? 0 : 1;
  }
  if constexpr (requires { options.proj_size; }) sizes.proj_size = options.proj_size;
  return sizes;
}

void check_nonlinearity(const std::string& name) {
  check(name == "tanh" || name == "relu", "the nonlinearity must be 'tanh' or 'relu', not '{}'", name);
}

// Adds the parameters in the order in which the operators take them. The weights of all `gates` are stacked.
void build_recurrent(const Module& module, const RecurrentSizes& sizes, int64_t gates,
                     const Placement& placement) {
  check(sizes.hidden_size > 0 && sizes.num_layers > 0 && sizes.proj_size < sizes.hidden_size,
        "hidden_size and num_layers must be positive, and proj_size less than hidden_size");
  const int64_t rows = gates * sizes.hidden_size;
  for (int64_t layer = 0; layer < sizes.num_layers; ++layer) {
    for (int64_t direction = 0; direction < sizes.directions; ++direction) {
      std::string suffix = sizes.is_cell ? "" : format("_l{}", layer);
      if (direction == 1) suffix += "_reverse";
      const auto add = [&](const char* name, const Shape& shape, bool present) {
        reset_uniformly({add_parameter(module, name + suffix, shape, placement, present)}, sizes.hidden_size);
      };
      const int64_t inputs = layer == 0 ? sizes.input_size : sizes.output_size() * sizes.directions;
      add("weight_ih", {rows, inputs}, true);
      add("weight_hh", {rows, sizes.output_size()}, true);
      // A cell without biases still has their names, as in PyTorch.
      if (sizes.bias || sizes.is_cell) {
        add("bias_ih", {rows}, sizes.bias);
        add("bias_hh", {rows}, sizes.bias);
      }
      if (sizes.proj_size > 0) add("weight_hr", {sizes.proj_size, sizes.hidden_size}, true);
    }
  }
}

// The arguments of a recurrent operator. The input and the state always have a batch dimension here.
struct RecurrentCall {
  Tensor input;
  TensorList state;
  TensorList weights;
};

// Makes a state of zeros. `count` is 2 for an LSTM, and otherwise 1.
TensorList zero_state(const RecurrentSizes& sizes, const Tensor& like, int64_t batch, int count) {
  const Shape leading = sizes.is_cell ? Shape() : Shape{sizes.num_layers * sizes.directions};
  TensorList state;
  for (int i = 0; i < count; ++i)
    state.push_back(like.new_zeros(leading + Shape{batch, i == 0 ? sizes.output_size() : sizes.hidden_size}));
  return state;
}

TensorList recurrent_weights(const Module& layer) {
  TensorList weights;
  for (const auto& [name, tensor, kind] : layer.impl_().tensors) {
    if (name.starts_with("weight_") || name.starts_with("bias_")) weights.push_back(tensor);
  }
  return weights;
}

// Runs `run`, after giving an unbatched input a batch of one, and making a state of zeros if `state` is
// empty. `state_count` is 2 for an LSTM, and otherwise 1.
template <class RecurrentLayer, class Run>
TensorList run_recurrent(const RecurrentLayer& layer, const Tensor& input, TensorList state, int state_count,
                         Run run) {
  const RecurrentSizes sizes = recurrent_sizes(layer.options());
  const int64_t batched_rank = sizes.is_cell ? 2 : 3;
  const bool is_batched = input.dim() == batched_rank;
  check(is_batched || input.dim() == batched_rank - 1, "{} cannot take an input of shape {}",
        RecurrentLayer::kName, input.shape());
  RecurrentCall call{is_batched ? input : input.unsqueeze(sizes.batch_dim), std::move(state),
                     recurrent_weights(layer)};
  if (call.state.empty()) {
    call.state = zero_state(sizes, input, call.input.size(sizes.batch_dim), state_count);
  } else if (!is_batched) {
    for (Tensor& tensor : call.state) tensor = tensor.unsqueeze(-2);
  }

  const auto outputs = run(call);
  TensorList results(outputs.begin(), outputs.end());
  if (is_batched) return results;
  for (size_t i = 0; i < results.size(); ++i) results[i] = results[i].squeeze(i == 0 ? sizes.batch_dim : -2);
  return results;
}

// Each of these calls the overload of a layer's operator that takes the arguments.
template <class... A>
auto call_operator_of(const RNN& layer, const A&... arguments) {
  return layer.options().nonlinearity == "tanh" ? rnn_tanh(arguments...) : rnn_relu(arguments...);
}
template <class... A>
auto call_operator_of(const GRU& /*layer*/, const A&... arguments) {
  return gru(arguments...);
}
template <class... A>
auto call_operator_of(const LSTM& /*layer*/, const A&... arguments) {
  return lstm(arguments...);
}

template <class RecurrentLayer>
constexpr int kStateCount = std::is_same_v<RecurrentLayer, LSTM> ? 2 : 1;

// Returns the state as the layer's operator takes it.
template <class RecurrentLayer>
auto state_argument(const TensorList& state) {
  if constexpr (kStateCount<RecurrentLayer> == 2)
    return state;
  else
    return state[0];
}

template <class RecurrentLayer>
TensorList run_padded(const RecurrentLayer& layer, const Tensor& input, const TensorList& state) {
  const auto& options = layer.options();
  return run_recurrent(layer, input, state, kStateCount<RecurrentLayer>, [&](const RecurrentCall& call) {
    return call_operator_of(layer, call.input, state_argument<RecurrentLayer>(call.state), call.weights,
                            options.bias, options.num_layers, options.dropout, layer.training(),
                            options.bidirectional, options.batch_first);
  });
}

// Reorders the batch of a state. An undefined `order` leaves it as it is.
TensorList reordered(TensorList state, const Tensor& order) {
  if (!order.defined()) return state;
  for (Tensor& tensor : state) {
    check(tensor.dim() == 3 && tensor.size(1) == order.numel(),
          "a state of shape {} does not suit {} sequences", tensor.shape(), order.numel());
    tensor = tensor.index_select(1, order);
  }
  return state;
}

template <class RecurrentLayer>
PackedResult run_packed(const RecurrentLayer& layer, const utils::rnn::PackedSequence& input,
                        const TensorList& given) {
  const auto& options = layer.options();
  const TensorList state = given.empty()
                               ? zero_state(recurrent_sizes(options), input.data,
                                            input.batch_sizes[0].item<int64_t>(), kStateCount<RecurrentLayer>)
                               : reordered(given, input.sorted_indices);
  const auto results = call_operator_of(
      layer, input.data, input.batch_sizes, state_argument<RecurrentLayer>(state), recurrent_weights(layer),
      options.bias, options.num_layers, options.dropout, layer.training(), options.bidirectional);
  return {{results[0], input.batch_sizes, input.sorted_indices, input.unsorted_indices},
          reordered({results.begin() + 1, results.end()}, input.unsorted_indices)};
}

template <class Operator, class State>
auto run_cell(Operator op, const RecurrentCall& call, const State& state) {
  return op(call.input, state, call.weights.at(0), call.weights.at(1), call.weights.at(2),
            call.weights.at(3));
}

TensorList list_if_defined(const Tensor& hx) { return hx.defined() ? TensorList{hx} : TensorList(); }

// Calls forward(input, hx), where hx is a `State`.
template <class State, class RecurrentLayer>
TensorList call_recurrent(const RecurrentLayer& layer, const std::vector<nn::Argument>& arguments) {
  Tensor input;
  State hx;
  ArgumentBinder().required("input", &input).optional("hx", &hx).bind(RecurrentLayer::kName, arguments);
  return as_results(layer.forward(input, hx));
}

}  // namespace

void RNN::build_(const Placement& placement) const {
  check_nonlinearity(options().nonlinearity);
  build_recurrent(*this, recurrent_sizes(options()), 1, placement);
}

TensorList RNN::forward(const Tensor& input, const Tensor& hx) const {
  return run_padded(*this, input, list_if_defined(hx));
}

PackedResult RNN::forward(const utils::rnn::PackedSequence& input, const Tensor& hx) const {
  return run_packed(*this, input, list_if_defined(hx));
}

TensorList RNN::call_(const std::vector<nn::Argument>& arguments) const {
  return call_recurrent<Tensor>(*this, arguments);
}

void GRU::build_(const Placement& placement) const {
  build_recurrent(*this, recurrent_sizes(options()), 3, placement);
}

TensorList GRU::forward(const Tensor& input, const Tensor& hx) const {
  return run_padded(*this, input, list_if_defined(hx));
}

PackedResult GRU::forward(const utils::rnn::PackedSequence& input, const Tensor& hx) const {
  return run_packed(*this, input, list_if_defined(hx));
}

TensorList GRU::call_(const std::vector<nn::Argument>& arguments) const {
  return call_recurrent<Tensor>(*this, arguments);
}

void LSTM::build_(const Placement& placement) const {
  build_recurrent(*this, recurrent_sizes(options()), 4, placement);
}

TensorList LSTM::forward(const Tensor& input, const TensorList& hx) const {
  return run_padded(*this, input, hx);
}

PackedResult LSTM::forward(const utils::rnn::PackedSequence& input, const TensorList& hx) const {
  return run_packed(*this, input, hx);
}

TensorList LSTM::call_(const std::vector<nn::Argument>& arguments) const {
  return call_recurrent<TensorList>(*this, arguments);
}

void RNNCell::build_(const Placement& placement) const {
  check_nonlinearity(options().nonlinearity);
  build_recurrent(*this, recurrent_sizes(options()), 1, placement);
}

Tensor RNNCell::forward(const Tensor& input, const Tensor& hx) const {
  const auto op = options().nonlinearity == "tanh" ? rnn_tanh_cell : rnn_relu_cell;
  const auto step = [&](const RecurrentCall& call) { return std::array{run_cell(op, call, call.state[0])}; };
  return run_recurrent(*this, input, list_if_defined(hx), 1, step)[0];
}

TensorList RNNCell::call_(const std::vector<nn::Argument>& arguments) const {
  return call_recurrent<Tensor>(*this, arguments);
}

void GRUCell::build_(const Placement& placement) const {
  build_recurrent(*this, recurrent_sizes(options()), 3, placement);
}

Tensor GRUCell::forward(const Tensor& input, const Tensor& hx) const {
  const auto step = [](const RecurrentCall& call) {
    return std::array{run_cell(gru_cell, call, call.state[0])};
  };
  return run_recurrent(*this, input, list_if_defined(hx), 1, step)[0];
}

TensorList GRUCell::call_(const std::vector<nn::Argument>& arguments) const {
  return call_recurrent<Tensor>(*this, arguments);
}

void LSTMCell::build_(const Placement& placement) const {
  build_recurrent(*this, recurrent_sizes(options()), 4, placement);
}

TensorList LSTMCell::forward(const Tensor& input, const TensorList& hx) const {
  return run_recurrent(*this, input, hx, 2,
                       [](const RecurrentCall& call) { return run_cell(lstm_cell, call, call.state); });
}

TensorList LSTMCell::call_(const std::vector<nn::Argument>& arguments) const {
  return call_recurrent<TensorList>(*this, arguments);
}

}  // namespace taper::nn
