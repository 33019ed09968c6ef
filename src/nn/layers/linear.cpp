#include <taper/nn.h>
#include <taper/ops.h>

#include "core/tensor.h"
#include "nn/functional.h"
#include "nn/module.h"

namespace taper::nn {
namespace {

using namespace detail;

void add_weight_and_bias(const Module& layer, const Shape& weight_shape, int64_t outputs, bool has_bias,
                         int64_t fan_in, const Placement& placement) {
  const Tensor weight = add_parameter(layer, "weight", weight_shape, placement);
  const Tensor bias = add_parameter(layer, "bias", {outputs}, placement, has_bias);
  reset_uniformly({weight, bias}, fan_in);
}

// A convolution's weight has shape [out, in / groups, kernel...], and a transposed one's [in, out / groups,
// kernel...].
template <class Options>
void build_convolution(const Module& layer, const Options& options, int dims, bool is_transposed,
                       const Placement& placement) {
  const int64_t in = options.in_channels;
  const int64_t out = options.out_channels;
  const int64_t groups = options.groups;
  check(groups > 0 && in % groups == 0 && out % groups == 0, "{} and {} channels cannot form {} groups", in,
        out, groups);
  const std::string& mode = options.padding_mode;
  const bool pads_input = mode == "reflect" || mode == "replicate" || mode == "circular";
  check(mode == "zeros" || (pads_input && !is_transposed), "the padding mode '{}' is not supported", mode);
  const Shape channels = is_transposed ? Shape{in, out / groups} : Shape{out, in / groups};
  const Shape kernel = per_dimension(options.kernel_size, dims);
  add_weight_and_bias(layer, channels + kernel, out, options.bias, channels[1] * product(kernel), placement);
}

// Returns a convolution's padding as pad() takes it: the sizes before and after, from the last dimension on.
Shape explicit_padding(const ConvOptions& options, const Tensor& weight, int dims) {
  const Shape dilation = per_dimension(options.dilation, dims);
  Shape padding;
  for (int d = dims - 1; d >= 0; --d) {
    int64_t total = 0;
    if (const auto* sizes = std::get_if<Shape>(&options.padding))
      total = 2 * per_dimension(*sizes, dims)[d];
    else if (std::get<std::string>(options.padding) == "same")
      total = dilation[d] * (weight.size(2 + d) - 1);
    padding = padding + Shape{total / 2, total - total / 2};
  }
  return padding;
}

// Returns padding_idx counted from the first row, or -1 if there is none.
int64_t padding_row(const EmbeddingOptions& options) {
  if (!options.padding_idx) return -1;
  return *options.padding_idx < 0 ? *options.padding_idx + options.num_embeddings : *options.padding_idx;
}

}  // namespace

Tensor Identity::forward(const Tensor& input) const { return input; }

Tensor Flatten::forward(const Tensor& input) const {
  return flatten(input, options().start_dim, options().end_dim);
}

Tensor PixelShuffle::forward(const Tensor& input) const {
  return pixel_shuffle(input, options().upscale_factor);
}

Tensor ZeroPad2d::forward(const Tensor& input) const {
  return pad(input, per_dimension(options().padding, 4), "constant");
}

Tensor ReflectionPad2d::forward(const Tensor& input) const {
  return pad(input, per_dimension(options().padding, 4), "reflect");
}

Tensor ReplicationPad2d::forward(const Tensor& input) const {
  return pad(input, per_dimension(options().padding, 4), "replicate");
}

void Linear::build_(const Placement& placement) const {
  const auto& [in, out, has_bias] = options();
  add_weight_and_bias(*this, {out, in}, out, has_bias, in, placement);
}

Tensor Linear::forward(const Tensor& input) const { return linear(input, weight(), bias()); }

void Bilinear::build_(const Placement& placement) const {
  const auto& [in1, in2, out, has_bias] = options();
  add_weight_and_bias(*this, {out, in1, in2}, out, has_bias, in1, placement);
}

Tensor Bilinear::forward(const Tensor& input1, const Tensor& input2) const {
  return bilinear(input1, input2, weight(), bias());
}

void Embedding::build_(const Placement& placement) const {
  const int64_t rows = options().num_embeddings;
  check(!options().max_norm && !options().sparse, "max_norm and sparse gradients are not supported");
  if (const std::optional<int64_t> row = options().padding_idx)
    check_index(*row >= -rows && *row < rows, "padding_idx {} is out of range for {} rows", *row, rows);
  init::normal_(add_parameter(*this, "weight", {rows, options().embedding_dim}, placement));
  if (options().padding_idx) weight().detach()[padding_row(options())].zero_();
}

Tensor Embedding::forward(const Tensor& input) const {
  return embedding(weight(), input, padding_row(options()), options().scale_grad_by_freq);
}

template <int kDims>
void ConvNd<kDims>::build_(const Placement& placement) const {
  build_convolution(*this, this->options(), kDims, false, placement);
}

template <int kDims>
Tensor ConvNd<kDims>::forward(const Tensor& input) const {
  const ConvOptions& options = this->options();
  const Tensor weight = this->weight();
  const Shape stride = per_dimension(options.stride, kDims);
  const Shape dilation = per_dimension(options.dilation, kDims);
  const auto convolve = [&](const Tensor& image, const auto& padding) {
    if constexpr (kDims == 1)
      return conv1d(image, weight, this->bias(), stride, padding, dilation, options.groups);
    else if constexpr (kDims == 2)
      return conv2d(image, weight, this->bias(), stride, padding, dilation, options.groups);
    else
      return conv3d(image, weight, this->bias(), stride, padding, dilation, options.groups);
  };
  if (options.padding_mode != "zeros") {
    const Tensor padded = pad(input, explicit_padding(options, weight, kDims), options.padding_mode);
    return convolve(padded, Shape::filled(kDims, 0));
  }
  if (const auto* name = std::get_if<std::string>(&options.padding)) return convolve(input, Text(*name));
  return convolve(input, per_dimension(std::get<Shape>(options.padding), kDims));
}

template <int kDims>
void ConvTransposeNd<kDims>::build_(const Placement& placement) const {
  build_convolution(*this, this->options(), kDims, true, placement);
}

template <int kDims>
Tensor ConvTransposeNd<kDims>::forward(const Tensor& input) const {
  const ConvTransposeOptions& options = this->options();
  constexpr auto kOperator = std::array{conv_transpose1d, conv_transpose2d, conv_transpose3d}[kDims - 1];
  return kOperator(input, this->weight(), this->bias(), per_dimension(options.stride, kDims),
                   per_dimension(options.padding, kDims), per_dimension(options.output_padding, kDims),
                   options.groups, per_dimension(options.dilation, kDims));
}

template struct ConvNd<1>;
template struct ConvNd<2>;
template struct ConvNd<3>;
template struct ConvTransposeNd<1>;
template struct ConvTransposeNd<2>;
template struct ConvTransposeNd<3>;

}  // namespace taper::nn
