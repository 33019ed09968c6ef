// Image resizing (torch.nn.functional.interpolate). ATen's many upsample operators are refs over one
// separable filter, `resize`, which reproduces PyTorch's choice of pixels and its rounding.
#include "core/resizing.h"
#include "ops/aten/image/separable.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The `method` argument of `resize`. For nearest resizing, PyTorch has a second kernel for channels-last and
// for small images, which ignores the scale factor if the size stays the same or doubles. The layout is read
// here, in the ref, because a compiled graph may later choose another.
int64_t method_code(ResizeMethod method, const Tensor& image) {
  const bool ignores_scale = method == ResizeMethod::nearest && is_channels_last(image) && image.size(1) > 3;
  return static_cast<int64_t>(ignores_scale ? ResizeMethod::nearest_by_size : method);
}

// Chooses the input pixels and weights for each output pixel along one dimension. Positions are computed in
// the image's precision, as in PyTorch, because rounding decides which pixel "nearest" picks.
template <class T>
struct Resampler {
  // `given` is the user's scale factor, or 0 if there is none.
  Resampler(int64_t input, int64_t output, double given, bool align_corners)
      : last(input - 1), align(align_corners), step(step_of(input, output, given, align_corners)) {}

  // The distance between two output pixels, measured in input pixels.
  static T step_of(int64_t input, int64_t output, double given, bool align_corners) {
    if (align_corners) return output > 1 ? static_cast<T>(input - 1) / static_cast<T>(output - 1) : 0;
    return given > 0 ? static_cast<T>(1 / given) : static_cast<T>(input) / static_cast<T>(output);
  }

  int64_t pixel(T x) const {
    return static_cast<int64_t>(std::clamp<double>(std::floor(x), 0, static_cast<double>(last)));
  }

  void add_taps(ResizeMethod method, int64_t index, cpu::Taps& taps) const {
    const auto i = static_cast<T>(index);
    const T center = step * (i + T{0.5});
    const T x = align ? step * i : center - T{0.5};
    // The nearest methods come before `linear` in the enum.
    if (method < ResizeMethod::linear)
      return taps.add(pixel(method == ResizeMethod::nearest_exact ? center : step * i), 1);
    if (method == ResizeMethod::linear) {
      const int64_t left = pixel(x);
      const T fraction = std::clamp<T>(x - static_cast<T>(left), 0, 1);
      taps.add(left, 1 - fraction);
      return taps.add(std::min(left + 1, last), fraction);
    }
    if (method == ResizeMethod::cubic) {
      const T left = std::min(std::floor(x), static_cast<T>(last));
      for (const T offset : {T{-1}, T{0}, T{1}, T{2}})
        taps.add(pixel(left + offset), cubic_weight(std::min<T>(x - left, 1) - offset, -0.75));
      return;
    }
    // With antialiasing, the filter widens when shrinking so that it covers every input pixel. Its weights
    // sum to 1.
    const T stretch = std::max<T>(step, 1);
    const T reach = stretch * (method == ResizeMethod::linear_antialiased ? 1 : 2);
    const size_t first = taps.weight.size();
    double total = 0;
    for (int64_t j = pixel(center - reach + T{0.5}); j <= pixel(center + reach - T{0.5}); ++j) {
      const auto distance = static_cast<T>((static_cast<T>(j) - center + 0.5) * (1 / stretch));
      taps.add(j, method == ResizeMethod::linear_antialiased ? std::max<T>(1 - std::abs(distance), 0)
                                                             : cubic_weight(distance, -0.5));
      total += taps.weight.back();
    }
    for (double& weight : std::span(taps.weight).subspan(first)) weight /= total == 0 ? 1 : total;
  }

  int64_t last;
  bool align;
  T step;
};

