// The mappings of convolution, pooling and detection.
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

// Returns the attributes of a sliding window.
Attributes window_attributes(int64_t dims, const Shape& stride, const Shape& padding, const Shape& dilation) {
  return {{"strides", per_dimension_of(dims, stride)},
          {"pads", per_dimension_of(dims, padding) + per_dimension_of(dims, padding)},
          {"dilations", per_dimension_of(dims, dilation)}};
}

OnnxValue lower_convolution(const op_convolution::Args& a) {
  require(is_floating_point(a.input.dtype()));
  const int64_t dims = a.input.dim() - 2;
  Attributes attributes = window_attributes(dims, values(a.stride), values(a.padding), values(a.dilation));
  attributes.emplace_back("group", a.groups.value());
  if (a.transposed)
    attributes.emplace_back("output_padding", per_dimension_of(dims, values(a.output_padding)));
  return emit(a.transposed ? "ConvTranspose" : "Conv", {a.input, a.weight, a.bias}, attributes);
}

// Adds a pooling node with `count` results, and returns the last of them. MaxPool's second result is the
// indices. `input` takes the place of a.self, and has its shape.
template <class Args>
OnnxValue emit_pooling(const char* type, const Args& a, const Tensor& input, const Shape& dilation,
                       Attributes attributes = {}, size_t count = 1) {
  const int64_t dims = a.kernel_size.size();
  const bool has_batch = a.self.dim() == dims + 2;
  require(is_floating_point(a.self.dtype()) || itemsize(a.self.dtype()) <= 2);
  const OnnxValue x = has_batch ? input : input.unsqueeze(0);
  for (Attribute& attribute :
       window_attributes(dims, a.stride.empty() ? a.kernel_size : a.stride, a.padding, dilation))
    attributes.push_back(std::move(attribute));
  attributes.insert(attributes.end(), {{"kernel_shape", a.kernel_size}, {"ceil_mode", a.ceil_mode}});
  std::vector dtypes{float_type(x.dtype), DType::int64};
  dtypes.resize(count);
  OnnxValue result = builder().add(type, {cast(x, dtypes[0])}, dtypes, attributes).back();
  // In this opset, ceil_mode keeps a window that starts in the far padding. PyTorch drops that window.
  for (int64_t d = 0; a.ceil_mode && d < dims; ++d) {
    const int64_t stride = per_dimension_of(dims, a.stride.empty() ? a.kernel_size : a.stride)[d];
    const Size limit =
        (size_of(a.self, d - dims) + (per_dimension_of(dims, a.padding)[d] + stride - 1)) / stride;
    result = emit("Slice", {result, Shape{0}, SizeList{limit}, Shape{2 + d}});
  }
  return has_batch ? result : emit("Squeeze", {result, Shape{0}});
}

// A runtime's MaxPool may skip a NaN, and may start from the lowest finite value. So a second MaxPool finds
// the windows whose maximum is NaN or minus infinity. Its input is 2 for NaN, 0 for minus infinity, and
// otherwise 1.
OnnxValue lower_max_pool(const op_max_pool::Args& a) {
  OnnxValue maxima = emit_pooling("MaxPool", a, a.self, a.dilation);
  if (is_integral(a.self.dtype())) return maxima;
  const Tensor is_not_lowest = (a.self != -INFINITY).to(DType::float32);
  const OnnxValue kinds =
      emit_pooling("MaxPool", a, masked_fill(is_not_lowest, isnan(a.self), 2), a.dilation);
  const OnnxValue has_nan = compare("Equal", kinds, constant_like(kinds, 2));
  const OnnxValue is_all_lowest = compare("Equal", kinds, constant_like(kinds, 0));
  maxima = emit_where(is_all_lowest, constant_like(maxima, -INFINITY), maxima);
  return emit_where(has_nan, constant_like(maxima, NAN), maxima);
}

// Returns keys that are ordered as PyTorch orders the values, and lie above whatever a runtime's search for
// the maximum starts from.
Tensor pooling_keys(const Tensor& t) {
  if (is_integral(t.dtype())) return t;
  const double lowest = t.dtype() == DType::float64
                            ? std::nextafter(std::numeric_limits<double>::lowest(), 0.0)
                            : std::nextafter(std::numeric_limits<float>::lowest(), 0.0F);
  return clamp_min(with_nan_largest(t), lowest);
}

SizeList image_size(const Tensor& t, int64_t dims) { return sizes_of(t).slice(t.dim() - dims, t.dim()); }

// Returns the kernel size of a plain pooling that equals an adaptive one, if all of its windows have one
// size.
std::optional<Shape> uniform_kernel_size(const Tensor& t, const SizeList& size) {
  Shape kernel;
  for (int64_t d = 0; d < size.size(); ++d) {
    const int64_t dim = d - size.size();
    if (!is_fixed(t, dim) || size[d].id_() != kNoSymbol || size[d].value() == 0 ||
        t.size(dim) % size[d].value() != 0)
      return std::nullopt;
    kernel.push_back(t.size(dim) / size[d].value());
  }
  return kernel;
}

// Returns a [count, length] mask of the pixels that each window of an adaptive pooling covers.
Tensor adaptive_windows(Size length, Size count) {
  const Tensor window = arange(count).unsqueeze(1);
  const Tensor pixel = arange(length);
  return ((pixel + 1) * count > window * length) & (pixel * count < (window + 1) * length);
}

