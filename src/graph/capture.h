// The mode that records operator calls as nodes, computing only their shapes.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

class Capture : public Mode {
 public:
  // New values belong to `graph`, and new nodes go to `nodes`. An operator that `inlines` picks is
  // recorded as the calls of its ref, unless the ref needs a size or data that only a run has.
  Capture(Graph& graph, std::vector<Node>& nodes, bool (*inlines)(const Op&))
      : graph_(graph), nodes_(nodes), inlines_(inlines) {}

  // Records the ref of `op`. Where it cannot, it records nothing and returns false.
  bool try_inline(const Op& op, std::span<const Value> arguments, Values& results);

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  Graph& graph_;
  std::vector<Node>& nodes_;
  bool (*inlines_)(const Op&);
};

}  // namespace taper::detail
