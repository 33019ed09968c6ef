// The writers of the parts of a .pt2 file's JSON. They are the inverses of those in json_readers.h.
#pragma once

#include "formats/containers/json_writer.h"
#include "graph/exported.h"

namespace taper::detail {

// Returns an object of one member, which is how the archive writes a tagged union.
std::string tagged(std::string_view tag, std::string json);

// Returns a constant argument, such as {"as_int": 3}.
std::string write_literal(const Value& value);
// Returns a number that may vary. `formula` is SymPy's text for it.
std::string write_symbolic(const std::string& formula, const Scalar& example);
// Returns a tensor's description. `formulas` has SymPy's text for each size that varies, or is empty. Only
// with `symbolic_strides` do the strides follow those sizes, and otherwise they are the example's.
std::string write_tensor_meta(const Tensor& t, const std::vector<std::string>& formulas, bool requires_grad,
                              bool symbolic_strides = false);

// The name and the sizes that the archive must give one of a graph's inputs or outputs.
struct NamedValue {
  std::string name;
  std::vector<std::string> formulas = {};  // As for write_tensor_meta(). A number has one.
  bool requires_grad = false;
};

struct WrittenGraph {
  std::string json;
  std::vector<std::string> inputs;  // Each as an argument, such as {"as_tensor": {"name": "x"}}.
  std::vector<std::string> outputs;
  std::vector<std::string> modules;  // The paths that the nodes' stacks of modules name.
};

// Writes one of the model's graphs. `inputs` may include constants, which the graph itself does not take.
// `outputs` has an entry for each output, whose name is used if it is free.
WrittenGraph write_graph(const Exported& model, const Graph& graph,
                         const std::vector<std::pair<Value, NamedValue>>& inputs,
                         const std::vector<NamedValue>& outputs);

// Returns the JSON of a whole program, for the graph of one mode.
std::string write_program(const Exported& model, const Graph& graph, const Signature& signature);

// Returns SymPy's text for a size of that name.
std::string size_symbol(std::string_view name);

}  // namespace taper::detail
