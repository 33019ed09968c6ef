// What the passes are written with: it rebuilds a graph node by node, and knows who made and who reads
// each value. The nodes that it makes keep the precision marks, the places in the model and the aliasing of
// those that they stand for.
#pragma once

#include "compiler/sizes.h"
#include "graph/aliases.h"
#include "graph/capture.h"

namespace taper::detail {

// Gives a node that does some of the work of `source` its module, its operator's name and its precision mark.
void inherit(Node& made, const Node& source);

class Rewriter {
 public:
  explicit Rewriter(Graph& graph);

  // Calls `visit` on each operator's node in turn, and keeps the node unless that returns true. The nodes
  // that it adds then get the places of that node, and of those before it that nothing reads any more.
  void run(FunctionRef<bool(Node&)> visit);

  void add(Node node);
  // Later nodes read `to` in place of `from`.
  void forward(const Value& from, const Value& to);
  // Adds the operators that `body` calls, and has what it returns stand for the results of `node`. They
  // are recorded down to `depth`. Where `body` needs a size or data
  // that only a run has, or writes anything, this adds nothing and returns false.
  bool replace(const Node& node, FunctionRef<Values()> body, Capture::Depth depth = Capture::Depth::whole);
  // The same for a `body` that comes to the values of the node's one result in another way. It also returns
  // false for a view that anyone could tell from a copy, since the new way may make either.
  bool rewrite(const Node& node, FunctionRef<Tensor()> body);

  // The operator's node that made `t`, if nothing has been written since, so that its own inputs may
  // still be read. It is valid until the next node is added.
  Node* producer(const Tensor& t);
  Node* producer(const Tensor& t, const Op& op);
  // The same, where the node being visited is the only reader.
  Node* sole_producer(const Tensor& t);
  // The latest node of that operator, on the same terms, if it is not far back.
  Node* last(const Op& op);
  int64_t readers(const Tensor& t) const;

  Graph& graph() { return graph_; }
  // Of the values that the graph had at the start.
  const Aliases& aliases() const { return aliases_; }
  // Of the values up to the results of the node being visited.
  const Sizes& sizes();

 private:
  void copy_if_shared(const Value& declared, Value& result, const std::vector<Node>& added) const;
  bool absorbs_exact_node(const Node& replaced, const std::vector<Node>& added) const;
  void pass_on_places(const Node& replaced, size_t first_added);

  Graph& graph_;
  Aliases aliases_;
  std::vector<Node> nodes_;
  Values replacements_;
  std::vector<int64_t> producers_, readers_;  // By symbol.
  int64_t last_write_ = -1;
  const Node* visited_ = nullptr;
  std::vector<int64_t> consulted_;  // The nodes that producer() has given during this visit.
  Sizes sizes_;
  size_t learned_ = 0;  // How many of the nodes `sizes_` has seen. Most passes never ask.
};

inline bool is_same_value(const Tensor& a, const Tensor& b) {
  return symbol_of(a) != kNoSymbol && symbol_of(a) == symbol_of(b);
}
inline bool has_static_shape(const Tensor& t) { return t.impl_().dynamic_dims == 0; }
inline bool is_static(const Tensor& t, int64_t dim) {
  return (t.impl_().dynamic_dims >> wrap_dim(dim, t.dim()) & 1) == 0;
}

}  // namespace taper::detail
