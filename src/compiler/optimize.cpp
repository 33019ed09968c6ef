#include "base/cancel.h"
#include "compiler/passes/passes.h"

namespace taper::detail {

void simplify_for_gradients(Graph& graph) {
  const NoGrad no_grad;
  constexpr auto open = +[](Graph& g) { decompose_to(g, Capture::Depth::gradients); };
  for (const auto pass :
       {open, functionalize, open, remove_dead_code, fold_constants, choose_layouts,
        merge_common_subexpressions, rewrite_patterns_keeping_gradients, multiply_patches, remove_dead_code})
    pass(graph);
}

void optimize(Graph& graph, bool round, Device device) {
  const NoGrad no_grad;
  const Scoped no_mode(Mode::current, nullptr);
  const Scoped nowhere(current_sources, nullptr);
  // The first decomposition removes the idle dropouts and casts that would hide a write's true target.
  // Passes that count readers have dead code removed before them.
  constexpr auto tidy = remove_dead_code;
  for (const auto pass : {decompose,
                          functionalize,
                          decompose,
                          tidy,
                          fold_constants,
                          trace_sizes,
                          choose_layouts,
                          merge_common_subexpressions,
                          rewrite_patterns,
                          tidy,
                          decompose,
                          fold_constants,
                          merge_common_subexpressions,
                          lower_matmuls,
                          tidy,
                          fold_quantized_weights,
                          fuse_pointwise,
                          fuse_epilogues,
                          tidy,
                          merge_matmuls}) {
    stop_if_cancelled();
    pass(graph);
  }
  if (device.is_gpu()) {
    unpack_products(graph);
    tidy(graph);
    return;
  }
  lower_low_precision(graph, false);
  choose_convolutions(graph);
  tidy(graph);
  if (!round) return;
  // Winograd's method and fused depthwise convolutions gain more than rounding does, so it comes last.
  lower_low_precision(graph, true);
  tidy(graph);
}

}  // namespace taper::detail
