// Recurrent layers and their cells. `hx` is the initial state, which is zeros if it is left out.
#pragma once

#include <taper/nn/layer.h>
#include <taper/nn/sequences.h>

namespace taper::nn {

// What a recurrent layer gives for packed sequences.
struct PackedResult {
  // The last layer's hidden state at each step.
  utils::rnn::PackedSequence output;
  // Each sequence's last hidden state, and then an LSTM's last cell state, in the original order.
  TensorList state;
};

struct RNNOptions {
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t num_layers = 1;
  std::string nonlinearity = "tanh";  // Or "relu".
  bool bias = true;
  bool batch_first = false;
  double dropout = 0;
  bool bidirectional = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("input_size", &input_size)
        .required("hidden_size", &hidden_size)
        .optional("num_layers", &num_layers)
        .optional("nonlinearity", &nonlinearity)
        .optional("bias", &bias)
        .optional("batch_first", &batch_first)
        .optional("dropout", &dropout)
        .optional("bidirectional", &bidirectional);
  }
};

// Elman's recurrent network.
// The results are the output and the last hidden state.
struct RNN : Layer<RNN, RNNOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "RNN";
  TensorList forward(const Tensor& input, const Tensor& hx = {}) const;
  // Runs packed sequences, each to its own length.
  PackedResult forward(const utils::rnn::PackedSequence& input, const Tensor& hx = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

struct GRUOptions {
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;
  double dropout = 0;
  bool bidirectional = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("input_size", &input_size)
        .required("hidden_size", &hidden_size)
        .optional("num_layers", &num_layers)
        .optional("bias", &bias)
        .optional("batch_first", &batch_first)
        .optional("dropout", &dropout)
        .optional("bidirectional", &bidirectional);
  }
};

// Layers of gated recurrent units.
// The results are the output and the last hidden state.
struct GRU : Layer<GRU, GRUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "GRU";
  TensorList forward(const Tensor& input, const Tensor& hx = {}) const;
  // Runs packed sequences, each to its own length.
  PackedResult forward(const utils::rnn::PackedSequence& input, const Tensor& hx = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

struct LSTMOptions {
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;
  double dropout = 0;
  bool bidirectional = false;
  int64_t proj_size = 0;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("input_size", &input_size)
        .required("hidden_size", &hidden_size)
        .optional("num_layers", &num_layers)
        .optional("bias", &bias)
        .optional("batch_first", &batch_first)
        .optional("dropout", &dropout)
        .optional("bidirectional", &bidirectional)
        .optional("proj_size", &proj_size);
  }
};

// Layers of long short-term memory.
// `hx` holds the hidden state and the cell state. The results are the output and the last values of those
// two.
struct LSTM : Layer<LSTM, LSTMOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "LSTM";
  TensorList forward(const Tensor& input, const TensorList& hx = {}) const;
  // Runs packed sequences, each to its own length.
  PackedResult forward(const utils::rnn::PackedSequence& input, const TensorList& hx = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

struct RNNCellOptions {
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  bool bias = true;
  std::string nonlinearity = "tanh";  // Or "relu".

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("input_size", &input_size)
        .required("hidden_size", &hidden_size)
        .optional("bias", &bias)
        .optional("nonlinearity", &nonlinearity);
  }
};

// One time step of an RNN.
struct RNNCell : Layer<RNNCell, RNNCellOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "RNNCell";
  Tensor forward(const Tensor& input, const Tensor& hx = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

struct CellOptions {
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("input_size", &input_size).required("hidden_size", &hidden_size).optional("bias", &bias);
  }
};

// One time step of a GRU.
struct GRUCell : Layer<GRUCell, CellOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "GRUCell";
  Tensor forward(const Tensor& input, const Tensor& hx = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

// One time step of an LSTM.
// `hx` and the results each hold the hidden state and the cell state.
struct LSTMCell : Layer<LSTMCell, CellOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "LSTMCell";
  TensorList forward(const Tensor& input, const TensorList& hx = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

}  // namespace taper::nn
