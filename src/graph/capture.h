// The mode that records operator calls as nodes of a graph. It computes only the shapes of their results.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace taper::detail {

class Capture : public Mode {
 public:
  // How far an operator is decomposed, by recording the calls that its ref makes in its place.
  enum class Depth : uint8_t {
    whole,      // Not at all.
    gradients,  // Down to operators that have a gradient rule, or that have no gradient.
    kernels,    // Down to operators that have a kernel for their arguments.
  };

  // Whether a capture at this depth would try to decompose the operator, on arguments like these.
  static bool opens(Depth depth, const Op& op, std::span<const Value> arguments);

  // New values belong to `graph`, and new nodes are appended to `nodes`. At any depth, an operator stays
  // whole if its ref writes in place, or needs a size or data that only a run has.
  Capture(Graph& graph, std::vector<Node>& nodes, Depth depth)
      : graph_(graph), nodes_(nodes), depth_(depth) {}

  // Records the calls of the operator's ref, whatever the depth. If the ref needs a size or data that only a
  // run has, it records nothing and returns false.
  bool try_inline(const Op& op, std::span<const Value> arguments, Values& results);

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;
  void record(const Op& op, std::span<const Value> arguments, Values& results);

  Graph& graph_;
  std::vector<Node>& nodes_;
  Depth depth_;
};

}  // namespace taper::detail
