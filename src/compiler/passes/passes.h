// The optimizer: a short run of passes, each in its own file. They rewrite a copy of the loaded graph
// in which the weights that never change stand as constants. Blocks of control flow and nodes under
// autocast are left as they are.
#pragma once

#include "graph/capture.h"

namespace taper::detail {

// With `round`, products may round their float32 operands to bfloat16. It leaves the weights to
// pack_weights().
void optimize(Graph& graph, bool round = false, Device device = {});
// The part of that which keeps every gradient as it is, and which makes the gradients cheaper.
void simplify_for_gradients(Graph& graph);

// Replaces each operator that has no kernel for its arguments with its ref.
void decompose(Graph& graph);
void decompose_to(Graph& graph, Capture::Depth depth);
// Replaces writes to intermediate values with operators that write nothing, by way of each view's inverse.
void functionalize(Graph& graph);
void remove_dead_code(Graph& graph);
// Computes whatever depends on constants alone. What depends on shapes too is left to the plans.
// Quantized weights stay so.
void fold_constants(Graph& graph);
// Makes floats of those that no product has taken.
void fold_quantized_weights(Graph& graph);
// Frees every value whose layout no one can see, and drops the copies that only set a layout.
void choose_layouts(Graph& graph);
// Takes each size from the earliest value that has it.
void trace_sizes(Graph& graph);
void merge_common_subexpressions(Graph& graph);
// Applies the rules of patterns.h.
void rewrite_patterns(Graph& graph);
void rewrite_patterns_keeping_gradients(Graph& graph);
// Gives convolutions, and linear layers with constant weights, their packed form, which takes in a batch norm
// that follows.
void lower_matmuls(Graph& graph);
// Makes one formula of each run of pointwise operators and row reductions.
void fuse_pointwise(Graph& graph);
// Moves a formula into the product whose result it reads.
void fuse_epilogues(Graph& graph);
// Makes one product of several that read the same input, such as query, key and value.
void merge_matmuls(Graph& graph);
// Gives the products whose weights have 16 bits or fewer the kernels for those. Where the input was bytes
// too, the product takes those, and the quantization that follows it. `round` makes float32 weights bfloat16.
void lower_low_precision(Graph& graph, bool round);
// Picks Winograd's method where it pays, and fuses a 1 x 1 convolution into the depthwise one after it.
void choose_convolutions(Graph& graph);
// Makes a linear layer of each convolution whose weight is being trained and outweighs its patches, so that
// neither it nor its gradient is rearranged on every step.
void multiply_patches(Graph& graph);
// For a GPU: gives packed products their weights as they were, with what was folded into them.
void unpack_products(Graph& graph);
// Copies the constants to a GPU, and has the nodes that name a device name that one.
void place_on_device(Graph& graph, Device device);
// Packs all constant weights into one block of huge pages.
void pack_weights(Graph& graph);

// Has each node run under autocast, and gives the values the types that they then have.
void apply_autocast(Graph& graph, DType low);
void cast_outputs(Graph& graph, const Values& like);

}  // namespace taper::detail
