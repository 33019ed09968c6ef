// A model's graph, divided into the calls of its modules.
//
// An export records the module that made each node, but not what the module was given or what it returned.
// So a call's arguments are taken to be the tensors that its nodes read from outside, and its results the
// tensors that later nodes read from it.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// One call of a module, as a range of nodes.
struct CallSpan {
  std::string path;
  int32_t caller;  // The index of the call around this one, or -1.
  size_t begin;
  size_t end;
  size_t occurrence;  // How many earlier calls have this path.
};

// The values that cross the boundary of a call.
struct Boundary {
  Values arguments;         // Tensors, in the order in which the call first reads them.
  Values numbers;           // The sizes and other numbers that the call reads from outside.
  Values results;           // Tensors, in the order of their definitions.
  Values escaping_numbers;  // The numbers that the call computes, and later nodes read.
};

class CallGraph {
 public:
  // The first inputs of `source` are the model's weights, and the `call` of its nodes indexes `recorded`. The
  // model must outlive this object.
  CallGraph(const Exported& exported, Graph source, const std::vector<ModuleCall>& recorded);

  // The indices of a module's calls, in their order.
  const std::vector<size_t>& calls_of(const std::string& path) const;
  Boundary boundary_of(size_t call) const;
  // The node that defines a value, or null for an input of the graph.
  const Node* producer(Symbol symbol) const;
  const Value& definition(Symbol symbol) const { return definitions_[symbol]; }
  // The index of the weight that this value is, if it is one.
  std::optional<size_t> weight_of(const Value& value) const;
  // The graph's inputs after the weights.
  Values user_inputs() const;

  const Exported& model;
  // It computes what `source` does, and the `call` of its nodes indexes `calls`.
  Graph graph;
  std::vector<CallSpan> calls;  // A caller comes before the calls inside it.

 private:
  void index_values();
  void read_own_weights();
  void write_state_in_place();
  void separate_shared_values();
  void find_spans(const std::vector<ModuleCall>& located);
  bool is_argument(const Tensor& value, const Node& reader, const CallSpan& span) const;

  std::map<std::string, std::vector<size_t>> calls_by_path_;
  // These are indexed by symbol.
  Values definitions_;
  std::vector<int64_t> producers_;  // The index of the node, or -1 for an input.
  std::vector<int64_t> last_uses_;  // The index of the last reader. An output is read after the last node.
  std::vector<int64_t> weights_;    // The index of the weight, or -1.
};

// Whether the node only computes or checks sizes and other numbers, and makes no tensor.
bool is_bookkeeping(const Node& node);
// Whether the node is one of those that quantization adds around a layer.
bool is_quantizer(const Node& node);
// Calls `body` for each value of the graph that these inputs or results define.
void for_definitions(const Values& values, FunctionRef<void(const Value&)> body);
// Turns the inputs or results of `source` among `values` into new values of `target`, and notes each in
// `table` under its old symbol.
void define_anew(Values& values, const Graph& source, Graph& target, Values& table);
// Gives each node a `call` that agrees with its `module`, and appends to `calls` those that were not
// recorded.
void locate_calls(Graph& graph, std::vector<ModuleCall>& calls);

}  // namespace taper::detail
