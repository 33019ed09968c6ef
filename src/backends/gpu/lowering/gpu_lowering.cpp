// A GPU's kernels run fused matmuls as they are, and read plain weights. So lowering only has to compute
// those weights, and move the graph's constants to the device.
#include "backends/gpu/lowering/gpu_lowering.h"

#include <taper/ops.h>

#include <map>
#include <string>

#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail::gpu {
namespace {

// Equal for assemblies of the same constants.
std::string assembly_key(const nodes::assemble_weight& assembly) {
  std::string key = to_string(assembly.dtype);
  for (const Tensor& weight : assembly.weights) key += " " + view_key(weight);
  if (assembly.scale.defined()) key += " * " + view_key(assembly.scale);
  return key;
}

// Runs an assembly of constants. A convolution's kernel is fastest on a channels-last weight.
Tensor compute_weight(const nodes::assemble_weight& assembly) {
  const Tensor weight = call_with(assembly);
  return weight.dim() == 2 ? weight : weight.movedim(1, -1).contiguous().movedim(-1, 1);
}

// Gives each fused matmul its weight directly, which leaves the assemble_weight nodes dead.
void assemble_weights(Graph& graph) {
  const WeightAssemblies assemblies(graph);
  std::map<std::string, Tensor> computed;  // Layers that share their weights keep sharing them.
  for (Node& node : graph.nodes) {
    std::optional<FusedMatmul> matmul = match_fused_matmul(&node);
    const nodes::assemble_weight* assembly = matmul ? assemblies.find(matmul->weight) : nullptr;
    if (!matmul || !assembly) continue;
    if (are_constant(assembly->weights, assembly->scale)) {
      Tensor& weight = computed[assembly_key(*assembly)];
      if (!weight.defined()) weight = compute_weight(*assembly);
      matmul->weight = weight;
    } else if (assembly->weights.size() == 1 && !assembly->scale.defined()) {
      matmul->weight = assembly->weights[0];  // Passes never join or scale a weight that varies.
    }
    set_fused_matmul(node, *matmul);
  }
}

void copy_constants(Graph& graph, DeviceCopier& copier) {
  const auto copy_values = [&](Values& values) {
    for (Value& value : values) for_tensors(value, [&](Tensor& t) { t = copier(t); });
  };
  for (Node& node : graph.nodes) {
    copy_values(node.inputs);
    for (Graph& block : node.blocks) copy_constants(block, copier);
  }
  copy_values(graph.outputs);
}

void place_on_device(Graph& graph, Device device) {
  set_device_arguments(graph, device);
  DeviceCopier copier(device);
  copy_constants(graph, copier);
}

class GpuLowering final : public GraphLowering {
 public:
  std::vector<Pass> passes(bool /*round*/) const override {
    return {{"assemble_weights", assemble_weights}, {"remove_dead_code", remove_dead_code}};
  }

  void prepare_constants(Graph& graph, bool is_optimized, Device device) const override {
    // The ref of a recurrent layer packs its weight on any device. For a constant, that is done once, here.
    cpu_lowering().prepare_constants(graph, is_optimized, Device());
    run_pass(graph, "place_on_device", [&](Graph& g) { place_on_device(g, device); });
    backend_of(device).synchronize(device);  // Any stream may read the constants.
  }
};

}  // namespace

const GraphLowering& gpu_lowering() {
  static constexpr GpuLowering kLowering{};
  return kLowering;
}

}  // namespace taper::detail::gpu
