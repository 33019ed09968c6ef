// Bytes with a fixed range cannot hold a NaN, so int8-static checks the values that it rounds. This finds
// those that need no check, whose products can then be fused with their rounding.
#pragma once

#include <set>

#include "graph/aliases.h"

namespace taper::detail {

// It is told of a graph's nodes in order. Overflow is not foreseen, as calibrated values are far from it.
class Finiteness {
 public:
  Finiteness(const Graph& graph, size_t weights, const Aliases& aliases);

  bool is_sure(const Value& value) const;
  // `checked` is the index of an input that has been checked, or -1.
  void visit(const Node& node, int checked);

 private:
  void doubt(const Value& value);

  const Aliases& aliases_;
  std::set<Symbol> doubtful_;  // Groups of aliases.
};

}  // namespace taper::detail
