#include "backends/cpu/lowering/packed_matmuls.h"

namespace taper::detail {
namespace {

template <class Call>
PackedMatmul shared_arguments_of(const Call& call) {
  return {.input = call.input,
          .packed = call.packed,
          .weight_shape = values(call.weight_shape),
          .bias = call.bias,
          .operands = call.operands,
          .epilogue = call.epilogue};
}

}  // namespace

std::optional<PackedMatmul> match_packed_matmul(const Node* node) {
  if (const auto linear = match<nodes::packed_linear>(node)) return shared_arguments_of(*linear);
  const auto convolution = match<nodes::packed_convolution>(node);
  if (!convolution) return std::nullopt;
  PackedMatmul matmul = shared_arguments_of(*convolution);
  matmul.conv = convolution->conv;
  return matmul;
}

void set_packed_matmul(Node& node, const PackedMatmul& matmul) {
  if (matmul.conv) {
    set_call(node, nodes::packed_convolution{.input = matmul.input,
                                             .packed = matmul.packed,
                                             .weight_shape = matmul.weight_shape,
                                             .bias = matmul.bias,
                                             .operands = matmul.operands,
                                             .epilogue = matmul.epilogue,
                                             .conv = *matmul.conv});
  } else {
    set_call(node, nodes::packed_linear{.input = matmul.input,
                                        .packed = matmul.packed,
                                        .weight_shape = matmul.weight_shape,
                                        .bias = matmul.bias,
                                        .operands = matmul.operands,
                                        .epilogue = matmul.epilogue});
  }
}

cpu::Convolution example_convolution(const nodes::packed_convolution& convolution, const Tensor& result) {
  const auto spatial = [](const Shape& shape) { return shape.slice(2, shape.size()); };
  const Shape& input = convolution.input.shape();
  const Shape weight = values(convolution.weight_shape);
  const ConvParams& conv = convolution.conv;
  const cpu::Window window{spatial(input),
                           spatial(weight),
                           for_each_spatial_dim(conv.stride, result),
                           for_each_spatial_dim(conv.padding, result),
                           for_each_spatial_dim(conv.dilation, result),
                           spatial(result.shape())};
  return {window, input[0], input[1], weight[0], conv.groups};
}

Tensor add_word_packing(Rewriter& rewriter, const TensorList& weights, DType dtype, Size groups) {
  return add_weight_node(rewriter,
                         make_node(nodes::pack_words{.weights = weights, .dtype = dtype, .groups = groups}));
}

Packings::Packings(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (auto packing = match<nodes::pack_weight>(node))
      by_result_.emplace(symbol_of(node.result()), std::move(*packing));
  }
}

const nodes::pack_weight* Packings::find(const Tensor& packed) const {
  const auto found = by_result_.find(symbol_of(packed));
  return found == by_result_.end() ? nullptr : &found->second;
}

}  // namespace taper::detail
