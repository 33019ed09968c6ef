#include "compiler/passes/pointwise.h"

#include <taper/ops.h>

#include "backends/cpu/kernels/pointwise/convert.h"
#include "core/promotion.h"
#include "op_args.h"

namespace taper::detail {

std::optional<Pointwise> as_pointwise(const Node& node, DType compute) {
  if (!node.op || node.autocast || node.outputs.size() != 1 || !node.outputs[0].is<Tensor>())
    return std::nullopt;
  const DType dtype = node.result().dtype();
  if (node.op == &op__to_copy::op) {
    const auto& source = node.inputs[0].get<Tensor>();
    if (dtype != compute || is_complex(source.dtype()) || !node.input("memory_format").is_none())
      return std::nullopt;
    return Pointwise{PointwiseOp::identity, {source}};
  }
  if (!node.op->rules->map ||
      !std::ranges::all_of(node.inputs, [](const Value& v) { return v.is<Tensor>() || is_constant(v); }))
    return std::nullopt;
  std::optional<Pointwise> result;
  try {
    Values checked;  // So that what the operator would refuse is not fused, and is refused in a run.
    call_meta(*node.op, examples_of(node.inputs), checked);
    node.op->unbox(node.inputs.data(), [&](const AnyArgs& args) {
      if (node.op->rules->accepts && !node.op->rules->accepts(args)) return;
      const Map map = node.op->rules->map(args);
      const auto operands = std::span(map.operands).first(arity(map.step));
      const DType common = result_type(operands.subspan(map.promotion == Promotion::condition ? 1 : 0));
      const DType computed = map.promotion == Promotion::to_bool || is_complex(common) ? common : dtype;
      if (compute_type(computed) != compute || checked[0].get<Tensor>().dtype() != dtype) return;
      // Operands are rounded to a 16-bit type first, which a formula would not do.
      const auto is_exact = [&](const Tensor* t) {
        return t->dtype() == computed || (is_wrapped(*t) && dtype == computed);
      };
      if (is_half(computed) && !std::ranges::all_of(operands, is_exact)) return;
      result = {map.step, {}, map.p.to<double>(), map.q.to<double>()};
      for (const Tensor* operand : operands) result->operands.push_back(*operand);
    });
  } catch (const Error& error) {  // A run reports it.
    rethrow_if_interrupted(error);
  }
  return result;
}

std::optional<Reduction> as_reduction(const Node& node, DType compute) {
  const bool is_sum = node.op == &op_sum_dim_IntList::op;
  if (node.autocast || node.outputs.size() != 1 || !node.outputs[0].is<Tensor>() ||
      (!is_sum && node.op != &op_amax::op && node.op != &op_amin::op))
    return std::nullopt;
  const auto& input = node.inputs[0].get<Tensor>();
  const Value& dims = node.input("dim");
  if (input.dtype() != compute || node.result().dtype() != compute || dims.is_none() ||
      !std::ranges::all_of(std::span(node.inputs).subspan(1), is_constant) ||
      dims.get<SizeList>().size() != 1)
    return std::nullopt;
  const int64_t dim = dims.get<SizeList>()[0].value();
  if (dim < -input.dim() || dim >= input.dim()) return std::nullopt;
  return Reduction{is_sum                    ? PointwiseOp::row_sum
                   : node.op == &op_amax::op ? PointwiseOp::row_max
                                             : PointwiseOp::row_min,
                   input, wrap_dim(dim, input.dim()), node.input("keepdim").as<bool>()};
}

std::optional<double> as_number(const Tensor& t) {
  if (symbol_of(t) != kNoSymbol || t.numel() != 1 || is_complex(t.dtype()) || is_meta(t)) return std::nullopt;
  double value = 0;
  cpu::convert({reinterpret_cast<std::byte*>(&value), DType::float64}, {pointer(t), t.dtype()}, 1);
  return value;
}

bool is_within(const Tensor& t, double limit) {
  return symbol_of(t) == kNoSymbol && !is_meta(t) && all(abs(t) <= limit).item<bool>();
}

}  // namespace taper::detail
