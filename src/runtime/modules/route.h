// A route runs a cut graph: its segments compiled, and between them its live modules.
#pragma once

#include "runtime/modules/cutting.h"
#include "runtime/modules/segment.h"

namespace taper::detail {

// One call that a route hands to the front end.
struct LiveCall {
  const std::string& path;
  size_t occurrence;  // As in CallSpan.
  TensorList arguments;
  Values numbers;  // The values of the call's Boundary::numbers.
};

class Route {
 public:
  // The tree must outlive the route.
  Route(const ModuleTree& tree, const CallGraph& source, int32_t scope, const Changes& changes);

  // Returns the inputs of run() for a call of the part at `path`. `numbers` are those of a LiveCall, or none.
  Values inputs_for(const std::string& path, TensorList arguments, const Values& numbers) const;
  // Whether a node or a live call reads that weight.
  bool reads_weight(size_t index) const { return is_weight_read_[index]; }
  // Whether an input goes only to replaced modules and to nodes whose weights have a new shape.
  bool may_resize(size_t input, const Changes& changes) const;

  Values run(const RunContext& context, const Values& inputs,
             FunctionRef<TensorList(const LiveCall&)> call) const;

 private:
  // A segment, or else a live call.
  struct Stage {
    std::unique_ptr<Segment> segment;
    const Node* call = nullptr;
    size_t occurrence = 0;
    Values inputs = {};
    Values outputs = {};
    std::vector<Symbol> last_uses = {};  // The values to release after the stage.
  };

  void add_segments(size_t begin, size_t end, bool follows_call);
  Graph subgraph(size_t begin, size_t end, std::vector<size_t>& weights) const;

  const ModuleTree& tree_;
  CutGraph cut_;
  Values inputs_;  // Those after the weights: the arguments, and then the outer numbers.
  std::vector<Stage> stages_;
  std::vector<bool> is_weight_read_;
  std::vector<size_t> passed_weights_;  // Those that go to a live call, or are results.
  // These are indexed by symbol.
  Values definitions_;
  std::vector<size_t> last_uses_;  // One more than the index of the last node that reads the value.
};

}  // namespace taper::detail
