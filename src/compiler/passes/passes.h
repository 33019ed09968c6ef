// The optimizer: a short run of passes, each in its own file. They rewrite a copy of the loaded graph
// in which the weights that never change stand as constants. Blocks of control flow and nodes under
// autocast are left as they are.
#pragma once

#include "graph/capture.h"

namespace taper::detail {

// Runs the shared passes, and then those of the device's back end. With `round`, matmuls may round their
// float32 operands to bfloat16. The constants are left to GraphLowering::prepare_constants().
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
// Turns convolutions, and linear layers with constant weights, into fused matmuls, and folds in a batch norm
// that follows. See fused_matmuls.h.
void form_fused_matmuls(Graph& graph);
// Makes one formula of each run of pointwise operators and row reductions.
void fuse_pointwise(Graph& graph);
// Moves a formula into the product whose result it reads.
void fuse_epilogues(Graph& graph);
// Makes one product of several that read the same input, such as query, key and value.
void merge_matmuls(Graph& graph);
// Makes a linear layer of each convolution whose weight is being trained and outweighs its patches, so that
// neither it nor its gradient is rearranged on every step.
void multiply_patches(Graph& graph);

// Has each node run under autocast, and gives the values the types that they then have.
void apply_autocast(Graph& graph, DType low);
void cast_outputs(Graph& graph, const Values& like);

}  // namespace taper::detail
