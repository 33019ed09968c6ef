// The mappings of convolution, pooling and detection.
#include "formats/onnx/mapping.h"

namespace taper::detail::onnx {
namespace {

Attributes sliding(int64_t dims, const Shape& stride, const Shape& padding, const Shape& dilation) {
  return {{"strides", for_each_of(dims, stride)},
          {"pads", for_each_of(dims, padding) + for_each_of(dims, padding)},
          {"dilations", for_each_of(dims, dilation)}};
}

Name convolved(const op_convolution::Args& a) {
  require(is_floating_point(a.input.dtype()));
  const int64_t dims = a.input.dim() - 2;
  Attributes attributes = sliding(dims, values(a.stride), values(a.padding), values(a.dilation));
  attributes.emplace_back("group", a.groups.value());
  if (a.transposed) attributes.emplace_back("output_padding", for_each_of(dims, values(a.output_padding)));
  return node(a.transposed ? "ConvTranspose" : "Conv", {a.input, a.weight, a.bias}, attributes);
}

// `count` is how many results the statement has, of which this gives the last.
template <class Args>
Name pooled(const char* type, const Args& a, const Tensor& input, const Shape& dilation, Attributes more = {},
            size_t count = 1) {
  const int64_t dims = a.kernel_size.size();
  const bool has_batch = a.self.dim() == dims + 2;
  require(is_floating_point(a.self.dtype()) || itemsize(a.self.dtype()) <= 2);
  const Name x = has_batch ? input : input.unsqueeze(0);
  for (Attribute& one : sliding(dims, a.stride.empty() ? a.kernel_size : a.stride, a.padding, dilation))
    more.push_back(std::move(one));
  more.insert(more.end(), {{"kernel_shape", a.kernel_size}, {"ceil_mode", a.ceil_mode}});
  std::vector dtypes{float_type(x.dtype), DType::int64};
  dtypes.resize(count);
  Name result = builder().add(type, {cast(x, dtypes[0])}, dtypes, more).back();
  // In this opset, ceil_mode keeps a window that starts in the far padding.
  for (int64_t d = 0; a.ceil_mode && d < dims; ++d) {
    const int64_t stride = for_each_of(dims, a.stride.empty() ? a.kernel_size : a.stride)[d];
    const Size most = (size_of(a.self, d - dims) + (for_each_of(dims, a.padding)[d] + stride - 1)) / stride;
    result = node("Slice", {result, Shape{0}, SizeList{most}, Shape{2 + d}});
  }
  return has_batch ? result : node("Squeeze", {result, Shape{0}});
}

// A runtime's MaxPool may pass over a NaN, and may start from the lowest finite value. So a second one finds
// the windows whose maximum is NaN or minus infinity.
Name window_maxima(const op_max_pool::Args& a) {
  Name maxima = pooled("MaxPool", a, a.self, a.dilation);
  if (is_integral(a.self.dtype())) return maxima;
  const Tensor is_not_lowest = (a.self != -INFINITY).to(DType::float32);
  const Name kinds = pooled("MaxPool", a, masked_fill(is_not_lowest, isnan(a.self), 2), a.dilation);
  return choose(test("Equal", kinds, like(kinds, 2)), like(maxima, NAN),
                choose(test("Equal", kinds, like(kinds, 0)), like(maxima, -INFINITY), maxima));
}

// They are ordered as the values are, and lie above whatever a search for the maximum starts from.
Tensor pooling_keys(const Tensor& t) {
  if (is_integral(t.dtype())) return t;
  const double lowest = t.dtype() == DType::float64
                            ? std::nextafter(std::numeric_limits<double>::lowest(), 0.0)
                            : std::nextafter(std::numeric_limits<float>::lowest(), 0.0F);
  return clamp_min(with_nan_largest(t), lowest);
}

SizeList image_size(const Tensor& t, int64_t dims) { return sizes_of(t).slice(t.dim() - dims, t.dim()); }

// The kernel that does an adaptive pooling's work, if its windows are all alike.
std::optional<Shape> even_kernel(const Tensor& t, const SizeList& size) {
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

// For each of `count` windows over `length` pixels, which it covers.
Tensor adaptive_windows(Size length, Size count) {
  const Tensor window = arange(count).unsqueeze(1);
  const Tensor pixel = arange(length);
  return ((pixel + 1) * count > window * length) & (pixel * count < (window + 1) * length);
}

Tensor adaptive_averages(const op_adaptive_avg_pool::Args& a) {
  require(
      std::ranges::any_of(a.size, [](Size size) { return size.id_() != kNoSymbol || size.value() != 1; }));
  if (const auto kernel = even_kernel(a.self, a.size))
    return avg_pool(a.self, *kernel, *kernel, {0}, false, true, std::nullopt);
  Tensor x = a.self;
  for (int64_t d = 0; d < a.size.size(); ++d) {
    const int64_t dim = d - a.size.size();
    const Tensor covers = adaptive_windows(size_of(x, dim), a.size[d]).to(x.dtype());
    x = weighted_sums(x.transpose(dim, -1), (covers / covers.sum(1, true)).t()).transpose(dim, -1);
  }
  return x;
}

Tensor adaptive_maxima(const op_adaptive_max_pool_places::Args& a) {
  if (const auto kernel = even_kernel(a.self, a.size))
    return max_pool_places(a.self, *kernel, *kernel, {0}, {1}, false);
  require(is_floating_point(a.self.dtype()));
  Tensor covers = ones({1, 1}, DType::bool_);
  for (int64_t d = 0; d < a.size.size(); ++d)
    covers = kron(covers, adaptive_windows(size_of(a.self, d - a.size.size()), a.size[d]));
  return where(covers, pooling_keys(a.self).flatten(-a.size.size()).unsqueeze(-2), -INFINITY)
      .argmax(-1)
      .unflatten(-1, a.size);
}

Name suppressed(const op_nms::Args& a) {
  const Names inputs{cast(a.dets.unsqueeze(0), DType::float32),
                     cast(a.scores.view({1, 1, -1}), DType::float32), SizeList{size_of(a.scores, 0)},
                     full({1}, a.iou_threshold, DType::float32)};
  return node("Gather", {node("NonMaxSuppression", inputs, {}, DType::int64), Scalar(2)}, {{"axis", 1}});
}

constexpr Mapping kImages[] = {
  rule<op_convolution>([](const auto& a) { return convolved(a); }),
  rule<op_max_pool>([](const auto& a) { return window_maxima(a); }),
  rule<op_max_pool_places>([](const auto& a) {  // ONNX counts through the whole batch.
    return node("Mod", {pooled("MaxPool", a, pooling_keys(a.self), a.dilation, {}, 2),
                        Scalar(product(image_size(a.self, a.kernel_size.size())))});
  }),
  rule<op_avg_pool>([](const op_avg_pool::Args& a) {
    require(is_floating_point(a.self.dtype()) && (!a.divisor_override || !a.ceil_mode));
    Name mean = pooled("AveragePool", a, a.self, {1},
                       {{"count_include_pad", a.count_include_pad || a.divisor_override}});
    if (!a.divisor_override) return mean;
    return node("Mul", {mean, cast(Scalar(static_cast<double>(product(SizeList(a.kernel_size)).value()) /
                                          static_cast<double>(*a.divisor_override)),
                                   mean.dtype)});
  }),
  rule<op_adaptive_avg_pool>([](const auto& a) { return adaptive_averages(a); }),
  rule<op_adaptive_max_pool_places>([](const auto& a) { return adaptive_maxima(a); }),
  rule<op_col2im>([](const auto& a) {
    const SizeList size = a.output_size.size() == 1 ? a.output_size + a.output_size : a.output_size;
    const Names inputs{a.self.dim() == 3 ? a.self : a.self.unsqueeze(0), size, for_each_of(2, a.kernel_size)};
    const Name images = node("Col2Im", inputs, sliding(2, a.stride, a.padding, a.dilation));
    return a.self.dim() == 3 ? images : node("Squeeze", {images, Shape{0}});
  }),
  rule<op_nms>([](const auto& a) { return suppressed(a); }),
  rule<op_roi_align>([](const auto& a) {
    return node("RoiAlign", {a.input, a.rois.slice(1, 1), a.rois.select(1, 0).to(DType::int64)},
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
