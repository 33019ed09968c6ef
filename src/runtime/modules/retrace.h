// Carrying new shapes and dtypes through a graph, after a change to some of its values.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Returns the graph's value `old` with the dtype, shape and strides of `example`, and the same symbol.
Tensor with_example(const Tensor& old, const Tensor& example, uint64_t dynamic_dims);
// Whether a tensor is one that the graph's value `declared` may stand for.
bool conforms_to(const Tensor& given, const Tensor& declared);

// Give it the changed values, and then each node in turn. The nodes' results keep their symbols.
class Retracer {
 public:
  // From now on, nodes read `replacement` wherever they read `old`.
  void replace(const Value& old, const Value& replacement);
  Value present(const Value& old) const { return substitute(old, table_); }
  Values present(const Values& old) const;

  // Brings the node's arguments and results up to date. `is_edited` says that the caller has changed an
  // argument itself. It returns false if the node only checked a dtype that has changed, and must be dropped.
  // It throws, and leaves the node as it was, if the node cannot take its new arguments.
  bool update(Node& node, bool is_edited = false);
  // Does so for a whole graph, whose changed inputs have been given to replace().
  void update(Graph& graph);

  // If set, this takes the place of update(Graph&) for the blocks of control flow.
  std::function<void(Retracer&, Graph&)> update_block;

 private:
  Values results_of_blocks(Node& node) const;

  Values table_;  // By symbol.
};

}  // namespace taper::detail