template <class T>
std::vector<cpu::Taps> resize_taps(const Tensor& in, const Tensor& out, const Floats& scales,
                                   ResizeMethod method, bool align_corners) {
  std::vector<cpu::Taps> all(in.dim() - 2);
  const bool ignores_scale =
      method == ResizeMethod::nearest_by_size ||
      (method == ResizeMethod::nearest && in.dim() == 4 && out.size(2) + out.size(3) <= kMaxResizedBySize);
  for (size_t d = 0; d < all.size(); ++d) {
    const int64_t from = in.size(2 + static_cast<int64_t>(d));
    const int64_t to = out.size(2 + static_cast<int64_t>(d));
    // With these methods, PyTorch copies a dimension whose size does not change, whatever the scale factor.
    const bool unchanged =
        from == to && (method == ResizeMethod::linear || method >= ResizeMethod::linear_antialiased ||
                       (method == ResizeMethod::cubic && in.dtype() == DType::uint8));
    const Resampler<T> resampler(from, to, ignores_scale && (to == from || to == 2 * from) ? 0 : scales[d],
                                 align_corners);
    for (int64_t i = 0; i < to; ++i) {
      if (unchanged)
        all[d].add(i, 1);
      else
        resampler.add_taps(method, i, all[d]);
      // PyTorch's linear kernel still has a second tap, whose weight of 0 turns an infinity into NaN.
      if (unchanged && method == ResizeMethod::linear) all[d].add(i, 0);
      all[d].end_output();
    }
  }
  return all;
}

// Resizes uint8 as PyTorch and Pillow do: one dimension at a time starting from the last, with 16-bit
// fixed-point weights, and rounding to uint8 after each dimension.
void resize_bytes(const Context& c, const Tensor& in, const std::vector<cpu::Taps>& taps, const Tensor& out) {
  Tensor x = in;
  for (int64_t dim = in.dim() - 1; dim >= 2; --dim) {
    cpu::Taps merged;  // Taps that fall on the same border pixel are added together before they are rounded.
    const cpu::Taps& given = taps[dim - 2];
    for (int64_t i = 0; i < given.outputs(); ++i) {
      for (int64_t t = given.first[i]; t < given.first[i + 1]; ++t) {
        if (t > given.first[i] && given.index[t] == given.index[t - 1])
          merged.weight.back() += given.weight[t];
        else
          merged.add(given.index[t], given.weight[t]);
      }
      merged.end_output();
    }
    // Use as many fraction bits as let the largest weight fit in an int16, up to 22.
    double unit = 1;
    while (unit < (1 << 22) && std::ranges::max(merged.weight) * unit * 2 + 0.5 < (1 << 15)) unit *= 2;
    for (double& weight : merged.weight) weight = std::round(weight * unit) / unit;
    const Tensor rows = x.transpose(dim, -1).flatten(1, -2);
    const Tensor sums = allocate({{rows.size(0), rows.size(1), merged.outputs()}, DType::float64});
    filter_image(c, PointwiseOp::add, rows, {merged}, sums);
    x = clamp(floor(sums + 0.5), 0, 255)
            .unflatten(1, x.transpose(dim, -1).shape().slice(1, x.dim() - 1))
            .transpose(dim, -1);
  }
  copy_into(c, out, x);
}

Tensor resize_with_size(const Tensor& t, int64_t dims, ResizeMethod method, bool align_corners,
                        const SizeList& size, std::initializer_list<std::optional<double>> factors) {
  check_rank(t, dims + 2, dims + 2);
  Floats scales;
  for (const std::optional<double>& factor : factors) scales.push_back(factor.value_or(0));
  return resize(t, size, scales, method_code(method, t), align_corners);
}

template <class Args>
Tensor resize_with_size_or_factors(const Args& a, int64_t dims, ResizeMethod method,
                                   bool align_corners = false) {
  check_rank(a.input, dims + 2, dims + 2);
  check(a.output_size.has_value() != a.scale_factors.has_value(),
        "exactly one of output_size and scale_factors must be given");
  const Floats scales = a.scale_factors.value_or(Floats(dims));
  check(std::ssize(scales) == dims, "there must be {} scale factors, not {}", dims, scales.size());
  SizeList size = a.output_size.value_or(SizeList());
  for (int64_t d = 0; a.scale_factors && d < dims; ++d) {
    size.push_back(as_size(
        scalar_op(Arithmetic::to_int, scalar_op(Arithmetic::mul, size_of(a.input, 2 + d), scales[d]))));
  }
  return resize(a.input, size, scales, method_code(method, a.input), align_corners);
}

