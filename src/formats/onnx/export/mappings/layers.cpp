// The mappings of matmuls, norms, attention and recurrent layers. Most of these have refs, but runtimes have
// faster kernels for the whole operators.
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

OnnxValue emit_matmul(const Tensor& a, const Tensor& b) {
  return emit("MatMul", {to_working_type(a), to_working_type(b)});
}

OnnxValue lower_linear(const op_linear::Args& a) {
  require(a.weight.dim() == 2 && (!a.bias.defined() || a.bias.dim() <= 1));
  if (a.input.dim() == 2 && is_floating_point(a.input.dtype()))
    return emit("Gemm", {a.input, a.weight, a.bias}, {{"transB", 1}});
  const OnnxValue product = emit_matmul(a.input, a.weight.t());
  return a.bias.defined() ? emit("Add", {product, to_working_type(a.bias)}) : product;
}

// Each group of rows is multiplied by its own weight. Rows after the last group give zeros.
OnnxValue lower_grouped_matmul(const op_grouped_mm_fallback::Args& a) {
  const OnnxValue ends = cast(a.offs, DType::int64);
  OnnxValue start = Shape{0};
  OnnxValues parts;
  for (int64_t group = 0; group < size_of(a.weight, 0).value(); ++group) {
    const OnnxValue end = emit("Gather", {ends, Shape{group}});
    const OnnxValue rows = emit("Slice", {a.input, start, end});
    parts.push_back(emit("MatMul", {rows, a.weight[group]}));
    start = end;
  }
  const OnnxValue padding = a.input.new_zeros({size_of(a.input, 0), size_of(a.weight, 2)});
  parts.push_back(emit("Slice", {padding, start, SizeList{size_of(a.input, 0)}}));
  return emit("Concat", parts, {{"axis", 0}});
}

// ONNX computes the statistics in float32, and takes parameters of the input's type.
OnnxValues lower_layer_norm(const op_native_layer_norm::Args& a) {
  const OnnxValue x = a.input;
  require(x.dtype != DType::float64);
  const OnnxValues inputs{x, cast(a.weight.defined() ? a.weight : ones(a.normalized_shape), x.dtype),
                          cast(a.bias, x.dtype)};
  const Attributes attributes{{"axis", -a.normalized_shape.size()}, {"epsilon", a.eps}};
  // The result comes from a node of its own, so that the node with the statistics is dropped if nothing reads
  // them.
  const OnnxValues with_statistics =
      builder().add("LayerNormalization", inputs, {x.dtype, DType::float32, DType::float32}, attributes);
  return {emit("LayerNormalization", inputs, attributes), with_statistics[1], with_statistics[2]};
}

OnnxValues lower_batch_norm(const op_native_batch_norm::Args& a) {
  require(!a.training);
  const OnnxValue x = a.input;
  const auto or_default = [&](const Tensor& t, int otherwise) {
    return cast(t.defined() ? t : full_like(a.running_mean, otherwise), x.dtype);
  };
  const OnnxValues inputs{x, or_default(a.weight, 1), or_default(a.bias, 0), or_default(a.running_mean, 0),
                          or_default(a.running_var, 1)};
  return {emit("BatchNormalization", inputs, {{"epsilon", a.eps}}), zeros({0}), zeros({0})};
}

OnnxValue lower_softmax(const char* type, const Tensor& t, int64_t dim, const Tensor& out) {
  require(t.dim() > 0);
  return emit(type, {cast(t, held_type(out.dtype()))}, {{"axis", dim}});
}

