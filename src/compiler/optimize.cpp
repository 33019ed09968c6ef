#include "compiler/passes.h"

namespace taper::detail {

void optimize(Graph& graph) {
  // The first decomposition removes the idle dropouts and casts that would hide a write's true target.
  // Passes that count readers have dead code removed before them.
  constexpr auto tidy = remove_dead_code;
  for (const auto pass : {decompose,
                          functionalize,
                          decompose,
                          tidy,
                          fold_constants,
                          choose_layouts,
                          merge_common_subexpressions,
                          rewrite_patterns,
                          tidy,
                          decompose,
                          fold_constants,
                          merge_common_subexpressions,
                          lower_products,
                          tidy,
                          fuse_pointwise,
                          fuse_epilogues,
                          tidy,
                          merge_products,
                          choose_convolutions,
                          tidy,
                          pack_weights}) {
    pass(graph);
  }
}

}  // namespace taper::detail
