// A graph's forward and backward passes, as one graph and then as two.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Its inputs are the original's and then a tangent, the gradient, of each differentiable output. Its outputs
// are the original's and then the gradient of each tracked input, which is None if it has none.
struct Joint {
  Graph graph;
  size_t inputs, outputs;           // How many the original has.
  std::vector<size_t> tangents;     // Which output each belongs to.
  std::vector<bool> is_inner = {};  // By tangent: whether another output is made from that one.
};

// Nothing if the tape must be recorded as the graph runs: where gradients pass through control flow, through
// a size that data decides, or through a write that stays one.
std::optional<Joint> differentiate(Graph graph, const std::vector<bool>& tracked);

// The forward half returns the original's outputs and then what is saved. The backward half takes that and
// then the tangents, and returns the gradients.
struct Halves {
  Graph forward, backward;
  int64_t saved_bytes;  // At the examples' sizes, without the inputs.
};

// `budget` is the share that may be saved of what would be saved for the best speed.
Halves partition(const Joint& joint, double budget);

// For a graph that gives gradients: leaves out those that are not `wanted`, and the work on its last inputs,
// the tangents, that are not `given`. A gradient that only those would reach becomes None.
void prune_gradients(Graph& graph, const std::vector<bool>& given, const std::vector<bool>& wanted);

}  // namespace taper::detail
