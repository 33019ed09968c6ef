#include "quantization/finiteness.h"

#include <algorithm>
#include <string_view>

namespace taper::detail {
namespace {

// Whether finite arguments give finite results. An operator that is missing here only costs an assertion.
bool keeps_finite(const Op& op) {
  constexpr std::string_view kNames =
      " _adaptive_avg_pool2d _native_batch_norm_legit_no_training adaptive_avg_pool2d add addmm avg_pool2d "
      "batch_norm bmm cat clamp clone constant_pad_nd conv1d conv2d conv3d convolution dropout embedding "
      "gelu hardsigmoid hardswish hardtanh layer_norm leaky_relu linear matmul max_pool2d "
      "max_pool2d_with_indices mean mm mul native_layer_norm pad relu relu6 sigmoid silu sub tanh "
      "upsample_nearest2d ";
  const bool is_view = may_alias(op) && std::ranges::none_of(op.parameters, &Parameter::written);
  if (is_view) return true;
  if (!op.name.starts_with("aten::")) return false;
  // An overload or an in-place variant counts as the operator itself.
  std::string_view name = op.name.substr(0, op.name.find('.'));
  name.remove_prefix(std::string_view("aten::").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  return kNames.find(format(" {} ", name)) != std::string_view::npos;
}

}  // namespace

Finiteness::Finiteness(const Graph& graph, size_t weight_count, const Aliases& aliases) : aliases_(aliases) {
  for (size_t i = weight_count; i < graph.inputs.size(); ++i) mark_doubtful(graph.inputs[i]);
}

bool Finiteness::is_surely_finite(const Value& value) const {
  bool is_sure = true;
  for_symbols(
      value, [&](Symbol symbol) { is_sure = is_sure && !doubtful_groups_.contains(aliases_.group(symbol)); });
  return is_sure;
}

void Finiteness::visit(const Node& node, const Value* checked) {
  const auto is_finite = [&](const Value& input) { return &input == checked || is_surely_finite(input); };
  if (node.op && keeps_finite(*node.op) && std::ranges::all_of(node.inputs, is_finite)) return;
  for (const Value& output : node.outputs) mark_doubtful(output);
  if (node.op) {
    for_written(node, [&](const Value& target) { mark_doubtful(target); });
  } else {
    // Control flow may write any of its operands.
    for (const Value& input : node.inputs) mark_doubtful(input);
  }
}

void Finiteness::mark_doubtful(const Value& value) {
  if (value.is<Tensor>() && is_integral(value.get<Tensor>().dtype())) return;
  if (value.is<Scalar>() && !value.get<Scalar>().is_floating_point()) return;
  for_symbols(value, [&](Symbol symbol) { doubtful_groups_.insert(aliases_.group(symbol)); });
}

}  // namespace taper::detail
