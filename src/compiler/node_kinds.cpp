#include "compiler/node_kinds.h"

#include <taper/ops.h>

#include "core/promotion.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// `map` describes a node whose result has `result_dtype`.
std::optional<PointwiseCall> pointwise_call_of(const Map& map, DType result_dtype, DType compute) {
  const auto operands = std::span(map.operands).first(arity(map.step));
  const DType common = result_type(operands.subspan(map.promotion == Promotion::condition ? 1 : 0));
  const DType promoted = map.promotion == Promotion::to_bool || is_complex(common) ? common : result_dtype;
  if (compute_type(promoted) != compute) return std::nullopt;

  // The operator first rounds its operands to the 16-bit dtype, which a fused program would not do.
  const auto needs_no_rounding = [&](const Tensor* t) {
    return t->dtype() == promoted || (is_wrapped(*t) && result_dtype == promoted);
  };
  if (is_half(promoted) && !std::ranges::all_of(operands, needs_no_rounding)) return std::nullopt;

  PointwiseCall pointwise{.op = map.step, .operands = {}, .p = map.p.to<double>(), .q = map.q.to<double>()};
  for (const Tensor* operand : operands) pointwise.operands.push_back(*operand);
  return pointwise;
}

}  // namespace

std::optional<PointwiseCall> match_pointwise(const Node& node, DType compute) {
  if (!node.op || node.autocast || !has_one_tensor_result(node)) return std::nullopt;
  const DType dtype = node.result().dtype();
  if (const auto cast = match<nodes::_to_copy>(node)) {
    if (dtype != compute || is_complex(cast->self.dtype()) || cast->memory_format) return std::nullopt;
    return PointwiseCall{.op = PointwiseOp::identity, .operands = {cast->self}};
  }
  const AnyRules& rules = *node.op->rules;
  const auto is_tensor_or_constant = [](const Value& v) { return v.is<Tensor>() || is_constant(v); };
  if (!rules.map || !std::ranges::all_of(node.inputs, is_tensor_or_constant)) return std::nullopt;

  // A call that the operator would refuse must not be fused, so that it is still refused when the graph runs.
  std::optional<PointwiseCall> found;
  try {
    Values inferred;
    call_meta(*node.op, examples_of(node.inputs), inferred);
    if (inferred[0].get<Tensor>().dtype() != dtype) return std::nullopt;
    node.op->unbox(node.inputs.data(), [&](const AnyArgs& args) {
      if (!rules.accepts || rules.accepts(args)) found = pointwise_call_of(rules.map(args), dtype, compute);
    });
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
  }
  return found;
}

std::optional<Reduction> match_reduction(const Node& node) {
  if (const auto sum = match<nodes::sum_dim_IntList>(node))
    return Reduction{PointwiseOp::row_sum, sum->self, sum->dim.value_or(SizeList()), sum->keepdim};
  if (const auto max = match<nodes::amax>(node))
    return Reduction{PointwiseOp::row_max, max->self, max->dim, max->keepdim};
  if (const auto min = match<nodes::amin>(node))
    return Reduction{PointwiseOp::row_min, min->self, min->dim, min->keepdim};
  return std::nullopt;
}

std::optional<DimReduction> match_dim_reduction(const Node& node, DType compute) {
  const std::optional<Reduction> reduction = match_reduction(node);
  if (!reduction || node.autocast || !has_one_tensor_result(node) || !has_constant_options(node))
    return std::nullopt;
  const Tensor& input = reduction->input;
  if (input.dtype() != compute || node.result().dtype() != compute || reduction->dims.size() != 1)
    return std::nullopt;
  const int64_t dim = reduction->dims[0].value();
  if (dim < -input.dim() || dim >= input.dim()) return std::nullopt;
  return DimReduction{reduction->op, input, wrap_dim(dim, input.dim()), reduction->keepdim.as<bool>()};
}

std::optional<Reshape> match_reshape(const Node* node) {
  if (const auto view = match<nodes::view>(node)) return Reshape{view->self, view->size};
  if (const auto reshape = match<nodes::reshape>(node)) return Reshape{reshape->self, reshape->shape};
  return std::nullopt;
}

std::optional<double> as_number(const Tensor& t) {
  if (symbol_of(t) != kNoSymbol || t.numel() != 1 || is_complex(t.dtype()) || is_meta(t)) return std::nullopt;
  // item() refuses a uint64 that is too large for an int64.
  if (t.dtype() == DType::uint64) return static_cast<double>(*pointer<uint64_t>(t));
  return t.item<double>();
}

bool is_within(const Tensor& t, double limit) {
  return symbol_of(t) == kNoSymbol && !is_meta(t) && all(abs(t) <= limit).item<bool>();
}

}  // namespace taper::detail
