// The mode that records operator calls as nodes, computing only their shapes.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Whether the operator would run as its ref, on arguments like these examples.
bool needs_ref(const Op& op, std::span<const Value> arguments);

class Capture : public Mode {
 public:
  // New values belong to `graph`, and new nodes go to `nodes`. With `decomposes`, an operator that needs its
  // ref is recorded as the calls of that, unless it needs a size or data that only a run has.
  Capture(Graph& graph, std::vector<Node>& nodes, bool decomposes)
      : graph_(graph), nodes_(nodes), decomposes_(decomposes) {}

  // Records the ref of `op`. Where it cannot, it records nothing and returns false.
  bool try_inline(const Op& op, std::span<const Value> arguments, Values& results);

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  Graph& graph_;
  std::vector<Node>& nodes_;
  bool decomposes_;
};

}  // namespace taper::detail
