// Rewrites that let a training step read frozen weights in the form in which inference holds them.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Adds a bias that is being trained after its frozen layer, since a fused matmul needs a constant one.
void split_trained_biases(Graph& graph);

// Takes a backward half, whose last inputs are that many tangents. The gradient of a frozen layer's input is
// a linear layer with the weight's transpose. This makes it a fused matmul that names the weight itself, with
// its integers and scales if it is quantized, so that the transpose is never made.
void name_frozen_weights(Graph& backward, size_t tangents);

}  // namespace taper::detail
