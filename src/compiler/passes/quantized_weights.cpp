#include "compiler/passes/quantized_weights.h"

#include <taper/ops.h>

#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// Whether the node is a view that would select the same elements of a tensor with another dtype or other
// strides.
bool is_logical_view(const Node& node) {
  return node.op->rules->view && node.op->find("dtype") < 0 && !node.op->has(Tag::reads_strides) &&
         has_constant_options(node);
}

// `node` is one for which dequantizes_weight() holds.
QuantizedWeight weight_dequantized_by(const Node& node) {
  // Running the shape function raises an Error if the arguments do not fit together.
  const Tensor floats = call_on(node, example_of(self_of(node)).get<Tensor>());
  if (const auto int4 = match<nodes::dequantize_int4>(node))
    return {
      .values = int4->self, .scales = int4->scales, .int4_view = floats, .is_uneven = int4->uneven.value()};
  const auto int8 = arguments_of<nodes::dequantize_bytes>(node);
  return {.values = int8.self, .scales = int8.scale.to(DType::float32).expand(int8.self.shape())};
}

QuantizedWeight view_of_weight(const Node& view, const QuantizedWeight& base) {
  if (base.is_int4())
    return {.values = base.values,
            .scales = base.scales,
            .int4_view = call_on(view, base.int4_view),
            .is_uneven = base.is_uneven};
  return {.values = call_on(view, base.values), .scales = call_on(view, base.scales)};
}

// Cuts a 4-bit weight's values and scales down to the rows that its view shows.
std::optional<QuantizedWeight> as_whole_rows(QuantizedWeight weight) {
  if (!weight.is_int4()) return weight;
  const Tensor& view = weight.int4_view;
  const int64_t length = 2 * weight.values.size(1);
  if (view.dim() != 2 || view.size(1) != length || view.numel() == 0 || !view.is_contiguous() ||
      view.storage_offset() % length != 0)
    return std::nullopt;
  for (Tensor* part : {&weight.values, &weight.scales})
    *part = part->narrow(0, view.storage_offset() / length, view.size(0));
  return weight;
}

}  // namespace

Tensor QuantizedWeight::row_scales() const {
  if (is_int4() || values.dim() < 2 || values.numel() == 0) return {};
  Tensor column = scales;
  for (; column.dim() > 1; column = column.select(1, 0)) {
    if (column.size(1) > 1 && column.stride(1) != 0) return {};
  }
  return column.contiguous();
}

bool dequantizes_weight(const Node& node) {
  if (!calls<nodes::dequantize_bytes, nodes::dequantize_int4>(node) ||
      !std::ranges::all_of(node.inputs, is_constant) || node.result().dim() < 2)
    return false;
  const auto bytes = match<nodes::dequantize_bytes>(node);
  if (!bytes) return true;
  return bytes->self.dtype() == DType::int8 && (!bytes->zero.defined() || !any(bytes->zero).item<bool>());
}

void QuantizedWeights::learn(const Node& node) {
  const auto base = is_logical_view(node) ? weights_.find(symbol_of(self_of(node))) : weights_.end();
  try {
    if (base != weights_.end())
      weights_.insert_or_assign(symbol_of(node.result()), view_of_weight(node, base->second));
    else if (dequantizes_weight(node))
      weights_.insert_or_assign(symbol_of(node.result()), weight_dequantized_by(node));
  } catch (const Error& error) {  // The weight is then used as floats.
    rethrow_if_interrupted(error);
  }
}

std::optional<QuantizedWeight> QuantizedWeights::find(const Tensor& t) const {
  const auto found = weights_.find(symbol_of(t));
  return found == weights_.end() ? std::nullopt : as_whole_rows(found->second);
}

std::optional<QuantizedWeight> QuantizedWeights::find_transpose(const Tensor& t) const {
  const auto found = weights_.find(symbol_of(t));
  if (found == weights_.end()) return std::nullopt;
  return as_whole_rows(view_of_weight(make_node(nodes::t{.self = t}), found->second));
}

}  // namespace taper::detail
