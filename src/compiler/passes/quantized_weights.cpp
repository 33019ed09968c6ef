#include "compiler/passes/quantized_weights.h"

#include <taper/ops.h>

#include "op_args.h"

namespace taper::detail {

Tensor QuantizedWeight::row_scales() const {
  if (has_nibbles() || values.dim() < 2 || values.numel() == 0) return {};
  Tensor column = scales;
  for (; column.dim() > 1; column = column.select(1, 0)) {
    if (column.size(1) > 1 && column.stride(1) != 0) return {};
  }
  return column.contiguous();
}

bool dequantizes_weight(const Node& node) {
  if ((node.op != &op_dequantize_bytes::op && node.op != &op_dequantize_int4::op) ||
      !std::ranges::all_of(node.inputs, is_constant) || node.result().dim() < 2)
    return false;
  if (node.op == &op_dequantize_int4::op) return true;
  const Value& zero = node.input("zero");
  return node.inputs[0].get<Tensor>().dtype() == DType::int8 &&
         (zero.is_none() || !any(zero.get<Tensor>()).item<bool>());
}

void QuantizedWeights::note(const Node& node) {
  const bool is_plain_view = node.op->rules->view && node.op->find("dtype") < 0 &&
                             !node.op->has(Tag::reads_strides) &&
                             std::ranges::all_of(std::span(node.inputs).subspan(1), is_constant);
  const auto base = is_plain_view ? found_.find(symbol_of(node.inputs[0])) : found_.end();
  const auto result_for = [&](const Tensor& first) {
    Values arguments = node.inputs;
    Values results;
    arguments[0] = first;
    call(*node.op, arguments, results);
    return results[0].get<Tensor>();
  };
  try {
    QuantizedWeight weight;
    if (base != found_.end()) {
      weight = base->second;
      if (weight.has_nibbles())
        weight.view = result_for(weight.view);
      else
        weight = {result_for(weight.values), result_for(weight.scales)};
    } else if (dequantizes_weight(node)) {
      weight = {node.inputs[0].get<Tensor>(), node.inputs[1].get<Tensor>(),
                result_for(example_of(node.inputs[0]).get<Tensor>())};
      if (!weight.has_nibbles())
        weight.scales = weight.scales.to(DType::float32).expand(weight.values.shape());
    } else {
      return;
    }
    found_[symbol_of(node.result())] = weight;
  } catch (const Error& error) {  // It is then used as floats.
    rethrow_if_interrupted(error);
  }
}

const QuantizedWeight* QuantizedWeights::find(const Value& value) const {
  const auto found = found_.find(symbol_of(value));
  if (found == found_.end()) return nullptr;
  const QuantizedWeight& w = found->second;
  const bool is_usable =
      !w.has_nibbles() || (w.view.shape() == Shape{w.values.size(0), 2 * w.values.size(1)} &&
                           w.view.is_contiguous() && w.view.storage_offset() == 0);
  return is_usable ? &w : nullptr;
}

}  // namespace taper::detail
