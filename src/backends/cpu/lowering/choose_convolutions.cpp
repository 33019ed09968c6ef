// Chooses a faster algorithm for some packed convolutions: Winograd's, or one kernel for a 1 x 1 convolution
// and the depthwise one after it. The choices go by the sizes that a run is likely to have. They are correct
// at any size, if not always the fastest.
#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/lowering/cpu_passes.h"
#include "backends/cpu/lowering/packed_matmuls.h"

namespace taper::detail {
namespace {

// An example is often tiny, and says little about the sizes that vary. Those count as at least what image
// networks usually have: 56 pixels on a side at 64 channels, and half as many each time that the channels
// double.
cpu::Convolution likely_convolution(const nodes::packed_convolution& convolution, const Tensor& result) {
  constexpr int64_t kSideTimesChannels = int64_t{56} * 64;
  cpu::Convolution likely = example_convolution(convolution, result);
  const int64_t usual_side = kSideTimesChannels / std::max<int64_t>(likely.out_channels, 1);
  for (int64_t d = 0; d < likely.window.output.size(); ++d) {
    if (!is_static(result, d + 2)) likely.window.output[d] = std::max(likely.window.output[d], usual_side);
  }
  return likely;
}

// Changes the node in place if the cost model favours Winograd's method, and returns whether it did.
bool use_winograd(Rewriter& rewriter, Node& node, const nodes::packed_convolution& convolution,
                  nodes::pack_weight packing, bool round) {
  const cpu::Convolution example = likely_convolution(convolution, node.result());
  const bool varies = !is_constant(packing.weights);
  const int64_t side = cpu::winograd_side(example, varies, round && !node.is_exact && !varies);
  // The kernel reads the original weight too, which must still be what was packed.
  if (side == 0 || rewriter.aliases().is_written(packing.weights)) return false;
  packing.side = side;
  set_call(node, nodes::winograd_convolution{.input = convolution.input,
                                             .packed = add_weight_node(rewriter, make_node(packing)),
                                             .weight = packing.weights[0],
                                             .bias = convolution.bias,
                                             .operands = convolution.operands,
                                             .epilogue = convolution.epilogue,
                                             .scale = packing.scale,
                                             .padding = example.window.padding,
                                             .side = side});
  return true;
}

// Whether it is a plain 1 x 1 convolution, like that which expands the channels in an inverted residual
// block.
bool is_expansion(const nodes::packed_convolution& convolution, const Tensor& result) {
  // Each band computes some rows of its neighbours again. With more inputs than this, that costs more than
  // the trip through memory that fusing saves.
  constexpr int64_t kMaxInputs = 192;
  if (!convolution.operands.empty() || convolution.input.size(1) > kMaxInputs) return false;
  const cpu::Convolution example = example_convolution(convolution, result);
  return example.groups == 1 && product(example.window.kernel) == 1 && product(example.window.stride) == 1 &&
         std::ranges::max(example.window.padding) == 0;
}

// If the node is a depthwise convolution that alone reads an expansion, has it do the work of both.
void fuse_expansion(Rewriter& rewriter, Node& node, const nodes::packed_convolution& depthwise) {
  if (!cpu::is_depthwise(values(depthwise.weight_shape), depthwise.conv.groups)) return;
  const Node* producer = rewriter.sole_producer(depthwise.input);
  const auto expansion = match<nodes::packed_convolution>(producer);
  if (!expansion || !is_expansion(*expansion, producer->result())) return;
  node.sources = merge_sources(producer->sources, node.sources);
  node.is_exact = node.is_exact || producer->is_exact;
  set_call(node, nodes::expanded_depthwise{.input = expansion->input,
                                           .packed = depthwise.packed,
                                           .weight_shape = depthwise.weight_shape,
                                           .bias = depthwise.bias,
                                           .operands = depthwise.operands,
                                           .epilogue = depthwise.epilogue,
                                           .conv = depthwise.conv,
                                           .expansion_packed = expansion->packed,
                                           .expansion_bias = expansion->bias,
                                           .expansion_epilogue = expansion->epilogue});
}

}  // namespace

void choose_convolutions(Graph& graph, bool round) {
  const Packings packings(graph);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    const auto convolution = match<nodes::packed_convolution>(node);
    const nodes::pack_weight* packing = convolution ? packings.find(convolution->packed) : nullptr;
    if (!convolution || !packing) return false;
    if (!use_winograd(rewriter, node, *convolution, *packing, round))
      fuse_expansion(rewriter, node, *convolution);
    return false;
  });
}

}  // namespace taper::detail
