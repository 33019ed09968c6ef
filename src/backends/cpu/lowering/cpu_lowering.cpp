// The order of the CPU's passes.
#include "backends/cpu/lowering/cpu_passes.h"
#include "base/optional_parts.h"
#include "compiler/lowering.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

class CpuLowering final : public GraphLowering {
 public:
  std::vector<Pass> passes(bool round) const override {
    std::vector<Pass> all{
      {"choose_packed_matmuls", choose_packed_matmuls},
      {"remove_dead_code", remove_dead_code},
      {"lower_low_precision", [](Graph& graph) { lower_low_precision(graph, false); }},
      {"choose_convolutions", [round](Graph& graph) { choose_convolutions(graph, round); }},
      {"remove_dead_code", remove_dead_code},
    };
    if constexpr (kHasTraining)
      all.insert(all.begin(), {"lower_transposed_matmuls", lower_transposed_matmuls});
    // Winograd's method and fused depthwise convolutions can gain more than rounding does, so they come
    // first.
    if (round) {
      all.push_back({"round_to_bfloat16", [](Graph& graph) { lower_low_precision(graph, true); }});
      all.push_back({"remove_dead_code", remove_dead_code});
    }
    all.push_back({"balance_weights", balance_weights});
    all.push_back({"remove_dead_code", remove_dead_code});
    all.push_back({"read_tied_embeddings", read_tied_embeddings});
    return all;
  }

  void prepare_constants(Graph& graph, bool is_optimized, Device /*device*/) const override {
    if (is_optimized) run_passes(graph, {{"pack_weights", pack_weights}});
  }
};

}  // namespace

const GraphLowering& cpu_lowering() {
  static constexpr CpuLowering kLowering{};
  return kLowering;
}

}  // namespace taper::detail
