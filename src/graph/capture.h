// The mode that records operator calls as nodes, computing only their shapes.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

class Capture : public Mode {
 public:
  // How far operators are recorded as the calls of their refs.
  enum class Depth : uint8_t {
    whole,
    gradients,  // Down to those that have a gradient rule, or no gradient.
    kernels,
  };

  // Whether the operator would give way to its ref, on arguments like these examples.
  static bool opens(Depth depth, const Op& op, std::span<const Value> arguments);

  // New values belong to `graph`, and new nodes go to `nodes`. An operator stays whole if its ref needs a
  // size or data that only a run has.
  Capture(Graph& graph, std::vector<Node>& nodes, Depth depth)
      : graph_(graph), nodes_(nodes), depth_(depth) {}

  // Records the ref of `op`. Where it cannot, it records nothing and returns false.
  bool try_inline(const Op& op, std::span<const Value> arguments, Values& results);

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  Graph& graph_;
  std::vector<Node>& nodes_;
  Depth depth_;
};

}  // namespace taper::detail
