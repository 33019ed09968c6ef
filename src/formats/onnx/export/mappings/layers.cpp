// The mappings of matmuls, norms, attention and recurrent layers. Most of these have refs, but runtimes have
// faster kernels for the whole operators.
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

OnnxValue multiplied(const Tensor& a, const Tensor& b) {
  return emit("MatMul", {to_working_type(a), to_working_type(b)});
}

OnnxValue linear_layer(const op_linear::Args& a) {
  require(a.weight.dim() == 2 && (!a.bias.defined() || a.bias.dim() <= 1));
  if (a.input.dim() == 2 && is_floating_point(a.input.dtype()))
    return emit("Gemm", {a.input, a.weight, a.bias}, {{"transB", 1}});
  const OnnxValue product = multiplied(a.input, a.weight.t());
  return a.bias.defined() ? emit("Add", {product, to_working_type(a.bias)}) : product;
}

// Each group of rows is multiplied by its own weight. Rows after the last group give zeros.
OnnxValue grouped_matmul(const op_grouped_mm_fallback::Args& a) {
  const OnnxValue ends = cast(a.offs, DType::int64);
  OnnxValue start = Shape{0};
  OnnxValues parts;
  for (int64_t group = 0; group < size_of(a.weight, 0).value(); ++group) {
    const OnnxValue end = emit("Gather", {ends, Shape{group}});
    const OnnxValue rows = emit("Slice", {a.input, start, end});
    parts.push_back(emit("MatMul", {rows, a.weight[group]}));
    start = end;
  }
  const OnnxValue rest = a.input.new_zeros({size_of(a.input, 0), size_of(a.weight, 2)});
  parts.push_back(emit("Slice", {rest, start, SizeList{size_of(a.input, 0)}}));
  return emit("Concat", parts, {{"axis", 0}});
}

// ONNX computes the statistics in float32, and takes parameters of the input's type.
OnnxValues layer_norm_and_statistics(const op_native_layer_norm::Args& a) {
  const OnnxValue x = a.input;
  require(x.dtype != DType::float64);
  const OnnxValues inputs{x, cast(a.weight.defined() ? a.weight : ones(a.normalized_shape), x.dtype),
                          cast(a.bias, x.dtype)};
  const Attributes attributes{{"axis", -a.normalized_shape.size()}, {"epsilon", a.eps}};
  const OnnxValues all =
      builder().add("LayerNormalization", inputs, {x.dtype, DType::float32, DType::float32}, attributes);
  return {emit("LayerNormalization", inputs, attributes), all[1], all[2]};
}

OnnxValues batch_norm_in_inference(const op_native_batch_norm::Args& a) {
  require(!a.training);
  const OnnxValue x = a.input;
  const auto given = [&](const Tensor& t, int otherwise) {
    return cast(t.defined() ? t : full_like(a.running_mean, otherwise), x.dtype);
  };
  const OnnxValues inputs{x, given(a.weight, 1), given(a.bias, 0), given(a.running_mean, 0),
                          given(a.running_var, 1)};
  return {emit("BatchNormalization", inputs, {{"epsilon", a.eps}}), zeros({0}), zeros({0})};
}

OnnxValue softmax_along(const char* type, const Tensor& t, int64_t dim, const Tensor& out) {
  require(t.dim() > 0);
  return emit(type, {cast(t, held_type(out.dtype()))}, {{"axis", dim}});
}

