// Alias analysis: which values of a graph may share storage, and who could observe that storage.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace taper::detail {

// Calls `body` for each argument that an operator's node may write in place.
void for_written(const Node& node, FunctionRef<void(const Value&)> body);
// Whether the node, or a node in one of its blocks, writes anything in place.
bool writes(const Node& node);
// Whether the operator's results may be views of its first argument, or that argument itself.
bool may_alias(const Op& op);

// Sorts a graph's tensors into groups that may share storage.
//
// Each question is about a whole group: is_written(t) is also true if only a view of `t` is written. For a
// list, the answer is true if it is true of any tensor. It is false for a constant, and for a value that was
// added to the graph after the analysis.
class Aliases {
 public:
  explicit Aliases(const Graph& graph);

  // The lowest symbol in the group of `symbol`.
  Symbol group(Symbol symbol) const;

  bool is_written(const Value& value) const { return is_marked(written_, value); }
  // Like is_written(), but true of every input once any is written, since a caller may pass one tensor twice.
  bool may_change(const Value& value) const {
    return is_written(value) || (writes_inputs_ && reaches_input(value));
  }
  // Whether the value's layout affects the results: through a write, through an operator that reads strides,
  // or by deciding which of the caller's results share memory.
  bool has_visible_layout(const Value& value) const {
    return is_written(value) || has_strides_read(value) ||
           (is_marked(returned_twice_, value) && !reaches_input(value));
  }
  // Whether the graph or its caller could tell a view of the value from a copy.
  bool has_visible_sharing(const Value& value) const {
    return may_change(value) || has_visible_layout(value) || (reaches_input(value) && reaches_output(value));
  }
  // Whether the group contains an input of the graph.
  bool reaches_input(const Value& value) const { return is_marked(input_, value); }
  // Whether the group contains an output of the graph.
  bool reaches_output(const Value& value) const { return is_marked(output_, value); }
  // Whether an operator such as as_strided depends on how the group lies in memory.
  bool has_strides_read(const Value& value) const { return is_marked(strides_read_, value); }

 private:
  void add_operator(const Node& node);
  void add_control_flow(const Node& node);
  void merge_groups(const Values& results, const Value& source);
  void find_returned_twice(const Graph& graph);
  bool is_marked(const std::vector<bool>& flags, const Value& value) const;

  std::vector<Symbol> parent_;  // A union-find forest over the symbols.
  // These flags are indexed by group.
  std::vector<bool> written_;
  std::vector<bool> strides_read_;
  std::vector<bool> input_;
  std::vector<bool> output_;
  std::vector<bool> returned_twice_;  // Two different outputs that the user sees are in the group.
  bool writes_inputs_ = false;
};

}  // namespace taper::detail
