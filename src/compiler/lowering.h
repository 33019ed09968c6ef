// The part of the compiler that each back end supplies.
#pragma once

#include <vector>

#include "core/backend.h"
#include "graph/pass.h"

namespace taper::detail {

// Both stages run on the CPU, and until the second the graph's constants are in host memory.
class GraphLowering {
 public:
  // The passes that end optimize(). They get the fused matmuls of compiler/passes/fused_matmuls.h, and must
  // leave only operators that the back end can run. With `round`, matmuls may round their float32 operands to
  // bfloat16.
  virtual std::vector<Pass> passes(bool round) const = 0;
  // Readies the constants of a graph that is about to run on `device`. This is separate from the passes
  // because a .taper file stores the graph between the two, and because a graph that was not optimized needs
  // it too.
  virtual void prepare_constants(Graph& graph, bool is_optimized, Device device) const = 0;

 protected:
  ~GraphLowering() = default;
};

// Defined in backends/cpu/lowering.
const GraphLowering& cpu_lowering();

inline const GraphLowering& lowering_for(Device device) {
  const GraphLowering* own = backend_of(device).lowering();
  return own ? *own : cpu_lowering();
}

}  // namespace taper::detail
