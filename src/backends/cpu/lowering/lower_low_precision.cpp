// The passes before this one treat all packed products alike. It looks at the types of their weights and at
// where their inputs come from.
#include <taper/ops.h>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/pointwise.h"
#include "core/dispatch/bind.h"

namespace taper::detail {
namespace {

// A longer sum of products of 255 and 128 could overflow.
constexpr int64_t kMostIntegerTerms = 65536;

struct ByteInput {
  Tensor bytes, scale, zero;
};

// The bytes that the product's input was made from, if the kernel takes their scales.
std::optional<ByteInput> bytes_of_input(Rewriter& r, const Node& product) {
  const Tensor input = product.inputs[0].get<Tensor>();
  const auto is_reshape = [](const Node* node) {
    return node && (node->op == &op_view::op || node->op == &op_reshape::op);
  };
  const Node* source = r.producer(input);
  std::optional<Node> reshape = is_reshape(source) ? std::optional(*source) : std::nullopt;
  while (is_reshape(source)) source = r.producer(source->inputs[0].get<Tensor>());
  if (!source || source->op != &op_dequantize_bytes::op || source->input("zero").is_none())
    return std::nullopt;
  ByteInput found{source->inputs[0].get<Tensor>(), source->input("scale").get<Tensor>(),
                  source->input("zero").get<Tensor>()};
  const Sizes& sizes = r.sizes();
  const auto is_single = [](const Tensor& t) { return t.numel() == 1 && has_static_shape(t); };
  const auto is_by_row = [&](const Tensor& t) {
    return product.op == &op_packed_linear::op && t.dim() > 0 && t.dim() == found.bytes.dim() &&
           t.size(-1) == 1 && sizes.is_fixed(t, -1) && sizes.are_equal(found.bytes, -1, input, -1) &&
           sizes.spans(t, found.bytes, 1);
  };
  const bool suits = (found.scale.dim() == 0 && found.zero.dim() == 0) ||
                     (is_single(found.scale) && is_single(found.zero)) ||
                     (is_by_row(found.scale) && is_by_row(found.zero));
  // A convolution is padded with the zero point.
  const double zero = as_number(found.zero).value_or(0) + (found.bytes.dtype() == DType::int8 ? 128 : 0);
  if (!suits || !is_integral(found.zero.dtype()) || zero < 0 || zero > 255) return std::nullopt;
  if (is_constant(found.scale)) found.scale = found.scale.to(DType::float32);
  if (reshape) {
    reshape->op = &op_reshape::op;
    reshape->inputs[0] = found.bytes;
    found.bytes = r.graph().add_tensor(allocate({input.shape(), found.bytes.dtype()}, true),
                                       input.impl_().dynamic_dims);
    reshape->outputs = {found.bytes};
    r.add(std::move(*reshape));
  }
  return found;
}

// Where the formula adds an operand that was bytes, and then at most clamps, the kernel reads those bytes.
void take_byte_residual(Rewriter& r, Node& product) {
  const TensorList operands = product.input("operands").get<TensorList>();
  const Floats code = product.input("code").get<Floats>();
  const Node* source = operands.size() == 1 ? r.producer(operands[0], op_dequantize_bytes::op) : nullptr;
  if (!source || cpu::length_of(code) > 2 || source->input("zero").is_none()) return;
  const auto& bytes = source->inputs[0].get<Tensor>();
  const std::optional<double> scale = as_number(source->input("scale").get<Tensor>());
  const std::optional<double> zero = as_number(source->input("zero").get<Tensor>());
  const cpu::Instruction sum = cpu::instruction_at(code, 0);
  cpu::Instruction last = cpu::instruction_at(code, cpu::length_of(code) - 1);
  const bool clamps = last.step == PointwiseOp::clamp && last.operands[0] == 2;
  if (bytes.dtype() != DType::uint8 || !r.sizes().spans(operands[0], product.result()) || !scale || !zero ||
      *zero != static_cast<uint8_t>(std::clamp(*zero, 0.0, 255.0)) || sum.step != PointwiseOp::add ||
      sum.constants.real[0] != 1 || sum.operands[0] + sum.operands[1] != 1 ||
      (cpu::length_of(code) == 2 && !clamps))
    return;
  product.input("residual") = bytes;
  product.input("residual_scale") = *scale;
  product.input("residual_zero") = static_cast<int64_t>(*zero);
  product.input("operands") = TensorList();
  product.input("code") = Floats();
  last.operands[0] = 0;
  if (clamps) cpu::append(product.input("code").get<Floats>(), last);
}

bool take_quantization(Rewriter& r, const Node& node) {
  const Node* found = r.sole_producer(node.inputs[0].get<Tensor>());
  if (!found || found->op != &op_integer_product::op || !found->input("output").get<Floats>().empty() ||
      !std::ranges::all_of(std::span(node.inputs).subspan(1), is_constant) ||
      node.input("dtype").get<DType>() != DType::uint8)
    return false;
  Floats output;
  for (const char* name : {"scale", "zero_point", "quant_min", "quant_max"})
    output.push_back(node.input(name).as<double>());
  if (std::ranges::any_of(std::span(output).subspan(1), [](double x) { return x < 0 || x > 255; }) ||
      !(output[0] > 1e-20 && output[0] < 1e20) || output[2] > output[3])
    return false;
  Node moved = *found;
  moved.input("output") = output;
  moved.outputs = node.outputs;
  r.add(std::move(moved));
  return true;
}

void narrow(Rewriter& r, Node& node, const Values& packing, bool round) {
  const auto& weights = packing[0].get<TensorList>();
  const Shape shape = node.input("weight_shape").as<Shape>();
  const auto groups = packing[2].as<int64_t>();
  const bool rounds = round && !node.is_exact && weights[0].dtype() == DType::float32;
  const DType dtype = rounds ? DType::bfloat16 : weights[0].dtype();
  if (itemsize(dtype) > 2 || !is_constant(packing[0]) || !is_constant(node.input("bias")) ||
      cpu::is_depthwise(shape, groups))
    return;
  const bool may_be_integer = dtype == DType::int8 && product(shape) / shape[0] <= kMostIntegerTerms;
  const std::optional<ByteInput> input = may_be_integer ? bytes_of_input(r, node) : std::nullopt;
  if (!input && shape[1] * itemsize(dtype) % 4 != 0) return;

  const auto pack = [&](const TensorList& parts, DType as) {
    return add_packing(r, {parts, as, groups}, op_pack_words::op);
  };
  node.input("packed") = pack(weights, dtype);
  if (node.op == &op_packed_linear::op) node.inputs.insert(node.inputs.end(), {Shape(), Shape(), Shape(), 1});
  const Value scales =
      packing[1].is_none() || dtype == DType::uint8 ? Value() : packing[1].get<Tensor>().contiguous();
  if (!input) {
    node.op = &op_narrow_product::op;
    node.inputs.insert(
        node.inputs.end(),
        {scales, dtype, dtype == DType::uint8 ? pack({packing[1].get<Tensor>()}, DType::bfloat16) : Tensor(),
         rounds});
    return;
  }
  TensorList sums;
  for (const Tensor& weight : weights) sums.push_back(sum(weight.flatten(1), {1}, false, DType::int32));
  node.op = &op_integer_product::op;
  node.inputs[0] = input->bytes;
  node.inputs.insert(node.inputs.end(),
                     {scales, cat(sums), input->scale, input->zero, Value(), 0.0, 0, Floats()});
  take_byte_residual(r, node);
  if (const Tensor result = node.result(); result.dtype() != DType::float32) {
    const Tensor wide =
        r.graph().add_tensor(allocate({result.shape(), DType::float32}, true), result.impl_().dynamic_dims);
    Node product = node;
    product.outputs = {wide};
    r.add(std::move(product));
    node.op = &op__to_copy::op;
    node.inputs = bind_arguments(*node.op, std::array<Argument, 2>{{{"", wide}, {"dtype", result.dtype()}}});
  }
}

}  // namespace

void lower_low_precision(Graph& graph, bool round) {
  const std::vector<Values> packings = find_packings(graph);
  Rewriter r(graph);
  r.run([&](Node& node) {
    if (round && node.op == &op_attention::op && !node.is_exact) node.input("may_round") = true;
    if (is_packed_product(&node)) narrow(r, node, packings[symbol_of(node.input("packed"))], round);
    return node.op == &op_quantize_per_tensor::op && take_quantization(r, node);
  });
}

}  // namespace taper::detail
