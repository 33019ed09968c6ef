// For training: turns a convolution with few output pixels and a large weight into a linear layer over its
// input patches (im2col). A convolution would repack that weight twice on every step, and a linear layer
// reads it as it lies.
#include <taper/ops.h>

#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

// With more output pixels than this, a linear layer packs its whole weight too.
constexpr int64_t kMaxPatchRows = 256;

// Whether the matrix of patches is no larger than the weight.
bool is_worth_unfolding(const nodes::convolution& convolution, const Tensor& result) {
  const Tensor& input = convolution.input;
  const Tensor& weight = convolution.weight;
  if (input.dtype() != DType::float32 || !has_static_shape(input) || !has_static_shape(weight) ||
      input.numel() == 0 || weight.numel() == 0)
    return false;
  const int64_t out_channels = weight.size(0);
  return result.numel() <= out_channels * std::min(out_channels, kMaxPatchRows);
}

Tensor convolve_as_linear(const nodes::convolution& convolution, const ConvParams& conv,
                          const Tensor& result) {
  const Tensor& weight = convolution.weight;
  const Shape kernel = weight.shape().slice(2, weight.dim());
  const Shape stride = for_each_spatial_dim(conv.stride, result);
  const Shape padding = for_each_spatial_dim(conv.padding, result);
  const Shape dilation = for_each_spatial_dim(conv.dilation, result);
  const bool is_pointwise = product(kernel) == 1 && product(stride) == 1 && std::ranges::max(padding) == 0;
  const Tensor rows = is_pointwise ? convolution.input.movedim(1, -1)
                                   : patches(convolution.input, kernel, stride, padding, dilation);
  return linear(rows, weight.flatten(1), convolution.bias).movedim(-1, 1);
}

}  // namespace

void multiply_patches(Graph& graph) {
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    const auto convolution = match<nodes::convolution>(node);
    if (!convolution || is_constant(convolution->weight) || !has_one_tensor_result(node)) return false;
    const std::optional<ConvParams> conv = conv_params_of(*convolution);
    if (!conv || conv->groups != 1 || rewriter.aliases().has_visible_layout(node.result()) ||
        !is_worth_unfolding(*convolution, node.result()))
      return false;
    return rewriter.replace(node,
                            [&] { return Values{convolve_as_linear(*convolution, *conv, node.result())}; });
  });
}

}  // namespace taper::detail