// Windows of one size are a plain pooling, and others are a matmul for each dimension. An output of one pixel
// is left to the ref.
Tensor lower_adaptive_avg_pool(const op_adaptive_avg_pool::Args& a) {
  require(
      std::ranges::any_of(a.size, [](Size size) { return size.id_() != kNoSymbol || size.value() != 1; }));
  if (const auto kernel = uniform_kernel_size(a.self, a.size))
    return avg_pool(a.self, *kernel, *kernel, {0}, false, true, std::nullopt);
  Tensor x = a.self;
  for (int64_t d = 0; d < a.size.size(); ++d) {
    const int64_t dim = d - a.size.size();
    const Tensor window_mask = adaptive_windows(size_of(x, dim), a.size[d]).to(x.dtype());
    x = weighted_sums(x.transpose(dim, -1), (window_mask / window_mask.sum(1, true)).t()).transpose(dim, -1);
  }
  return x;
}

// Returns the indices of the maxima. Unless the windows have one size, each output takes an argmax over the
// whole flattened image, with the pixels outside its window masked.
Tensor lower_adaptive_max_pool(const op_adaptive_max_pool_places::Args& a) {
  if (const auto kernel = uniform_kernel_size(a.self, a.size))
    return max_pool_places(a.self, *kernel, *kernel, {0}, {1}, false);
  require(is_floating_point(a.self.dtype()));
  Tensor window_mask = ones({1, 1}, DType::bool_);
  for (int64_t d = 0; d < a.size.size(); ++d)
    window_mask = kron(window_mask, adaptive_windows(size_of(a.self, d - a.size.size()), a.size[d]));
  return where(window_mask, pooling_keys(a.self).flatten(-a.size.size()).unsqueeze(-2), -INFINITY)
      .argmax(-1)
      .unflatten(-1, a.size);
}

// ONNX's operator takes a batch and several classes. Each row of its result is (batch, class, box).
OnnxValue lower_nms(const op_nms::Args& a) {
  const OnnxValues inputs{cast(a.dets.unsqueeze(0), DType::float32),
                          cast(a.scores.view({1, 1, -1}), DType::float32), SizeList{size_of(a.scores, 0)},
                          full({1}, a.iou_threshold, DType::float32)};
  return emit("Gather", {emit("NonMaxSuppression", inputs, {}, DType::int64), Scalar(2)}, {{"axis", 1}});
}

constexpr Mapping kImages[] = {
  rule<op_convolution>([](const auto& a) { return lower_convolution(a); }),
  rule<op_max_pool>([](const auto& a) { return lower_max_pool(a); }),
  // ONNX's indices count through the whole batch, and PyTorch's through one image.
  rule<op_max_pool_places>([](const auto& a) {
    return emit("Mod", {emit_pooling("MaxPool", a, pooling_keys(a.self), a.dilation, {}, 2),
                        Scalar(product(image_size(a.self, a.kernel_size.size())))});
  }),
  rule<op_avg_pool>([](const op_avg_pool::Args& a) {
    require(is_floating_point(a.self.dtype()) && (!a.divisor_override || !a.ceil_mode));
    OnnxValue mean = emit_pooling("AveragePool", a, a.self, {1},
                                  {{"count_include_pad", a.count_include_pad || a.divisor_override}});
    if (!a.divisor_override) return mean;
    // ONNX has no divisor_override, so the mean over the whole window is rescaled.
    const auto window = static_cast<double>(product(SizeList(a.kernel_size)).value());
    const double factor = window / static_cast<double>(*a.divisor_override);
    return emit("Mul", {mean, cast(Scalar(factor), mean.dtype)});
  }),
  rule<op_adaptive_avg_pool>([](const auto& a) { return lower_adaptive_avg_pool(a); }),
  rule<op_adaptive_max_pool_places>([](const auto& a) { return lower_adaptive_max_pool(a); }),
  rule<op_col2im>([](const auto& a) {
    const SizeList size = a.output_size.size() == 1 ? a.output_size + a.output_size : a.output_size;
    const OnnxValues inputs{a.self.dim() == 3 ? a.self : a.self.unsqueeze(0), size,
                            per_dimension_of(2, a.kernel_size)};
    const OnnxValue images = emit("Col2Im", inputs, window_attributes(2, a.stride, a.padding, a.dilation));
    return a.self.dim() == 3 ? images : emit("Squeeze", {images, Shape{0}});
  }),
  rule<op_nms>([](const auto& a) { return lower_nms(a); }),
  rule<op_roi_align>([](const auto& a) {
    return emit("RoiAlign", {a.input, a.rois.slice(1, 1), a.rois.select(1, 0).to(DType::int64)},
                {{"coordinate_transformation_mode", a.aligned ? "half_pixel" : "output_half_pixel"},
                 {"output_height", a.pooled_height.value()},
                 {"output_width", a.pooled_width.value()},
                 {"sampling_ratio", std::max<int64_t>(a.sampling_ratio, 0)},
                 {"spatial_scale", a.spatial_scale}});
  }),
};

}  // namespace

std::span<const Mapping> image_mappings() { return kImages; }

}  // namespace taper::detail::onnx
