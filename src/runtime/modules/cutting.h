// Cutting one part out of a model's graph, and the calls of live modules out of that part.
#pragma once

#include "runtime/modules/changes.h"

namespace taper::detail {

// In a cut graph, a node without an operator or control flow stands for one call of a live module. Its inputs
// are the call's arguments and then its numbers, and its `call` indexes the source's calls.
inline bool is_live_call(const Node& node) { return !node.op && node.control == Control::none; }

struct CutGraph {
  // It has the symbols of its source. Its inputs are the weights and then the part's arguments, and then
  // those of the part's numbers that the arguments do not give.
  Graph graph;
  std::vector<size_t> outer_numbers;  // The position of each of those in the part's Boundary::numbers.
};

// `scope` is the index of the part's call, or -1 for the whole graph.
CutGraph cut_graph(const CallGraph& source, int32_t scope, const Changes& changes);

// Orders tensors as `expected` are, by their dtypes and shapes where those tell them apart. It leaves out any
// that are not expected, and returns nothing if there are too few.
std::optional<TensorList> match_tensors(const Values& expected, TensorList given);

// Returns a value for each of the call's results, given the tensors that a live module returned. If a layer
// whose result only leaves the graph now returns several, the value is their list.
Values results_of_live_call(const ModuleTree& tree, const Graph& graph, const Node& call,
                            TensorList returned);

// Runs `body`, which retraces a graph after a change, and adds the cure to any Error that it throws.
void with_advice_on_sizes(FunctionRef<void()> body);

}  // namespace taper::detail
