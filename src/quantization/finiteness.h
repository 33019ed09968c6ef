// A byte with a fixed range cannot stand for a NaN or an infinity, so int8-static asserts that each value is
// finite before it quantizes it. This analysis finds the values that need no such assertion. Leaving it out
// lets the matmul that makes such a value be fused with its quantization.
#pragma once

#include <set>

#include "graph/aliases.h"

namespace taper::detail {

// Weights count as finite, and a model's inputs do not. Overflow is ignored, as calibrated values are far
// from it.
class Finiteness {
 public:
  // The graph's first `weight_count` inputs are its weights.
  Finiteness(const Graph& graph, size_t weight_count, const Aliases& aliases);

  bool is_surely_finite(const Value& value) const;
  // Call it on the nodes in their order. `checked` is null, or the argument of this node that is known to be
  // finite.
  void visit(const Node& node, const Value* checked);

 private:
  void mark_doubtful(const Value& value);

  const Aliases& aliases_;
  std::set<Symbol> doubtful_groups_;
};

}  // namespace taper::detail
