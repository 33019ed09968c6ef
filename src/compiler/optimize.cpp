// The order of the passes.
#include "compiler/autodiff/frozen_weights.h"
#include "compiler/lowering.h"
#include "compiler/passes/passes.h"
#include "graph/pass.h"

namespace taper::detail {

void simplify_for_gradients(Graph& graph) {
  const NoGrad no_grad;
  const Pass decompose_to_gradient_rules{"decompose_to_gradient_rules",
                                         [](Graph& g) { decompose_to(g, Capture::Depth::gradients); }};
  run_passes(graph, {
                      decompose_to_gradient_rules,
                      {"functionalize", functionalize},
                      decompose_to_gradient_rules,
                      {"remove_dead_code", remove_dead_code},
                      {"fold_constants", fold_constants},
                      {"choose_layouts", choose_layouts},
                      {"merge_common_subexpressions", merge_common_subexpressions},
                      {"rewrite_patterns_keeping_gradients", rewrite_patterns_keeping_gradients},
                      {"multiply_patches", multiply_patches},
                      {"split_trained_biases", split_trained_biases},
                      {"remove_dead_code", remove_dead_code},
                    });
}

void optimize(Graph& graph, bool round, Device device) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  // The first decomposition removes the no-op dropouts and casts that would hide the true target of a write.
  // Dead code is removed before each pass that counts a value's readers.
  run_passes(graph, {
                      {"decompose", decompose},
                      {"functionalize", functionalize},
                      {"decompose", decompose},
                      {"remove_dead_code", remove_dead_code},
                      {"fold_constants", fold_constants},
                      {"trace_sizes", trace_sizes},
                      {"choose_layouts", choose_layouts},
                      {"merge_common_subexpressions", merge_common_subexpressions},
                      {"rewrite_patterns", rewrite_patterns},
                      {"remove_dead_code", remove_dead_code},
                      {"decompose", decompose},
                      {"fold_constants", fold_constants},
                      {"merge_common_subexpressions", merge_common_subexpressions},
                      {"form_fused_matmuls", form_fused_matmuls},
                      {"remove_dead_code", remove_dead_code},
                      {"fold_quantized_weights", fold_quantized_weights},
                      {"fuse_pointwise", fuse_pointwise},
                      {"fuse_epilogues", fuse_epilogues},
                      {"remove_dead_code", remove_dead_code},
                      {"merge_matmuls", merge_matmuls},
                    });
  run_passes(graph, lowering_for(device).passes(round));
}

}  // namespace taper::detail
