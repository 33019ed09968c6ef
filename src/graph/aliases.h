// Which values of a graph may share storage, and which of that storage is written.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Calls `body` for each argument that an operator's node may write.
void for_written(const Node& node, FunctionRef<void(const Value&)> body);
bool writes(const Node& node);
// Whether the results may be views of the first argument, or that argument itself.
bool may_alias(const Op& op);

class Aliases {
 public:
  explicit Aliases(const Graph& graph);

  // Equal for values that may share storage.
  Symbol group(Symbol symbol) const;
  // These ask about any value that shares storage with any tensor in `value`. They are false of a value
  // that the graph gained later.
  bool is_written(const Value& value) const { return any(written_, value); }
  // Also true of an input if any is written, since a caller may pass one array twice.
  bool may_change(const Value& value) const {
    return is_written(value) || (writes_inputs_ && reaches_input(value));
  }
  // Its layout shows through a write or a stride, or decides which of the caller's results share memory.
  bool has_visible_layout(const Value& value) const {
    return is_written(value) || has_strides_read(value) ||
           (any(returned_twice_, value) && !reaches_input(value));
  }
  // Whether anyone could tell a view of it from a copy.
  bool has_visible_sharing(const Value& value) const {
    return may_change(value) || has_visible_layout(value) || (reaches_input(value) && reaches_output(value));
  }
  bool reaches_input(const Value& value) const { return any(input_, value); }
  bool reaches_output(const Value& value) const { return any(output_, value); }
  bool has_strides_read(const Value& value) const { return any(strides_read_, value); }

 private:
  void join(const Values& results, const Value& source);
  void add_control(const Node& node);
  void find_returned_twice(const Graph& graph);
  bool any(const std::vector<bool>& flags, const Value& value) const;

  std::vector<Symbol> parent_;
  std::vector<bool> written_, strides_read_, input_, output_, returned_twice_;
  bool writes_inputs_ = false;
};

}  // namespace taper::detail