// Adds one node for each layer. ONNX orders the gates differently, and `gates` has PyTorch's index for each
// of ONNX's.
template <class Args>
OnnxValues lower_recurrent(const char* type, const Args& a, const TensorList& state, const Shape& gates,
                           Attributes attributes) {
  const int64_t directions = a.bidirectional ? 2 : 1;
  const int64_t parameters_per_cell = a.has_biases ? 4 : 2;
  const int64_t hidden_size = size_of(state[0], -1).value();
  require(is_floating_point(a.input.dtype()) &&
          std::ssize(a.params) == parameters_per_cell * directions * a.num_layers &&
          (!a.train || a.dropout == 0));
  attributes.insert(attributes.end(), {{"hidden_size", hidden_size},
                                       {"direction", a.bidirectional ? "bidirectional" : "forward"}});
  OnnxValue x = a.batch_first ? a.input.transpose(0, 1) : a.input;
  std::vector<OnnxValues> final_states(state.size());
  for (int64_t first = 0; first < a.num_layers * directions; first += directions) {
    // Joins this layer's parameters with those indices, in ONNX's order of gates, and stacks the directions.
    const auto stacked = [&](const Shape& indices) {
      TensorList rows;
      for (int64_t i = first; i < first + directions; ++i) {
        TensorList parts;
        for (const int64_t k : indices) {
          for (const int64_t gate : gates)
            parts.push_back(a.params[i * parameters_per_cell + k].narrow(0, gate * hidden_size, hidden_size));
        }
        rows.push_back(cat(parts));
      }
      return stack(rows);
    };
    OnnxValues inputs{x, stacked({0}), stacked({1}), a.has_biases ? stacked({2, 3}) : Tensor(), OnnxValue()};
    for (const Tensor& t : state) inputs.emplace_back(t.narrow(0, first, directions));
    const OnnxValues outputs =
        builder().add(type, inputs, std::vector(1 + state.size(), x.dtype), attributes);
    // ONNX gives [steps, directions, batch, hidden], and the next layer takes [steps, batch, directions *
    // hidden].
    x = emit("Reshape", {permuted(outputs[0], {0, 2, 1, 3}), Shape{0, 0, directions * hidden_size}});
    for (size_t i = 0; i < state.size(); ++i) final_states[i].push_back(outputs[1 + i]);
  }
  OnnxValues results{a.batch_first ? permuted(x, {1, 0, 2}) : x};
  for (const OnnxValues& layers : final_states) results.push_back(emit("Concat", layers, {{"axis", 0}}));
  return results;
}

template <class Args>
OnnxValues lower_plain_rnn(const Args& a, const char* activation) {
  return lower_recurrent("RNN", a, {a.hx}, {0},
                         {{"activations", Strings(a.bidirectional ? 2 : 1, activation)}});
}

constexpr Mapping kLayers[] = {
  rule<op_linear>([](const auto& a) { return lower_linear(a); }),
  rule<op_matmul>([](const auto& a) { return emit_matmul(a.self, a.other); }),
  rule<op_mm>([](const auto& a) { return emit_matmul(a.self, a.mat2); }),
  rule<op_batched_matmul>([](const auto& a) { return emit_matmul(a.self, a.other); }),
  rule<op_grouped_mm_fallback>([](const auto& a) { return lower_grouped_matmul(a); }),
  rule<op_native_layer_norm>([](const auto& a) { return lower_layer_norm(a); }),
  rule<op_native_batch_norm>([](const auto& a) { return lower_batch_norm(a); }),
  rule<op__softmax>(
      [](const auto& a, const Tensor& out) { return lower_softmax("Softmax", a.self, a.dim, out); }),
  rule<op__log_softmax>(
      [](const auto& a, const Tensor& out) { return lower_softmax("LogSoftmax", a.self, a.dim, out); }),
  // Without a mask no row can be fully masked, so the call is repeated without the guard against such rows.
  rule<op_attention>([](const auto& a) {
    require(a.safe && !a.attn_mask.defined() && !a.keep.defined() && a.cap == 0);
    return attention(a.query, a.key, a.value, Tensor(), a.is_causal, a.scale, a.enable_gqa, Tensor(), 0,
                     false);
  }),
  rule<op_lstm_input>([](const auto& a) { return lower_recurrent("LSTM", a, a.hx, {0, 3, 1, 2}, {}); }),
  rule<op_gru_input>([](const auto& a) {
    return lower_recurrent("GRU", a, {a.hx}, {1, 0, 2}, {{"linear_before_reset", 1}});
  }),
  rule<op_rnn_tanh_input>([](const auto& a) { return lower_plain_rnn(a, "Tanh"); }),
  rule<op_rnn_relu_input>([](const auto& a) { return lower_plain_rnn(a, "Relu"); }),
};

}  // namespace

std::span<const Mapping> layer_mappings() { return kLayers; }

}  // namespace taper::detail::onnx
