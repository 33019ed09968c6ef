#include "compiler/passes/fused_matmuls.h"

namespace taper::detail {
namespace {

std::vector<int64_t> constant_list(const SizeList& sizes) {
  const Shape list = values(sizes);
  return {list.begin(), list.end()};
}

}  // namespace

std::optional<FusedMatmul> match_fused_matmul(const Node* node) {
  if (const auto linear = match<nodes::fused_linear>(node))
    return FusedMatmul{linear->input, linear->weight, linear->bias, linear->operands, linear->epilogue};
  if (const auto conv = match<nodes::fused_convolution>(node))
    return FusedMatmul{conv->input, conv->weight, conv->bias, conv->operands, conv->epilogue, conv->conv};
  return std::nullopt;
}

void set_fused_matmul(Node& node, const FusedMatmul& matmul) {
  if (matmul.conv) {
    set_call(node, nodes::fused_convolution{.input = matmul.input,
                                            .weight = matmul.weight,
                                            .bias = matmul.bias,
                                            .operands = matmul.operands,
                                            .epilogue = matmul.epilogue,
                                            .conv = *matmul.conv});
  } else {
    set_call(node, nodes::fused_linear{.input = matmul.input,
                                       .weight = matmul.weight,
                                       .bias = matmul.bias,
                                       .operands = matmul.operands,
                                       .epilogue = matmul.epilogue});
  }
}

bool is_per_channel(const Tensor& t, const Node& matmul) {
  // Broadcasting aligns shapes at their ends, so the channel dimension is counted from the end.
  const int64_t from_end = calls<nodes::fused_linear>(matmul) ? 1 : matmul.result().dim() - 1;
  const int64_t channels = matmul.result().size(-from_end);
  return t.numel() == 1 || (t.numel() == channels && t.dim() >= from_end && t.size(-from_end) == channels);
}

std::optional<ConvParams> conv_params_of(const nodes::convolution& convolution) {
  if (!are_constant(convolution.stride, convolution.padding, convolution.dilation, convolution.transposed,
                    convolution.output_padding, convolution.groups) ||
      convolution.transposed.value())
    return std::nullopt;
  return ConvParams{.stride = constant_list(convolution.stride),
                    .padding = constant_list(convolution.padding),
                    .dilation = constant_list(convolution.dilation),
                    .groups = convolution.groups.value()};
}

Shape for_each_spatial_dim(const Shape& list, const Tensor& result) {
  return list.size() == 1 ? Shape::filled(result.dim() - 2, list[0]) : list;
}

Tensor add_weight_node(Rewriter& rewriter, Node node) {
  call_meta(*node.op, node.inputs, node.outputs);
  Tensor weight = rewriter.graph().add_tensor(node.result(), 0);
  node.outputs = {weight};
  rewriter.add(std::move(node));
  return weight;
}

WeightAssemblies::WeightAssemblies(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (auto assembly = match<nodes::assemble_weight>(node))
      by_result_.emplace(symbol_of(node.result()), std::move(*assembly));
  }
}

const nodes::assemble_weight* WeightAssemblies::find(const Tensor& weight) const {
  const auto found = by_result_.find(symbol_of(weight));
  return found == by_result_.end() ? nullptr : &found->second;
}

}  // namespace taper::detail
