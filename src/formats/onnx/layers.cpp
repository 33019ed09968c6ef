// The mappings of products, norms, attention and recurrent layers. Most have refs, but runtimes have kernels
// for them whole.
#include "formats/onnx/mapping.h"

namespace taper::detail::onnx {
namespace {

Name multiplied(const Tensor& a, const Tensor& b) { return node("MatMul", {working(a), working(b)}); }

Name linear_layer(const op_linear::Args& a) {
  require(a.weight.dim() == 2 && (!a.bias.defined() || a.bias.dim() <= 1));
  if (a.input.dim() == 2 && is_floating_point(a.input.dtype()))
    return node("Gemm", {a.input, a.weight, a.bias}, {{"transB", 1}});
  const Name product = multiplied(a.input, a.weight.t());
  return a.bias.defined() ? node("Add", {product, working(a.bias)}) : product;
}

Name product_by_groups(const op_grouped_mm_fallback::Args& a) {
  const Name ends = cast(a.offs, DType::int64);
  Name start = Shape{0};
  Names parts;
  for (int64_t group = 0; group < size_of(a.weight, 0).value(); ++group) {
    const Name end = node("Gather", {ends, Shape{group}});
    parts.push_back(
        node("MatMul", {node("Slice", {a.input, std::exchange(start, end), end}), a.weight[group]}));
  }
  const Name rest = a.input.new_zeros({size_of(a.input, 0), size_of(a.weight, 2)});
  parts.push_back(node("Slice", {rest, start, SizeList{size_of(a.input, 0)}}));
  return node("Concat", parts, {{"axis", 0}});
}

// ONNX computes the statistics in float32, and takes parameters of the input's type.
Names layer_norm_and_statistics(const op_native_layer_norm::Args& a) {
  const Name x = a.input;
  require(x.dtype != DType::float64);
  const Names inputs{x, cast(a.weight.defined() ? a.weight : ones(a.normalized_shape), x.dtype),
                     cast(a.bias, x.dtype)};
  const Attributes attributes{{"axis", -a.normalized_shape.size()}, {"epsilon", a.eps}};
  const Names all =
      builder().add("LayerNormalization", inputs, {x.dtype, DType::float32, DType::float32}, attributes);
  return {node("LayerNormalization", inputs, attributes), all[1], all[2]};
}

Names batch_norm_in_inference(const op_native_batch_norm::Args& a) {
  require(!a.training);
  const Name x = a.input;
  const auto given = [&](const Tensor& t, int otherwise) {
    return cast(t.defined() ? t : full_like(a.running_mean, otherwise), x.dtype);
  };
  const Names inputs{x, given(a.weight, 1), given(a.bias, 0), given(a.running_mean, 0),
                     given(a.running_var, 1)};
  return {node("BatchNormalization", inputs, {{"epsilon", a.eps}}), zeros({0}), zeros({0})};
}

Name softmax_along(const char* type, const Tensor& t, int64_t dim, const Tensor& out) {
  require(t.dim() > 0);
  return node(type, {cast(t, held_type(out.dtype()))}, {{"axis", dim}});
}

// `gates` has PyTorch's place for each of ONNX's gates.
template <class Args>
Names recurrent_layers(const char* type, const Args& a, const TensorList& state, const Shape& gates,
                       Attributes attributes) {
  const int64_t directions = a.bidirectional ? 2 : 1;
  const int64_t each = a.has_biases ? 4 : 2;
  const int64_t width = size_of(state[0], -1).value();
  require(is_floating_point(a.input.dtype()) && std::ssize(a.params) == each * directions * a.num_layers &&
          (!a.train || a.dropout == 0));
  attributes.insert(attributes.end(),
                    {{"hidden_size", width}, {"direction", a.bidirectional ? "bidirectional" : "forward"}});
  Name x = a.batch_first ? a.input.transpose(0, 1) : a.input;
  std::vector<Names> last(state.size());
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
    Names inputs{x, stacked({0}), stacked({1}), a.has_biases ? stacked({2, 3}) : Tensor(), Name()};
    for (const Tensor& t : state) inputs.emplace_back(t.narrow(0, first, directions));
    const Names outputs = builder().add(type, inputs, std::vector(1 + state.size(), x.dtype), attributes);
    x = node("Reshape", {permuted(outputs[0], {0, 2, 1, 3}), Shape{0, 0, directions * width}});
    for (size_t i = 0; i < state.size(); ++i) last[i].push_back(outputs[1 + i]);
  }
  Names results{a.batch_first ? permuted(x, {1, 0, 2}) : x};
  for (const Names& layers : last) results.push_back(node("Concat", layers, {{"axis", 0}}));
  return results;
}

template <class Args>
Names plain_recurrent_layers(const Args& a, const char* activation) {
  return recurrent_layers("RNN", a, {a.hx}, {0},
                          {{"activations", Texts(a.bidirectional ? 2 : 1, activation)}});
}

constexpr Mapping kLayers[] = {
  rule<op_linear>([](const auto& a) { return linear_layer(a); }),
  rule<op_matmul>([](const auto& a) { return multiplied(a.self, a.other); }),
  rule<op_mm>([](const auto& a) { return multiplied(a.self, a.mat2); }),
  rule<op_batched_matmul>([](const auto& a) { return multiplied(a.self, a.other); }),
  rule<op_grouped_mm_fallback>([](const auto& a) { return product_by_groups(a); }),
  rule<op_native_layer_norm>([](const auto& a) { return layer_norm_and_statistics(a); }),
  rule<op_native_batch_norm>([](const auto& a) { return batch_norm_in_inference(a); }),
  rule<op__softmax>(
      [](const auto& a, const Tensor& out) { return softmax_along("Softmax", a.self, a.dim, out); }),
  rule<op__log_softmax>(
      [](const auto& a, const Tensor& out) { return softmax_along("LogSoftmax", a.self, a.dim, out); }),
  // With no mask, no row is hidden whole, and the ref need not look for one.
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