// Adds one node for each layer. ONNX orders the gates differently, and `gates` has PyTorch's index for each
// of ONNX's.
template <class Args>
OnnxValues recurrent_layers(const char* type, const Args& a, const TensorList& state, const Shape& gates,
                            Attributes attributes) {
  const int64_t directions = a.bidirectional ? 2 : 1;
  const int64_t each = a.has_biases ? 4 : 2;
  const int64_t width = size_of(state[0], -1).value();
  require(is_floating_point(a.input.dtype()) && std::ssize(a.params) == each * directions * a.num_layers &&
          (!a.train || a.dropout == 0));
  attributes.insert(attributes.end(),
                    {{"hidden_size", width}, {"direction", a.bidirectional ? "bidirectional" : "forward"}});
  OnnxValue x = a.batch_first ? a.input.transpose(0, 1) : a.input;
  std::vector<OnnxValues> last(state.size());
  for (int64_t first = 0; first < a.num_layers * directions; first += directions) {
    const auto stacked = [&](const Shape& which) {
      TensorList rows;
      for (int64_t i = first; i < first + directions; ++i) {
        TensorList parts;
        for (const int64_t k : which) {
          for (const int64_t gate : gates)
            parts.push_back(a.params[i * each + k].narrow(0, gate * width, width));
        }
        rows.push_back(cat(parts));
      }
      return stack(rows);
    };
    OnnxValues inputs{x, stacked({0}), stacked({1}), a.has_biases ? stacked({2, 3}) : Tensor(), OnnxValue()};
    for (const Tensor& t : state) inputs.emplace_back(t.narrow(0, first, directions));
    const OnnxValues outputs =
        builder().add(type, inputs, std::vector(1 + state.size(), x.dtype), attributes);
    x = emit("Reshape", {permuted(outputs[0], {0, 2, 1, 3}), Shape{0, 0, directions * width}});
    for (size_t i = 0; i < state.size(); ++i) last[i].push_back(outputs[1 + i]);
  }
  OnnxValues results{a.batch_first ? permuted(x, {1, 0, 2}) : x};
  for (const OnnxValues& layers : last) results.push_back(emit("Concat", layers, {{"axis", 0}}));
  return results;
}

template <class Args>
OnnxValues plain_recurrent_layers(const Args& a, const char* activation) {
  return recurrent_layers("RNN", a, {a.hx}, {0},
                          {{"activations", Strings(a.bidirectional ? 2 : 1, activation)}});
}

constexpr Mapping kLayers[] = {
  rule<op_linear>([](const auto& a) { return linear_layer(a); }),
  rule<op_matmul>([](const auto& a) { return multiplied(a.self, a.other); }),
  rule<op_mm>([](const auto& a) { return multiplied(a.self, a.mat2); }),
  rule<op_batched_matmul>([](const auto& a) { return multiplied(a.self, a.other); }),
  rule<op_grouped_mm_fallback>([](const auto& a) { return grouped_matmul(a); }),
  rule<op_native_layer_norm>([](const auto& a) { return layer_norm_and_statistics(a); }),
  rule<op_native_batch_norm>([](const auto& a) { return batch_norm_in_inference(a); }),
  rule<op__softmax>(
      [](const auto& a, const Tensor& out) { return softmax_along("Softmax", a.self, a.dim, out); }),
  rule<op__log_softmax>(
      [](const auto& a, const Tensor& out) { return softmax_along("LogSoftmax", a.self, a.dim, out); }),
  // Without a mask no row is hidden whole, so the ref need not guard against such a row.
  rule<op_attention>([](const auto& a) {
    require(a.safe && !a.attn_mask.defined() && !a.keep.defined());
    return attention(a.query, a.key, a.value, Tensor(), a.is_causal, a.scale, a.enable_gqa, Tensor(), 0,
                     false);
  }),
  rule<op_lstm_input>([](const auto& a) { return recurrent_layers("LSTM", a, a.hx, {0, 3, 1, 2}, {}); }),
  rule<op_gru_input>([](const auto& a) {
    return recurrent_layers("GRU", a, {a.hx}, {1, 0, 2}, {{"linear_before_reset", 1}});
  }),
  rule<op_rnn_tanh_input>([](const auto& a) { return plain_recurrent_layers(a, "Tanh"); }),
  rule<op_rnn_relu_input>([](const auto& a) { return plain_recurrent_layers(a, "Relu"); }),
};

}  // namespace

std::span<const Mapping> layer_mappings() { return kLayers; }

}  // namespace taper::detail::onnx