template <class Args>
void check_resize(const Args& a) {
  const Shape size = values(a.size);
  check(a.method >= 0 && a.method <= static_cast<int64_t>(ResizeMethod::cubic_antialiased),
        "{} is not a method", a.method);
  check(!size.empty() && size.size() == a.self.dim() - 2 && size.size() == std::ssize(a.scales) &&
            std::ranges::min(size) > 0,
        "shape {} cannot be resized to {}", a.self.shape(), size);
  check(std::ranges::all_of(a.scales,
                            [](double scale) { return scale == 0 || (scale > 1e-30 && scale < 1e30); }),
        "a scale factor is not a positive number");
}

template <class Args>
Tensor resize_backward_ref(const Args& a, ResizeMethod method, bool align_corners,
                           std::initializer_list<std::optional<double>> factors) {
  check(a.input_size.size() == std::ssize(factors) + 2, "the input size must have {} entries",
        factors.size() + 2);
  Floats scales;
  for (const std::optional<double>& factor : factors) scales.push_back(factor.value_or(0));
  return resize_backward(a.grad_output, a.input_size.slice(2, a.input_size.size()), scales,
                         method_code(method, a.grad_output), align_corners);
}

}  // namespace

// `method` is a ResizeMethod. A scale of 0 means that none was given, and the sizes decide.
TAPER_OP(resize,
         "taper::resize(Tensor self, SymInt[] size, float[] scales, int method, bool align_corners) -> "
         "Tensor"){
  .tags = Tag::writes_strided,
  .meta =
      [](const Args& a) {
        const Shape size = values(a.size);
        check_resize(a);
        if (a.self.dtype() != DType::uint8 && size != a.self.shape().slice(2, a.self.dim()))
          check_floating(a.self);
        return filtered_spec(a.self, size);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const auto method = static_cast<ResizeMethod>(a.method);
        const bool blends_bytes = out.dtype() == DType::uint8 && method >= ResizeMethod::linear;
        const auto make_taps =
            out.dtype() == DType::float64 || blends_bytes ? resize_taps<double> : resize_taps<float>;
        const std::vector<cpu::Taps> taps = make_taps(a.self, out, a.scales, method, a.align_corners);
        if (blends_bytes) return resize_bytes(c, a.self, taps, out);
        filter_image(c, PointwiseOp::add, a.self, taps, out);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return resize_backward(b.grad, last_sizes(a.self, a.size.size()), a.scales, a.method,
                                   a.align_corners);
          }},
};

TAPER_OP(upsample_nearest1d_vec,
         "aten::upsample_nearest1d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> "
         "Tensor"){
  .ref = [](const Args& a) { return resize_with_size_or_factors(a, 1, ResizeMethod::nearest); },
};
TAPER_OP(upsample_nearest2d_vec,
         "aten::upsample_nearest2d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> "
         "Tensor"){
  .ref = [](const Args& a) { return resize_with_size_or_factors(a, 2, ResizeMethod::nearest); },
};
TAPER_OP(upsample_nearest3d_vec,
         "aten::upsample_nearest3d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> "
         "Tensor"){
  .ref = [](const Args& a) { return resize_with_size_or_factors(a, 3, ResizeMethod::nearest); },
};
TAPER_OP(_upsample_nearest_exact1d_vec,
         "aten::_upsample_nearest_exact1d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) "
         "-> Tensor"){
  .ref = [](const Args& a) { return resize_with_size_or_factors(a, 1, ResizeMethod::nearest_exact); }};
TAPER_OP(_upsample_nearest_exact2d_vec,
         "aten::_upsample_nearest_exact2d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) "
         "-> Tensor"){
  .ref = [](const Args& a) { return resize_with_size_or_factors(a, 2, ResizeMethod::nearest_exact); }};
TAPER_OP(_upsample_nearest_exact3d_vec,
         "aten::_upsample_nearest_exact3d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) "
         "-> Tensor"){
  .ref = [](const Args& a) { return resize_with_size_or_factors(a, 3, ResizeMethod::nearest_exact); }};
