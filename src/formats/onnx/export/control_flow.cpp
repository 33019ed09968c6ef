// Lowers cond, while_loop and scan to ONNX's If, Loop and Scan.
#include "formats/onnx/export/lowering.h"

namespace taper::detail::onnx {
namespace {

OnnxValue predicate(const OnnxValue& value) { return reshaped(cast(value, DType::bool_), Shape()); }

OnnxValues onnx_values(std::span<const Value> values) {
  OnnxValues names;
  for (const Value& value : values) names.push_back(Lowering::active().onnx_value(value));
  return names;
}

// Lowers a block, and returns its outputs. It declines a block that writes its inputs.
OnnxValues run_block(const Graph& block, const OnnxValues& inputs) {
  Lowering& lowering = Lowering::active();
  Values given;
  for (size_t i = 0; i < block.inputs.size(); ++i) {
    const Value& declared = block.inputs[i];
    given.push_back(symbol_of(declared) == kNoSymbol ? declared : lowering.define(declared, inputs.at(i)));
  }
  const OnnxValues before = onnx_values(given);
  OnnxValues outputs = onnx_values(lowering.run(block, given));
  require(std::ranges::equal(before, onnx_values(given), {}, &OnnxValue::text, &OnnxValue::text));
  return outputs;
}

void add_outputs(const OnnxValues& values, const std::vector<DType>& dtypes) {
  require(values.size() == dtypes.size());
  for (size_t i = 0; i < values.size(); ++i) builder().output(cast(values[i], dtypes[i]));
}

// The first operand is the predicate.
OnnxValues lower_cond(const Node& control, const OnnxValues& operands, const std::vector<DType>& dtypes) {
  const auto branch = [&](const Graph& taken) {
    return builder().nested(
        [&] { add_outputs(run_block(taken, {operands.begin() + 1, operands.end()}), dtypes); });
  };
  return builder().add(
      "If", {predicate(operands[0])}, dtypes,
      {{"then_branch", branch(control.blocks[0])}, {"else_branch", branch(control.blocks[1])}});
}

// Replaces the first `count` operands by inputs of the present subgraph. The subgraph reads the other
// operands from the graph around it.
void make_loop_inputs(OnnxValues& operands, int64_t count) {
  for (int64_t i = 0; i < count; ++i) operands[i] = builder().input(operands[i].dtype);
}

OnnxValues lower_scan(const Node& control, OnnxValues operands, const std::vector<DType>& dtypes) {
  const int64_t count = control.carried + control.scanned;
  const OnnxValues inputs(operands.begin(), operands.begin() + count);
  const auto body = builder().nested([&] {
    make_loop_inputs(operands, count);
    add_outputs(run_block(control.blocks[0], operands), dtypes);
  });
  Attributes attributes{{"body", body}, {"num_scan_inputs", control.scanned}};
  if (control.reversed) {
    attributes.emplace_back("scan_input_directions", Shape::filled(control.scanned, 1));
    const int64_t stacked = std::ssize(dtypes) - control.carried;
    if (stacked > 0) attributes.emplace_back("scan_output_directions", Shape::filled(stacked, 1));
  }
  return builder().add("Scan", inputs, dtypes, attributes);
}

// ONNX's Loop takes the condition for its first iteration, and its body gives the condition for the next. So
// the condition's block is lowered twice.
OnnxValues lower_while_loop(const Node& control, OnnxValues operands, const std::vector<DType>& dtypes) {
  const int64_t count = control.carried + control.scanned;
  const auto condition = [&] { return predicate(run_block(control.blocks[0], operands).at(0)); };
  OnnxValues inputs{OnnxValue(), condition()};  // The loop has no limit on its iterations.
  inputs.insert(inputs.end(), operands.begin(), operands.begin() + count);
  const auto body = builder().nested([&] {
    // The body's first inputs are two scalars: the iteration's number and the condition.
    builder().input(DType::int64);
    builder().input(DType::bool_);
    for (ValueInfo& info : builder().graph().inputs) info.sizes.emplace();
    make_loop_inputs(operands, count);
    const OnnxValues next = run_block(control.blocks[1], operands);
    require(std::ssize(next) == count);
    std::ranges::copy(next, operands.begin());
    add_outputs({condition()}, {DType::bool_});
    add_outputs(next, dtypes);
  });
  return builder().add("Loop", inputs, dtypes, {{"body", body}});
}

}  // namespace

OnnxValues lower_control(const Node& node, const Values& arguments) {
  const OnnxValues operands = onnx_values(arguments);
  std::vector<DType> dtypes;
  for (const Value& output : node.outputs) dtypes.push_back(held_type(dtype_of(output)));
  if (node.control == Control::cond) return lower_cond(node, operands, dtypes);
  if (node.control == Control::scan) return lower_scan(node, operands, dtypes);
  return lower_while_loop(node, operands, dtypes);
}

}  // namespace taper::detail::onnx
