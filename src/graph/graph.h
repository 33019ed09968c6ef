// The graph: a list of nodes in the order in which they run, each of which defines new values.
//
// A value of the graph is an ordinary Value that carries a symbol, which is its index in the graph. It is
// either a meta tensor with the shape and strides of the example that the model was exported with, or a
// number with the example's value. A Value with no symbol is a constant. So shape functions and refs can run
// on a node's arguments as they stand. graph/printer.h shows a graph as text, and graph/verifier.h lists its
// rules.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dispatch/op.h"
#include "core/source_info.h"

namespace taper::detail {

struct Node;

struct Graph {
  // Makes a new value with the dtype, shape and strides of `example`. Bit d of `dynamic_dims` is set if size
  // d may differ in a run.
  Tensor add_tensor(const Tensor& example, uint64_t dynamic_dims);
  // Makes a new value for a number that only a run knows.
  Scalar add_number(const Scalar& example);
  // Symbols are never reused, so this counts the values that passes have removed too.
  int64_t symbol_count() const { return std::ssize(pinned); }

  Values inputs = {};
  Values outputs = {};
  std::vector<Node> nodes;
  // By symbol: whether the value must lie in memory in the order of its example, as it did in PyTorch. That
  // makes every later view, reshape and in-place write alias exactly what it aliased there.
  std::vector<bool> pinned = {};
  // How many of the outputs the user sees. Any others go to another graph or to autograd, so their strides do
  // not matter.
  size_t visible_outputs = std::numeric_limits<size_t>::max();
};

// The kinds of control flow, which are those of torch.cond, torch.while_loop and torch.scan.
enum class Control : uint8_t {
  none,
  cond,        // Inputs: the predicate, then the operands. Blocks: then, else.
  while_loop,  // Inputs: the carried values, then extra operands. Blocks: condition, body.
  scan,        // Inputs: carried, scanned and extra. Block: body. A map is a scan that carries nothing.
};

// One call of an operator, or one piece of control flow.
struct Node {
  const Op* op = nullptr;              // Null for control flow.
  Values inputs = {};                  // One for each parameter of the operator's schema, defaults included.
  Values outputs = {};                 // A result that is not kept may be None.
  std::optional<DType> autocast = {};  // If the node runs under autocast, the low-precision dtype.
  std::string module = {};             // The path of the module that it came from, such as "layers.0.mlp".
  bool is_exact = false;               // Whether it came from a block that turns autocast off.
  // In an exported graph, the innermost call of a module that the node belongs to, as an index into
  // Exported::calls. With -1, the call is inferred from `module` and from the nodes around this one.
  int32_t call = -1;

  const Op* origin = nullptr;  // If a pass made the node, the model's own operator. Errors name that one.
  SourceInfos sources = {};    // The exported nodes whose work this node does. Profiles name them.

  Control control = Control::none;
  int64_t carried = 0;             // How many inputs a loop carries from one iteration to the next.
  int64_t scanned = 0;             // How many inputs a scan reads row by row.
  bool reversed = false;           // Whether a scan runs from the last row to the first.
  std::vector<Graph> blocks = {};  // Each has symbols of its own, and reads only its inputs.

  // The argument that has this name in the schema.
  const Value& input(std::string_view name) const { return inputs[op->find(name)]; }
  Value& input(std::string_view name) { return inputs[op->find(name)]; }
  // The first result, which must be a tensor.
  const Tensor& result() const { return outputs[0].get<Tensor>(); }
};

// Whether an operator's node has the number and the kinds of results that its schema gives.
bool has_schema_results(const Node& node);
// Whether a node of control flow has the blocks and the operands that its kind needs.
bool has_expected_blocks(const Node& node);
// Refuses a node from a file if it fails whichever of those two checks applies to it.
void check_node(const Node& node);

// The source info of an exported node. `stack` is its Python stack trace, or null.
SourceInfos source_info_of(const Node& node, std::shared_ptr<const std::string> stack);

// Whether the node draws random numbers. Dropout does so only in training, and with a probability above 0.
bool is_random(const Node& node);

// Runs `body`. Any Error that leaves it then names the node's module and the model's operator.
void on_behalf_of(const Node& node, FunctionRef<void()> body);

inline Symbol symbol_of(const Tensor& t) { return t.impl_().symbol; }
// The symbol of a tensor or a number. Constants and lists have kNoSymbol.
Symbol symbol_of(const Value& value);

// Whether a size of a tensor may differ in a run. `dim` is not negative.
inline bool is_dynamic_dim(const Tensor& t, int64_t dim) {
  return dim < std::numeric_limits<uint64_t>::digits && (t.impl_().dynamic_dims >> dim & 1) != 0;
}

// Calls `body` for each symbol in a value, including those in a list of tensors or of sizes.
void for_symbols(const Value& value, FunctionRef<void(Symbol)> body);
void for_symbols(const Values& values, FunctionRef<void(Symbol)> body);
// Whether the value holds no symbol.
bool is_constant(const Value& value);
// Whether a number, or a size of a tensor, may differ in a run from that of the example.
bool varies(const Value& value);

// `value` with each symbol replaced by table[symbol]. A symbol whose entry is None or absent stays.
Value substitute(const Value& value, const Values& table);
void substitute_all(Values& values, const Values& table);

// Makes each node that names a device, such as that of `x.to(y.device)`, name this one. Meta stays meta.
void set_device_arguments(Graph& graph, Device device);

// `value` as a shape function sees it: with no symbols, numbers at their examples' values, and meta tensors.
Value example_of(const Value& value);
Values examples_of(std::span<const Value> values);

}  // namespace taper::detail