TAPER_OP(upsample_linear1d_vec,
         "aten::upsample_linear1d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
         "scale_factors) -> Tensor"){
  .ref =
      [](const Args& a) { return resize_with_size_or_factors(a, 1, ResizeMethod::linear, a.align_corners); },
};
TAPER_OP(upsample_bilinear2d_vec,
         "aten::upsample_bilinear2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
         "scale_factors) -> Tensor"){
  .ref =
      [](const Args& a) { return resize_with_size_or_factors(a, 2, ResizeMethod::linear, a.align_corners); },
};
TAPER_OP(upsample_trilinear3d_vec,
         "aten::upsample_trilinear3d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
         "scale_factors) -> Tensor"){
  .ref =
      [](const Args& a) { return resize_with_size_or_factors(a, 3, ResizeMethod::linear, a.align_corners); },
};
TAPER_OP(upsample_bicubic2d_vec,
         "aten::upsample_bicubic2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
         "scale_factors) -> Tensor"){
  .ref =
      [](const Args& a) { return resize_with_size_or_factors(a, 2, ResizeMethod::cubic, a.align_corners); },
};
TAPER_OP(_upsample_bilinear2d_aa_vec,
         "aten::_upsample_bilinear2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, "
         "float[]? scale_factors) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size_or_factors(a, 2, ResizeMethod::linear_antialiased, a.align_corners);
      },
};
TAPER_OP(_upsample_bicubic2d_aa_vec,
         "aten::_upsample_bicubic2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, "
         "float[]? scale_factors) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size_or_factors(a, 2, ResizeMethod::cubic_antialiased, a.align_corners);
      },
};
TAPER_OP(upsample_nearest1d,
         "aten::upsample_nearest1d(Tensor self, SymInt[1] output_size, float? scales=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 1, ResizeMethod::nearest, false, a.output_size, {a.scales});
      },
};

TAPER_OP(upsample_nearest2d,
         "aten::upsample_nearest2d(Tensor self, SymInt[2] output_size, float? scales_h=None, float? "
         "scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 2, ResizeMethod::nearest, false, a.output_size,
                                {a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_nearest3d,
         "aten::upsample_nearest3d(Tensor self, SymInt[3] output_size, float? scales_d=None, float? "
         "scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 3, ResizeMethod::nearest, false, a.output_size,
                                {a.scales_d, a.scales_h, a.scales_w});
      },
};

TAPER_OP(_upsample_nearest_exact2d,
         "aten::_upsample_nearest_exact2d(Tensor self, SymInt[2] output_size, float? scales_h=None, float? "
         "scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 2, ResizeMethod::nearest_exact, false, a.output_size,
                                {a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_linear1d,
         "aten::upsample_linear1d(Tensor self, SymInt[1] output_size, bool align_corners, float? "
         "scales=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 1, ResizeMethod::linear, a.align_corners, a.output_size, {a.scales});
      },
};

TAPER_OP(upsample_bilinear2d,
         "aten::upsample_bilinear2d(Tensor self, SymInt[2] output_size, bool align_corners, float? "
         "scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 2, ResizeMethod::linear, a.align_corners, a.output_size,
                                {a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_trilinear3d,
         "aten::upsample_trilinear3d(Tensor self, SymInt[3] output_size, bool align_corners, float? "
         "scales_d=None, float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 3, ResizeMethod::linear, a.align_corners, a.output_size,
                                {a.scales_d, a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_bicubic2d,
         "aten::upsample_bicubic2d(Tensor self, SymInt[2] output_size, bool align_corners, float? "
         "scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 2, ResizeMethod::cubic, a.align_corners, a.output_size,
                                {a.scales_h, a.scales_w});
      },
};

TAPER_OP(_upsample_bilinear2d_aa,
         "aten::_upsample_bilinear2d_aa(Tensor self, SymInt[2] output_size, bool align_corners, float? "
         "scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 2, ResizeMethod::linear_antialiased, a.align_corners, a.output_size,
                                {a.scales_h, a.scales_w});
      },
};

TAPER_OP(_upsample_bicubic2d_aa,
         "aten::_upsample_bicubic2d_aa(Tensor self, SymInt[2] output_size, bool align_corners, float? "
         "scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 2, ResizeMethod::cubic_antialiased, a.align_corners, a.output_size,
                                {a.scales_h, a.scales_w});
      },
};

