// The passes that adapt an optimized graph to the CPU. cpu_lowering.cpp gives their order.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Has each fused matmul whose weight is a transposed assembly read the packed weight itself.
void lower_transposed_matmuls(Graph& graph);
// Turns each fused matmul into a packed one, which reads its weight from a pack_weight node.
void choose_packed_matmuls(Graph& graph);
// Gives the packed matmuls whose weights have 16 bits or fewer the kernels for those types. If a matmul's
// input was quantized too, the matmul reads the integers, and takes in the quantization after it. `round`
// turns float32 weights into bfloat16.
void lower_low_precision(Graph& graph, bool round);
// Picks Winograd's method where it is faster, and fuses a 1 x 1 convolution into the depthwise one after it.
// `round` says that the other convolutions will take bfloat16.
void choose_convolutions(Graph& graph, bool round);
// On a CPU that has the paired kernel, has the float32 weights that gain from it packed for it.
void balance_weights(Graph& graph);
// Has an embedding that is tied to a linear layer read its rows from the layer's packed weight.
void read_tied_embeddings(Graph& graph);
// Runs the packing nodes of constant weights that are not packed yet. All their results share one block of
// huge pages.
void pack_weights(Graph& graph);

}  // namespace taper::detail
