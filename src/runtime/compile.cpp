// taper::compile(), which records a function's operators and runs them as an optimized graph.
#include <taper/compile.h>

#include "compiler/lazy.h"

namespace taper {

TensorFunction compile(TensorFunction function, double memory_budget) {
  return [function = std::move(function),
          compiler = std::make_shared<detail::LazyCompiler>(memory_budget)](const TensorList& inputs) {
    TensorList outputs;
    compiler->run([&] { outputs = function(inputs); });
    return outputs;
  };
}

}  // namespace taper
