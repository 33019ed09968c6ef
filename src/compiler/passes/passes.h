// The optimizer's passes, each of which has its own file. They rewrite a copy of the loaded graph,
// in which the weights that never change are constants. Blocks of control flow and nodes under
// autocast are left as they are.
#pragma once

#include "graph/capture.h"

namespace taper::detail {

// Runs the shared passes, and then those of the device's back end. With `round`, matmuls may round their
// float32 operands to bfloat16. The constants are left to GraphLowering::prepare_constants().
void optimize(Graph& graph, bool round = false, Device device = {});
// Runs only the passes that keep every gradient the same and make the gradients cheaper.
void simplify_for_gradients(Graph& graph);

// Replaces each operator that has no kernel for its arguments with its ref.
void decompose(Graph& graph);
// Decomposes only as far as `depth` says, for example down to the operators that have gradient rules.
void decompose_to(Graph& graph, Capture::Depth depth);
// Replaces writes to intermediate values with operators that write nothing, by way of each view's inverse.
void functionalize(Graph& graph);
// Drops the nodes that have no effect and whose results nothing reads.
void remove_dead_code(Graph& graph);
// Computes whatever depends on constants alone. What depends on shapes too is left to the plans.
// Quantized weights stay quantized.
void fold_constants(Graph& graph);
// Dequantizes the constant weights that no fused matmul reads in quantized form.
void fold_quantized_weights(Graph& graph);
// Unpins every value whose layout nothing can observe, and drops the copies that only set a layout.
void choose_layouts(Graph& graph);
// Reads each size from the earliest value that has it, so that asking for a size does not prevent fusion.
void trace_sizes(Graph& graph);
// Keeps only the first of several nodes that compute the same results.
void merge_common_subexpressions(Graph& graph);
// These apply the rules of patterns.h. The second leaves out the rules that would change a gradient.
void rewrite_patterns(Graph& graph);
void rewrite_patterns_keeping_gradients(Graph& graph);
// Turns convolutions, and linear layers with constant weights, into fused matmuls, and folds in a batch norm
// that follows. See fused_matmuls.h.
void form_fused_matmuls(Graph& graph);
// Makes one fused program of each run of pointwise operators and row reductions.
void fuse_pointwise(Graph& graph);
// Moves a fused program into the matmul whose result it reads, as that matmul's epilogue.
void fuse_epilogues(Graph& graph);
// Makes one matmul of several that read the same input, such as query, key and value.
void merge_matmuls(Graph& graph);
// Makes a linear layer of each convolution whose weight is being trained and is larger than the image's
// patches. Then neither the weight nor its gradient is rearranged on every step.
void multiply_patches(Graph& graph);

// Has each node run under autocast, and gives the values the types that they then have.
void apply_autocast(Graph& graph, DType low);
// Converts each output back to the dtype of the corresponding value in `like`.
void cast_outputs(Graph& graph, const Values& like);

}  // namespace taper::detail
