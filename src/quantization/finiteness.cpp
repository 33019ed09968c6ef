#include "quantization/finiteness.h"

namespace taper::detail {
namespace {

// Whether finite arguments give finite results. The list need not be complete.
bool keeps_finite(const Op& op) {
  constexpr std::string_view kNames =
      " _adaptive_avg_pool2d _native_batch_norm_legit_no_training adaptive_avg_pool2d add addmm avg_pool2d "
      "batch_norm bmm cat clamp clone constant_pad_nd conv1d conv2d conv3d convolution dropout embedding "
      "gelu "
      "hardsigmoid hardswish hardtanh layer_norm leaky_relu linear matmul max_pool2d max_pool2d_with_indices "
      "mean mm mul native_layer_norm pad relu relu6 sigmoid silu sub tanh upsample_nearest2d ";
  if (may_alias(op) && std::ranges::none_of(op.parameters, &Parameter::written)) return true;
  if (!op.name.starts_with("aten::")) return false;
  std::string_view name = op.name.substr(0, op.name.find('.'));
  name.remove_prefix(std::string_view("aten::").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  return kNames.find(format(" {} ", name)) != std::string_view::npos;
}

}  // namespace

Finiteness::Finiteness(const Graph& graph, size_t weights, const Aliases& aliases) : aliases_(aliases) {
  for (size_t i = weights; i < graph.inputs.size(); ++i) doubt(graph.inputs[i]);
}

bool Finiteness::is_sure(const Value& value) const {
  bool sure = true;
  for_symbols(value, [&](Symbol symbol) { sure = sure && !doubtful_.contains(aliases_.group(symbol)); });
  return sure;
}

void Finiteness::visit(const Node& node, int checked) {
  bool sure = node.op && keeps_finite(*node.op);
  for (int i = 0; i < std::ssize(node.inputs); ++i) sure = sure && (i == checked || is_sure(node.inputs[i]));
  if (sure) return;
  for (const Value& output : node.outputs) doubt(output);
  if (node.op) return for_written(node, [&](const Value& target) { doubt(target); });
  for (const Value& input : node.inputs) doubt(input);
}

void Finiteness::doubt(const Value& value) {
  if (value.is<Tensor>() && is_integral(value.get<Tensor>().dtype())) return;
  if (value.is<Scalar>() && !value.get<Scalar>().is_floating_point()) return;
  for_symbols(value, [&](Symbol symbol) { doubtful_.insert(aliases_.group(symbol)); });
}

}  // namespace taper::detail
