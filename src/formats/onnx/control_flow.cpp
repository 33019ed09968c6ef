// cond, while_loop and scan, as If, Loop and Scan.
#include "formats/onnx/lowering.h"

namespace taper::detail::onnx {
namespace {

Name predicate(const Name& value) { return reshaped(cast(value, DType::bool_), Shape()); }

Names names_of(std::span<const Value> values) {
  Names names;
  for (const Value& value : values) names.push_back(Lowering::active().name_of(value));
  return names;
}

// The outputs of a block that must leave its inputs alone.
Names run_block(const Graph& block, const Names& inputs) {
  Lowering& lowering = Lowering::active();
  Values given;
  for (size_t i = 0; i < block.inputs.size(); ++i) {
    const Value& declared = block.inputs[i];
    given.push_back(symbol_of(declared) == kNoSymbol ? declared : lowering.define(declared, inputs.at(i)));
  }
  const Names before = names_of(given);
  Names outputs = names_of(lowering.run(block, given));
  require(std::ranges::equal(before, names_of(given), {}, &Name::text, &Name::text));
  return outputs;
}

void add_outputs(const Names& values, const std::vector<DType>& dtypes) {
  require(values.size() == dtypes.size());
  for (size_t i = 0; i < values.size(); ++i) builder().output(cast(values[i], dtypes[i]));
}

}  // namespace

Names lower_control(const Node& node, const Values& arguments) {
  Names given = names_of(arguments);
  std::vector<DType> dtypes;
  for (const Value& output : node.outputs) dtypes.push_back(held_type(dtype_of(output)));
  if (node.control == Control::cond) {
    const auto branch = [&](const Graph& block) {
      return builder().nested(
          [&] { add_outputs(run_block(block, {given.begin() + 1, given.end()}), dtypes); });
    };
    return builder().add("If", {predicate(given[0])}, dtypes,
                         {{"then_branch", branch(node.blocks[0])}, {"else_branch", branch(node.blocks[1])}});
  }
  const int64_t own = node.carried + node.scanned;
  Names inputs(given.begin(), given.begin() + own);
  const auto enter = [&] {
    for (int64_t i = 0; i < own; ++i) given[i] = builder().input(given[i].dtype);
  };
  if (node.control == Control::scan) {
    const auto body = builder().nested([&] {
      enter();
      add_outputs(run_block(node.blocks[0], given), dtypes);
    });
    Attributes attributes{{"body", body}, {"num_scan_inputs", node.scanned}};
    if (node.reversed) attributes.emplace_back("scan_input_directions", Shape::filled(node.scanned, 1));
    if (const int64_t rows = std::ssize(dtypes) - node.carried; node.reversed && rows > 0)
      attributes.emplace_back("scan_output_directions", Shape::filled(rows, 1));
    return builder().add("Scan", inputs, dtypes, attributes);
  }
  const auto test = [&] { return predicate(run_block(node.blocks[0], given).at(0)); };
  inputs.insert(inputs.begin(), {Name(), test()});
  const auto body = builder().nested([&] {
    builder().input(DType::int64);
    builder().input(DType::bool_);
    for (Port& port : builder().block().inputs) port.sizes.emplace();
    enter();
    const Names next = run_block(node.blocks[1], given);
    require(std::ssize(next) == own);
    std::ranges::copy(next, given.begin());
    add_outputs({test()}, {DType::bool_});
    add_outputs(next, dtypes);
  });
  return builder().add("Loop", inputs, dtypes, {{"body", body}});
}

}  // namespace taper::detail::onnx