TAPER_OP(resize_backward,
         "taper::resize_backward(Tensor self, SymInt[] size, float[] scales, int method, bool align_corners) "
         "-> Tensor"){
  .meta =
      [](const Args& a) {
        check_resize(a);
        check_floating(a.self);
        return filtered_spec(a.self, values(a.size));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const auto taps = out.dtype() == DType::float64 ? resize_taps<double> : resize_taps<float>;
        filter_backward(c, a.self,
                        taps(out, a.self, a.scales, static_cast<ResizeMethod>(a.method), a.align_corners),
                        out);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return resize(b.grad, last_sizes(a.self, a.size.size()), a.scales, a.method, a.align_corners);
          }},
};

TAPER_OP(upsample_nearest1d_backward,
         "aten::upsample_nearest1d_backward(Tensor grad_output, SymInt[1] output_size, SymInt[3] input_size, "
         "float? scales=None) -> Tensor"){
  .ref = [](const Args& a) { return resize_backward_ref(a, ResizeMethod::nearest, false, {a.scales}); },
};

TAPER_OP(upsample_nearest2d_backward,
         "aten::upsample_nearest2d_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] input_size, "
         "float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::nearest, false, {a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_nearest3d_backward,
         "aten::upsample_nearest3d_backward(Tensor grad_output, SymInt[3] output_size, SymInt[5] input_size, "
         "float? scales_d=None, float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::nearest, false, {a.scales_d, a.scales_h, a.scales_w});
      },
};

TAPER_OP(_upsample_nearest_exact2d_backward,
         "aten::_upsample_nearest_exact2d_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] "
         "input_size, float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::nearest_exact, false, {a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_linear1d_backward,
         "aten::upsample_linear1d_backward(Tensor grad_output, SymInt[1] output_size, SymInt[3] input_size, "
         "bool align_corners, float? scales=None) -> Tensor"){
  .ref =
      [](const Args& a) { return resize_backward_ref(a, ResizeMethod::linear, a.align_corners, {a.scales}); },
};

TAPER_OP(upsample_bilinear2d_backward,
         "aten::upsample_bilinear2d_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] "
         "input_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::linear, a.align_corners, {a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_trilinear3d_backward,
         "aten::upsample_trilinear3d_backward(Tensor grad_output, SymInt[3] output_size, SymInt[5] "
         "input_size, bool align_corners, float? scales_d=None, float? scales_h=None, float? scales_w=None) "
         "-> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::linear, a.align_corners,
                                   {a.scales_d, a.scales_h, a.scales_w});
      },
};

TAPER_OP(upsample_bicubic2d_backward,
         "aten::upsample_bicubic2d_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] input_size, "
         "bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::cubic, a.align_corners, {a.scales_h, a.scales_w});
      },
};

TAPER_OP(_upsample_bilinear2d_aa_backward,
         "aten::_upsample_bilinear2d_aa_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] "
         "input_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::linear_antialiased, a.align_corners,
                                   {a.scales_h, a.scales_w});
      },
};

TAPER_OP(_upsample_bicubic2d_aa_backward,
         "aten::_upsample_bicubic2d_aa_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] "
         "input_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_backward_ref(a, ResizeMethod::cubic_antialiased, a.align_corners,
                                   {a.scales_h, a.scales_w});
      },
};

TAPER_OP(_upsample_nearest_exact1d,
         "aten::_upsample_nearest_exact1d(Tensor self, SymInt[1] output_size, float? scales=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 1, ResizeMethod::nearest_exact, false, a.output_size, {a.scales});
      },
};

TAPER_OP(_upsample_nearest_exact3d,
         "aten::_upsample_nearest_exact3d(Tensor self, SymInt[3] output_size, float? scales_d=None, float? "
         "scales_h=None, float? scales_w=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return resize_with_size(a.self, 3, ResizeMethod::nearest_exact, false, a.output_size,
                                {a.scales_d, a.scales_h, a.scales_w});
      },
};

}  // namespace taper::detail
