// The graph. Its values are ordinary Values that carry a symbol: a meta tensor with an example's shape
// and strides, or a number with an example's value. A Value with no symbol is a constant. So shape
// functions and refs run on a node's arguments as they stand.
#pragma once

#include <string>
#include <vector>

#include "core/dispatch/op.h"
#include "core/source_info.h"

namespace taper::detail {

struct Node;

struct Graph {
  // A new value like `example`. `dynamic_dims` has a bit for each size that may differ in a run.
  Tensor add_tensor(const Tensor& example, uint64_t dynamic_dims);
  Scalar add_number(const Scalar& example);
  int64_t symbol_count() const { return std::ssize(pinned); }

  Values inputs = {}, outputs = {};
  std::vector<Node> nodes;
  // By symbol: the value must lie in memory in its example's order, as it did in PyTorch. That makes
  // every later view, reshape and in-place write alias exactly what it aliased there.
  std::vector<bool> pinned = {};
  // The outputs after these go to another graph or to the tape, and may lie in any order.
  size_t visible_outputs = std::numeric_limits<size_t>::max();
};

enum class Control : uint8_t {
  none,
  cond,        // Inputs: predicate, operands. Blocks: then, else.
  while_loop,  // Inputs: carried, extra. Blocks: test, body.
  scan,        // Inputs: carried, scanned, extra. Block: body. A map is a scan that carries nothing.
};

struct Node {
  const Op* op = nullptr;  // Null for control flow.
  Values inputs = {}, outputs = {};
  std::optional<DType> autocast = {};  // The low type of the autocast block that it stands in.
  std::string module = {};             // Where in the model it came from.
  bool is_exact = false;               // It stands in a block that turns autocast off.

  const Op* origin = nullptr;  // The model's operator that a pass made it from, which errors name.
  SourceInfos places = {};     // The model's nodes whose work it does, which a profile names.

  Control control = Control::none;
  int64_t carried = 0, scanned = 0;
  bool reversed = false;  // The scan runs from the last row to the first.
  std::vector<Graph> blocks = {};

  // An argument by the name in the schema.
  const Value& input(std::string_view name) const { return inputs[op->find(name)]; }
  Value& input(std::string_view name) { return inputs[op->find(name)]; }
  const Tensor& result() const { return outputs[0].get<Tensor>(); }
};

// Refuses a node from a file whose results or blocks are not those of its operator or its kind.
void check_node(const Node& node);

// Of a node as it was exported.
SourceInfos place_of(const Node& node, std::shared_ptr<const std::string> stack);

// Whether it draws numbers, which dropout does only if its flag says so.
bool is_random(const Node& node);

// Any Error that leaves `body` names the node's module and the model's operator.
void on_behalf_of(const Node& node, FunctionRef<void()> body);

inline Symbol symbol_of(const Tensor& t) { return t.impl_().symbol; }
// Of a tensor or a number; kNoSymbol for anything else.
Symbol symbol_of(const Value& value);

void for_symbols(const Value& value, FunctionRef<void(Symbol)> body);
void for_symbols(const Values& values, FunctionRef<void(Symbol)> body);
bool is_constant(const Value& value);
// Whether a run may have another number or other sizes than the example.
bool varies(const Value& value);

// `value` with each symbol replaced by table[symbol]. A symbol whose entry is None or absent stays.
Value substitute(const Value& value, const Values& table);
void substitute_all(Values& values, const Values& table);

// `value` as a shape function sees it: numbers at their examples' values, and tensors with no data.
Value example_of(const Value& value);
Values examples_of(std::span<const Value> values);

}  // namespace taper::detail
