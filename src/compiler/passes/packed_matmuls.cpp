#include "compiler/passes/packed_matmuls.h"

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

std::vector<int64_t> constant_list(const SizeList& sizes) {
  const Shape list = values(sizes);
  return {list.begin(), list.end()};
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

bool is_per_channel(const Tensor& t, const Node& matmul) {
  // Broadcasting aligns shapes at their ends, so the channel dimension is counted from the end.
  const int64_t from_end = calls<nodes::packed_linear>(matmul) ? 1 : matmul.result().dim() - 1;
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

Tensor add_packing(Rewriter& rewriter, Node packing) {
  call_meta(*packing.op, packing.inputs, packing.outputs);
  Tensor packed = rewriter.graph().add_tensor(packing.result(), 0);
  packing.outputs = {packed};
  rewriter.add(std::move(packing));
  return packed;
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
