// The mappings of resizing and grid sampling. ONNX's Resize derives the scale from the sizes, in float32.
// Where that would sample other positions than PyTorch does, PyTorch's arithmetic is written out.
#include <bit>

#include "core/resizing.h"
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

bool is_cubic(ResizeMethod method) {
  return method == ResizeMethod::cubic || method == ResizeMethod::cubic_antialiased;
}

// The cubic convolution kernel, with its parameter `a`.
Tensor cubic_weights(const Tensor& distance, double a) {
  const Tensor x = abs(distance);
  return where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0));
}

// Resizes dimension 2 + d of `x` without ONNX's Resize.
Tensor resize_dimension(const op_resize::Args& a, const Tensor& x, int64_t d) {
  using enum ResizeMethod;
  const auto method = static_cast<ResizeMethod>(a.method);
  const DType precision = x.dtype() == DType::float64 ? x.dtype() : DType::float32;
  const auto number = [&](const Scalar& value) { return scalar_tensor(value, precision); };
  const Tensor input_size = number(size_of(x, 2 + d));
  const Tensor output_size = number(a.size[d]);
  // Whether PyTorch takes the step between samples from the two sizes, and not from the given scale.
  Tensor by_size = scalar_tensor(a.scales[d] == 0, DType::bool_);
  if (method == nearest_by_size || (method == nearest && a.size.size() == 2))
    by_size = by_size | (((output_size == input_size) | (output_size == 2 * input_size)) &
                         (number(method == nearest ? a.size[0] + a.size[1] : 0) <= kMaxResizedBySize));
  if (method == linear || method >= linear_antialiased) by_size = by_size | (output_size == input_size);
  const Tensor step =
      a.align_corners && method >= linear_antialiased
          ? where(output_size > 1, (input_size - 1) / (output_size - 1), 0)
          : where(by_size, input_size / output_size, number(1 / std::max(a.scales[d], 1e-30)));
  const Tensor center = step * (arange(a.size[d], precision) + 0.5);
  // Reads the pixels at these positions, clamped to the image.
  const auto pixels = [&](const Tensor& at) {
    return x.index_select(2 + d, minimum(clamp_min(at, 0), input_size - 1).to(DType::int64));
  };
  if (method < linear) return pixels(method == nearest_exact ? center : step * arange(a.size[d], precision));
  if (method >= linear_antialiased) {
    // Antialiasing widens the filter, so the weights form a dense [input, output] matrix.
    const Tensor distance =
        (arange(size_of(x, 2 + d), precision).unsqueeze(1) - center + 0.5) / clamp_min(step, 1);
    const Tensor weights = is_cubic(method) ? cubic_weights(distance, -0.5) : clamp_min(1 - abs(distance), 0);
    return weighted_sums(x.transpose(2 + d, -1), weights / weights.sum(0)).transpose(2 + d, -1);
  }
  // Linear and cubic interpolation sum the two or four nearest pixels.
  const Tensor position = (center - 0.5).view(SizeList{-1} + SizeList::filled(a.size.size() - 1 - d, 1));
  Tensor sum;
  for (const int offset : is_cubic(method) ? std::vector{-1, 0, 1, 2} : std::vector{0, 1}) {
    const Tensor at = floor(position) + offset;
    const Tensor part = pixels(at.flatten()) *
                        (is_cubic(method) ? cubic_weights(position - at, -0.75) : 1 - abs(position - at));
    sum = sum.defined() ? sum + part : part;
  }
  return sum;
}

// Whether Resize, given only the sizes, samples the same positions as PyTorch along dimension 2 + d.
bool can_use_onnx_resize(const op_resize::Args& a, int64_t d) {
  const bool is_known = is_fixed(a.self, 2 + d) && a.size[d].id_() == kNoSymbol;
  const double ratio =
      is_known ? static_cast<double>(a.size[d].value()) / static_cast<double>(a.self.size(2 + d)) : 0;
  const double scale = a.scales[d] == 0 ? ratio : a.scales[d];
  const bool is_exact = is_known ? scale == ratio : scale == std::floor(scale);
  // For nearest pixels, a rounding error would pick another pixel, so the scale must be a power of two.
  if (static_cast<ResizeMethod>(a.method) < ResizeMethod::linear)
    return is_exact && scale == std::floor(scale) &&
           std::has_single_bit(static_cast<uint64_t>(std::min(scale, 1e9)));
  return is_exact || a.align_corners;
}

OnnxValue lower_resize(const op_resize::Args& a) {
  using enum ResizeMethod;
  const auto method = static_cast<ResizeMethod>(a.method);
  const bool is_float = is_floating_point(a.self.dtype());
  require(is_float || method < linear);
  Tensor x = a.self.to(wide_type(a.self.dtype()));
  if (!is_float || method >= linear_antialiased ||
      !std::ranges::all_of(row_major_order(a.size.size()),
                           [&](int64_t d) { return can_use_onnx_resize(a, d); })) {
    for (int64_t d = 0; d < a.size.size(); ++d) x = resize_dimension(a, x, d);
    return x;
  }
  const char* mode = method == linear ? "linear" : "cubic";
  const char* coordinates = a.align_corners ? "align_corners" : "half_pixel";
  if (method < linear) {
    mode = "nearest";
    coordinates = "asymmetric";
  }
  return emit("Resize", {x, OnnxValue(), OnnxValue(), sizes_of(x).slice(0, 2) + a.size},
              {{"mode", mode}, {"nearest_mode", "floor"}, {"coordinate_transformation_mode", coordinates}});
}

constexpr Mapping kResampling[] = {
  rule<op_resize>([](const auto& a) { return lower_resize(a); }),
  rule<op_grid_sampler>([](const auto& a) {
    return emit("GridSample", {a.input, a.grid},
                {{"mode", std::array{"linear", "nearest", "cubic"}.at(a.interpolation_mode)},
                 {"padding_mode", std::array{"zeros", "border", "reflection"}.at(a.padding_mode)},
                 {"align_corners", a.align_corners}});
  }),
};

}  // namespace

std::span<const Mapping> resampling_mappings() { return kResampling; }

}  // namespace taper::detail::onnx
