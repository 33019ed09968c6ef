// Compiled gradients, in the manner of PyTorch's AOTAutograd. differentiate() makes one joint graph of the
// forward and the backward pass, and partition() splits that graph in two.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace taper::detail {

// A graph that computes both the outputs of an original graph and the gradients of its inputs.
//
// Its inputs are the original's, and then a tangent for each differentiable output. A tangent is the gradient
// of the loss with respect to that output. Its outputs are the original's, and then the gradient of each
// input that requires grad, which is None if no output depends on that input.
struct Joint {
  Graph graph;
  size_t inputs;                 // How many inputs the original has.
  size_t outputs;                // How many outputs the original has.
  std::vector<size_t> tangents;  // For each tangent, the index of the output that it belongs to.
  // For each tangent, whether another output is computed from its output. A user may ask for the gradient
  // with respect to such an output, which the joint graph does not give.
  std::vector<bool> is_inner = {};
};

// `tracked` says which inputs require grad. It returns nothing if autograd must record the graph as it runs.
// That is so where gradients pass through control flow, through a size that data decides, or through an
// in-place write that functionalization cannot remove.
std::optional<Joint> differentiate(Graph graph, const std::vector<bool>& tracked);

struct Halves {
  Graph forward;        // Returns the original's outputs, and then the values that are saved for `backward`.
  Graph backward;       // Takes the saved values and then the tangents, and returns the gradients.
  int64_t saved_bytes;  // At the example's sizes. Saved inputs are not counted, as they exist anyway.
};

// Chooses which values to save and which to compute again in the backward half. With a `budget` of 1 it
// chooses for speed. A lower budget is the fraction of those bytes that may be saved.
Halves partition(const Joint& joint, double budget);

// Takes a joint graph or a backward half, and leaves it returning only gradients. It removes the work for the
// gradients that are not `wanted`, and the work on the tangents that are not `given`. A gradient that is not
// wanted, or that only missing tangents would reach, becomes None.
void prune_gradients(Graph& graph, const std::vector<bool>& given, const std::vector<bool>& wanted);

}  // namespace taper::detail
