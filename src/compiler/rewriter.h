// The tool with which passes change a graph. It rebuilds the graph node by node, and knows the producer and
// the number of readers of each value.
//
// A new node must mean what the nodes that it replaces meant, so the rewriter carries three things over:
// whether they had to stay in full precision, their source info, and whether their results shared memory.
#pragma once

#include <vector>

#include "compiler/sizes.h"
#include "graph/aliases.h"
#include "graph/capture.h"

namespace taper::detail {

// `made` does some of the work of `source`. This gives it the module and the operator that errors name, and
// keeps it in full precision if `source` was.
void inherit(Node& made, const Node& source);

// Call this before giving a node another operator, so that errors still name the model's own.
inline void remember_origin(Node& node) {
  if (!node.origin) node.origin = node.op;
}

// Makes a new, contiguous value of the graph. The sizes that vary are those that vary in `like`.
Tensor add_tensor_like(Graph& graph, const Tensor& like, const Shape& shape, DType dtype);
// Makes a new value of the graph that is like `like` in all but its dtype.
Tensor add_retyped(Graph& graph, const Tensor& like, DType dtype);

class Rewriter {
 public:
  explicit Rewriter(Graph& graph);

  // Calls `visit` on each node in order, apart from control flow and nodes under autocast. `visit` returns
  // true if it has replaced the node. Otherwise the node is kept, with any changes that `visit` made to it.
  //
  // The nodes added in a node's place get its source info, and that of the earlier nodes that become dead.
  void run(FunctionRef<bool(Node&)> visit);

  // Adds a node before the one being visited.
  void add(Node node);
  // Makes all later nodes read `to` in place of `from`.
  void forward(const Value& from, const Value& to);

  // Records the operators that `body` calls, down to `depth`, and makes what it returns stand for the results
  // of `node`. It adds nothing and returns false if `body` writes a tensor, or needs a size or data that only
  // a run has.
  bool replace(const Node& node, FunctionRef<Values()> body, Capture::Depth depth = Capture::Depth::whole);
  // Like replace(), for a `body` that computes the node's one result in a different way. The new way may give
  // a view or a copy, so this also returns false if the node is a view that could be told from a copy.
  bool rewrite(const Node& node, FunctionRef<Tensor()> body);

  // Returns the node whose first result is `t`. It returns null if a node has since written memory
  // that existed then, because the producer's own inputs may have changed. The pointer is valid until the
  // next node is added.
  Node* producer(const Tensor& t);
  // Returns the producer only if it calls `op`.
  Node* producer(const Tensor& t, const Op& op);
  // Returns the producer only if the node being visited is the only reader of `t`.
  Node* sole_producer(const Tensor& t);
  // Returns the latest node that calls `op`, on the terms of producer(), if it is not far back.
  Node* last(const Op& op);
  // Counts the arguments and the graph's outputs that read `t`. A value that this pass has made counts one.
  int64_t readers(const Tensor& t) const;

  Graph& graph() { return graph_; }
  // Covers only the values that the graph had before this pass.
  const Aliases& aliases() const { return aliases_; }
  // Covers the values up to the results of the node being visited.
  const Sizes& sizes();

 private:
  void copy_if_shared(const Value& declared, Value& result, const std::vector<Node>& added) const;
  bool absorbs_exact_node(const Node& replaced, const std::vector<Node>& added) const;
  void bind_results(const Values& declared, const Values& results, Symbol first_new_symbol);
  int64_t earliest_maker(const Value& value) const;
  void note_memory(const Node& node);
  bool is_stale(int64_t index) const;
  void hand_on_source_info(const Node& replaced, size_t first_added);

  Graph& graph_;
  Aliases aliases_;
  std::vector<Node> nodes_;  // The rebuilt graph so far.
  const Node* visited_ = nullptr;
  // The runs of `nodes_` between the making of some memory and a write to it. They are in order, and apart.
  std::vector<ItemRange> stale_;
  std::vector<int64_t> consulted_;  // The nodes that producer() has returned during this visit.

  // These four are indexed by symbol.
  Values replacements_;
  std::vector<int64_t> producers_;
  std::vector<int64_t> makers_;  // The node that made the value's memory, or 0 if it may be older than that.
  std::vector<int64_t> readers_;

  // Sizes are inferred only on demand, as most passes never ask for them.
  Sizes sizes_;
  size_t nodes_with_sizes_ = 0;
};

// Whether both are the same value of the graph. It is false for constants.
inline bool is_same_value(const Tensor& a, const Tensor& b) {
  return symbol_of(a) != kNoSymbol && symbol_of(a) == symbol_of(b);
}

// Whether every run has the example's shape, or the example's size along `dim`.
inline bool has_static_shape(const Tensor& t) { return t.impl_().dynamic_dims == 0; }
inline bool is_static(const Tensor& t, int64_t dim) {
  return (t.impl_().dynamic_dims >> wrap_dim(dim, t.dim()) & 1) == 0;
}

}  // namespace taper::detail
