// Max and average pooling, with fixed or adaptive windows. ATen's 1-d, 2-d and 3-d operators are refs over
// operators of Taper's own that take any number of dimensions. Those are separable filters: see separable.h.
#include "backends/cpu/kernels/channels.h"
#include "ops/aten/image/separable.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

using TapsPerDim = std::vector<cpu::Taps>;

// The checked geometry of a pooling with fixed windows.
struct PoolingWindows {
  // The number of dimensions is that of the kernel. An empty stride means the kernel size.
  PoolingWindows(const Tensor& t, const Shape& kernel_size, const Shape& strides, const Shape& pads,
                 const Shape& dilations, bool ceil_mode)
      : dims(kernel_size.size()),
        kernel(expand_int_list(kernel_size, dims, "the kernel size", 1)),
        stride(strides.empty() ? kernel : expand_int_list(strides, dims, "the stride", 1)),
        padding(expand_int_list(pads, dims, "the padding", 0)),
        dilation(expand_int_list(dilations, dims, "the dilation", 1)) {
    check(dims > 0, "the kernel size is empty");
    check_rank(t, dims + 1, dims + 2);
    input = t.shape().slice(t.dim() - dims, t.dim());
    for (int64_t d = 0; d < dims; ++d) {
      const int64_t span = dilation[d] * (kernel[d] - 1) + 1;
      check(padding[d] <= kernel[d] / 2, "the padding {} is more than half the kernel size {}", padding,
            kernel);
      int64_t count =
          floor_div(input[d] + 2 * padding[d] - span + (ceil_mode ? stride[d] - 1 : 0), stride[d]) + 1;
      // As in PyTorch, no window may start in the padding at the far end.
      if (ceil_mode && (count - 1) * stride[d] >= input[d] + padding[d]) --count;
      check(count > 0, "a kernel of size {} does not fit an input of size {} with padding {}", kernel, input,
            padding);
      output.push_back(count);
    }
  }

  // Lists the pixels of each window. Each gets the weight weight(d, inside, padded), where `inside` is the
  // length of the window within the image, and `padded` its length within the padded image.
  template <class Weight>
  TapsPerDim taps(Weight weight) const {
    TapsPerDim all(dims);
    for (int64_t d = 0; d < dims; ++d) {
      for (int64_t i = 0; i < output[d]; ++i) {
        const int64_t start = i * stride[d] - padding[d];
        const int64_t first = start < 0 ? floor_mod(start, dilation[d]) : start;
        const int64_t end = start + (kernel[d] - 1) * dilation[d] + 1;
        const double tap_weight =
            weight(d, std::min(end, input[d]) - first, std::min(end, input[d] + padding[d]) - start);
        for (int64_t x = first; x < std::min(end, input[d]); x += dilation[d]) all[d].add(x, tap_weight);
        all[d].end_output();
      }
    }
    return all;
  }
  TapsPerDim taps() const {
    return taps([](int64_t, int64_t, int64_t) { return 1.0; });
  }

  int64_t dims;
  Shape kernel;
  Shape stride;
  Shape padding;
  Shape dilation;
  Shape input;
  Shape output;
};

template <class Args>
PoolingWindows max_pool_windows(const Args& a) {
  return {a.self, a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode};
}

template <class Args>
TapsPerDim average_taps(const Args& a, const Tensor& image) {
  check(a.divisor_override != 0, "the divisor must not be 0");
  return PoolingWindows(image, a.kernel_size, a.stride, a.padding, {1}, a.ceil_mode)
      .taps([&](int64_t d, int64_t inside, int64_t padded) {
        // The dimensions' weights multiply, so a given divisor is applied along the first only.
        if (a.divisor_override) return d == 0 ? 1 / static_cast<double>(*a.divisor_override) : 1.0;
        return 1 / static_cast<double>(a.count_include_pad ? padded : inside);
      });
}

// Adaptive window i runs from floor(i * from / to) to ceil((i + 1) * from / to), so neighbors may overlap.
TapsPerDim adaptive_taps(const Tensor& in, const Tensor& out, int64_t dims) {
  TapsPerDim all(dims);
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t from = in.size(d - dims);
    const int64_t to = out.size(d - dims);
    for (int64_t i = 0; i < to; ++i) {
      const int64_t start = i * from / to;
      const int64_t end = ceil_div((i + 1) * from, to);
      for (int64_t x = start; x < end; ++x) all[d].add(x, 1 / static_cast<double>(end - start));
      all[d].end_output();
    }
  }
  return all;
}

// Scans one window in row-major order, recursing over the dimensions from `d` on, and leaves the index of its
// maximum in `best`. As in PyTorch, the first of equal values wins, and the last NaN.
template <class T>
void scan_window(const T* plane, const TapsPerDim& taps, const Shape& sizes, const Shape& window, int64_t d,
                 int64_t at, int64_t& best) {
  for (int64_t t = taps[d].first[window[d]]; t < taps[d].first[window[d] + 1]; ++t) {
    const int64_t i = at * sizes[d] + taps[d].index[t];
    if (d + 1 < sizes.size())
      scan_window(plane, taps, sizes, window, d + 1, i, best);
    else if (best < 0 || plane[i] > plane[best] || plane[i] != plane[i])
      best = i;
  }
}

// Writes the index of each window's maximum, within its channel's flattened image.
void max_indices_into(const Context& c, const Tensor& t, const TapsPerDim& taps, const Tensor& out) {
  if (backend_of(out.device()).run_filter(Filter::index_of_maximum, t, taps, out)) return;
  const Tensor in = as_compute_type(t);
  const int64_t dims = std::ssize(taps);
  const Shape sizes = in.shape().slice(in.dim() - dims, in.dim());
  const int64_t plane = product(sizes);
  fill_as_dense(c, out, DType::int64, row_major_order(out.dim()), [&](const Tensor& result) {
    with_real_type(in.dtype(), [&]<class T>(T) {
      c.parallel_for(out.numel(), 32, [&](int64_t begin, int64_t end) {
        Shape window = sizes;
        for (int64_t i = begin; i < end; ++i) {
          int64_t rest = i;
          for (int64_t d = dims - 1; d >= 0; --d) {
            window[d] = rest % taps[d].outputs();
            rest /= taps[d].outputs();
          }
          int64_t best = -1;
          scan_window(pointer<T>(in) + rest * plane, taps, sizes, window, 0, 0, best);
          pointer<int64_t>(result)[i] = std::max<int64_t>(best, 0);
        }
      });
    });
  });
}

Spec as_indices(Spec spec) {
  spec.dtype = DType::int64;
  return spec;
}

Shape pool_kernel_size(const Shape& kernel_size, int64_t dims) {
  return expand_int_list(kernel_size, dims, "the kernel size", 1);
}

SizeList pool_output_size(const SizeList& size, int64_t dims) {
  check(size.size() == dims || size.size() == 1, "the output size must have {} entries, but is {}", dims,
        examples(size));
  return size.size() == dims ? size : SizeList::filled(dims, size[0]);
}

template <class Args>
Tensor max_pool_ref(const Args& a, int64_t dims) {
  check(a.self.dim() <= dims || a.self.shape()[a.self.dim() - dims - 1] > 0, "shape {} has no channels",
        a.self.shape());
  return max_pool(a.self, pool_kernel_size(a.kernel_size, dims), a.stride, a.padding, a.dilation,
                  a.ceil_mode);
}

template <class Args>
std::array<Tensor, 2> max_pool_with_indices_ref(const Args& a, int64_t dims) {
  return {max_pool_ref(a, dims), max_pool_places(a.self, pool_kernel_size(a.kernel_size, dims), a.stride,
                                                 a.padding, a.dilation, a.ceil_mode)};
}

std::array<Tensor, 2> adaptive_max_pool_ref(const Tensor& t, const Shape& size, int64_t dims) {
  const Tensor indices = adaptive_max_pool_places(t, pool_output_size(size, dims));
  return {t.flatten(-dims).gather(-1, indices.flatten(-dims)).view_as(indices), indices};
}

// The gradient of max pooling: adds each window's gradient at the index of its maximum.
Tensor scatter_to_maxima(const Tensor& grad, const Tensor& image, const Tensor& indices, int64_t dims) {
  check(grad.shape() == indices.shape(), "the gradient must have shape {}, not {}", indices.shape(),
        grad.shape());
  check_rank(image, dims + 1, dims + 2);
  const SizeList sizes = sizes_of(image);
  return grad.new_zeros(sizes.slice(0, image.dim() - dims) + SizeList{product(last_sizes(image, dims))})
      .scatter_add(-1, indices.flatten(-dims), grad.flatten(-dims))
      .view(sizes);
}

template <class Args>
Tensor avg_pool_backward_ref(const Args& a, int64_t dims) {
  check_same_dtype(a.grad_output, a.self);
  return avg_pool_backward(a.grad_output, last_sizes(a.self, dims), pool_kernel_size(a.kernel_size, dims),
                           a.stride, a.padding, a.ceil_mode, a.count_include_pad, a.divisor_override);
}

}  // namespace

TAPER_OP(max_pool,
         "taper::max_pool(Tensor self, int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool "
         "ceil_mode) -> Tensor"){
  .tags = Tag::writes_strided,
  .meta = [](const Args& a) { return filtered_spec(a.self, max_pool_windows(a).output); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        filter_image(c, PointwiseOp::maximum, a.self, max_pool_windows(a).taps(), out);
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            return max_pool_backward(b.grad, a.self, a.kernel_size, a.stride, a.padding, a.dilation,
                                     a.ceil_mode);
          }},
};

// The indices of max_pool's maxima. They are an operator apart, so that a graph which ignores them skips the
// work.
TAPER_OP(max_pool_places,
         "taper::max_pool_places(Tensor self, int[] kernel_size, int[] stride, int[] padding, int[] "
         "dilation, bool ceil_mode) -> Tensor"){
  .meta = [](const Args& a) { return as_indices(filtered_spec(a.self, max_pool_windows(a).output)); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { max_indices_into(c, a.self, max_pool_windows(a).taps(), out); },
};

TAPER_OP(avg_pool,
         "taper::avg_pool(Tensor self, int[] kernel_size, int[] stride, int[] padding, bool ceil_mode, bool "
         "count_include_pad, int? divisor_override) -> Tensor"){
  .tags = Tag::writes_strided,
  .accepts = [](const Args& a) { return a.self.dtype() != DType::int64; },
  .meta =
      [](const Args& a) {
        check_floating(a.self);
        check(a.divisor_override != 0, "the divisor must not be 0");
        return filtered_spec(
            a.self, PoolingWindows(a.self, a.kernel_size, a.stride, a.padding, {1}, a.ceil_mode).output);
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { filter_image(c, PointwiseOp::add, a.self, average_taps(a, a.self), out); },
  .ref =
      [](const Args& a) {
        const auto pooled = [&](const Tensor& t, std::optional<int64_t> divisor) {
          return avg_pool(t, a.kernel_size, a.stride, a.padding, a.ceil_mode, a.count_include_pad, divisor);
        };
        // This ref serves int64. Recovering each window's exact divisor keeps the truncated quotient exact.
        const Tensor x = a.self.to(DType::float64);
        const Tensor divisors = round(pooled(ones_like(x), 1) / pooled(ones_like(x), a.divisor_override));
        return (pooled(x, 1) / divisors).to(a.self.dtype());
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return avg_pool_backward(b.grad, last_sizes(a.self, a.kernel_size.size()), a.kernel_size,
                                     a.stride, a.padding, a.ceil_mode, a.count_include_pad,
                                     a.divisor_override);
          }},
};

TAPER_OP(adaptive_avg_pool, "taper::adaptive_avg_pool(Tensor self, SymInt[] size) -> Tensor"){
  // Pooling to a single value goes to the ref, which is a mean.
  .accepts =
      [](const Args& a) {
        return std::ranges::any_of(a.size, [](Size size) { return size.example_() != 1; }) || a.size.empty();
      },
  .meta =
      [](const Args& a) {
        check_floating(a.self);
        check(!a.size.empty(), "the output size is empty");
        return filtered_spec(a.self, values(a.size));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        filter_image(c, PointwiseOp::add, a.self, adaptive_taps(a.self, out, a.size.size()), out);
      },
  .ref =
      [](const Args& a) {
        check(values(a.size) == Shape::filled(a.size.size(), 1),
              "the ref covers only pooling to a single value");
        filtered_spec(a.self, values(a.size));  // Checks the shape.
        return mean(a.self, row_major_order(a.self.dim()).slice(a.self.dim() - a.size.size(), a.self.dim()),
                    true);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            const SizeList size = last_sizes(a.self, a.size.size());
            const auto is_one = [](Size length) { return is_constant(length, 1); };
            return std::ranges::all_of(a.size, is_one) ? (b.grad / product(size)).expand(sizes_of(a.self))
                                                       : adaptive_avg_pool_backward(b.grad, size);
          }},
};

TAPER_OP(adaptive_max_pool_places, "taper::adaptive_max_pool_places(Tensor self, SymInt[] size) -> Tensor"){
  .meta =
      [](const Args& a) {
        check(!a.size.empty(), "the output size is empty");
        return as_indices(filtered_spec(a.self, values(a.size)));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        max_indices_into(c, a.self, adaptive_taps(a.self, out, a.size.size()), out);
      },
};

TAPER_OP(max_pool1d,
         "aten::max_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], int[1] "
         "dilation=[1], bool ceil_mode=False) -> Tensor"){
  .ref = [](const Args& a) { return max_pool_ref(a, 1); }};
TAPER_OP(max_pool2d,
         "aten::max_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] "
         "dilation=1, bool ceil_mode=False) -> Tensor"){
  .ref = [](const Args& a) { return max_pool_ref(a, 2); },
};
TAPER_OP(max_pool3d,
         "aten::max_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] "
         "dilation=1, bool ceil_mode=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return max_pool_ref(a, 3); },
};

TAPER_OP(max_pool1d_with_indices,
         "aten::max_pool1d_with_indices(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] "
         "padding=[0], int[1] dilation=[1], bool ceil_mode=False) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return max_pool_with_indices_ref(a, 1); }};
TAPER_OP(max_pool2d_with_indices,
         "aten::max_pool2d_with_indices(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, "
         "int[2] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return max_pool_with_indices_ref(a, 2); }};
TAPER_OP(max_pool3d_with_indices,
         "aten::max_pool3d_with_indices(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, "
         "int[3] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return max_pool_with_indices_ref(a, 3); }};
TAPER_OP(avg_pool1d,
         "aten::avg_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], bool "
         "ceil_mode=False, bool count_include_pad=True) -> Tensor"){
  .ref =
      [](const Args& a) {
        return avg_pool(a.self, pool_kernel_size(a.kernel_size, 1), a.stride, a.padding, a.ceil_mode,
                        a.count_include_pad, kNone);
      },
};

TAPER_OP(avg_pool2d,
         "aten::avg_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool "
         "ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return avg_pool(a.self, pool_kernel_size(a.kernel_size, 2), a.stride, a.padding, a.ceil_mode,
                        a.count_include_pad, a.divisor_override);
      },
};

TAPER_OP(avg_pool3d,
         "aten::avg_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool "
         "ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return avg_pool(a.self, pool_kernel_size(a.kernel_size, 3), a.stride, a.padding, a.ceil_mode,
                        a.count_include_pad, a.divisor_override);
      },
};

TAPER_OP(adaptive_avg_pool1d, "aten::adaptive_avg_pool1d(Tensor self, int[1] output_size) -> Tensor"){
  .ref = [](const Args& a) { return adaptive_avg_pool(a.self, pool_output_size(a.output_size, 1)); }};
TAPER_OP(adaptive_avg_pool2d, "aten::adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor"){
  .ref = [](const Args& a) { return adaptive_avg_pool(a.self, pool_output_size(a.output_size, 2)); }};
TAPER_OP(adaptive_avg_pool3d, "aten::adaptive_avg_pool3d(Tensor self, SymInt[3] output_size) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return adaptive_avg_pool(a.self, pool_output_size(a.output_size, 3)); },
};

TAPER_OP(_adaptive_avg_pool2d, "aten::_adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor"){
  .ref = [](const Args& a) { return adaptive_avg_pool2d(a.self, a.output_size); }};
TAPER_OP(_adaptive_avg_pool3d, "aten::_adaptive_avg_pool3d(Tensor self, SymInt[3] output_size) -> Tensor"){
  .tags = Tag::autocast_whole,
  .ref = [](const Args& a) { return adaptive_avg_pool3d(a.self, a.output_size); },
};

TAPER_OP(adaptive_max_pool1d,
         "aten::adaptive_max_pool1d(Tensor self, int[1] output_size) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return adaptive_max_pool_ref(a.self, a.output_size, 1); }};
TAPER_OP(adaptive_max_pool2d,
         "aten::adaptive_max_pool2d(Tensor self, int[2] output_size) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return adaptive_max_pool_ref(a.self, a.output_size, 2); }};
TAPER_OP(adaptive_max_pool3d,
         "aten::adaptive_max_pool3d(Tensor self, int[3] output_size) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return adaptive_max_pool_ref(a.self, a.output_size, 3); },
};

TAPER_OP(avg_pool2d_backward,
         "aten::avg_pool2d_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, "
         "int[2] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor"){
  .ref = [](const Args& a) { return avg_pool_backward_ref(a, 2); }};

TAPER_OP(_adaptive_avg_pool2d_backward,
         "aten::_adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return adaptive_avg_pool_backward(a.grad_output, last_sizes(a.self, 2)); }};

TAPER_OP(max_pool2d_with_indices_backward,
         "aten::max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] "
         "stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices) -> Tensor"){
  .ref = [](const Args& a) { return scatter_to_maxima(a.grad_output, a.self, a.indices, 2); }};

TAPER_OP(max_pool_backward,
         "taper::max_pool_backward(Tensor grad, Tensor self, int[] kernel_size, int[] stride, int[] padding, "
         "int[] dilation, bool ceil_mode) -> Tensor"){
  // The kernel numbers a window's pixels in float32, which is exact below 2^24.
  .accepts =
      [](const Args& a) {
        return a.self.dim() == 4 && a.kernel_size.size() == 2 && a.self.dtype() == DType::float32 &&
               a.self.size(2) * a.self.size(3) < 1 << 24;
      },
  .meta =
      [](const Args& a) {
        const Shape expected = filtered_spec(a.self, max_pool_windows(a).output).shape;
        check(a.grad.shape() == expected, "the gradient must have shape {}, not {}", expected,
              a.grad.shape());
        return like_spec(a.self, check_same_dtype(a.grad, a.self));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Shape order = channels_last_order(4);
        const Tensor image = as_dense(a.self, DType::float32, order);
        const Tensor grad = as_dense(a.grad, DType::float32, order);
        fill_as_dense(c, out, DType::float32, order, [&](const Tensor& result) {
          cpu::route_to_maxima(c, image.shape(), max_pool_windows(a).taps(), pointer<float>(result),
                               pointer<float>(image), pointer<float>(grad));
        });
      },
  .ref =
      [](const Args& a) {
        return scatter_to_maxima(
            a.grad, a.self,
            max_pool_places(a.self, a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode),
            a.kernel_size.size());
      },
};

TAPER_OP(avg_pool_backward,
         "taper::avg_pool_backward(Tensor self, SymInt[] size, int[] kernel_size, int[] stride, int[] "
         "padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_floating(a.self);
        Spec spec = filtered_spec(a.self, values(a.size));
        const Shape pooled =
            PoolingWindows(allocate(spec, true), a.kernel_size, a.stride, a.padding, {1}, a.ceil_mode).output;
        check(pooled == values(last_sizes(a.self, a.size.size())),
              "a gradient of shape {} does not end in {}", a.self.shape(), pooled);
        return spec;
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { filter_backward(c, a.self, average_taps(a, out), out); },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return avg_pool(b.grad, a.kernel_size, a.stride, a.padding, a.ceil_mode, a.count_include_pad,
                            a.divisor_override);
          }},
};

TAPER_OP(adaptive_avg_pool_backward,
         "taper::adaptive_avg_pool_backward(Tensor self, SymInt[] size) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_floating(a.self);
        check(!a.size.empty(), "the size is empty");
        return filtered_spec(a.self, values(a.size));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        filter_backward(c, a.self, adaptive_taps(out, a.self, a.size.size()), out);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return adaptive_avg_pool(b.grad, last_sizes(a.self, a.size.size()));
          }},
};

TAPER_OP(avg_pool3d_backward,
         "aten::avg_pool3d_backward(Tensor grad_output, Tensor self, int[3] kernel_size, int[3] stride, "
         "int[3] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor"){
  .ref = [](const Args& a) { return avg_pool_backward_ref(a, 3); },
};

TAPER_OP(_adaptive_avg_pool3d_backward,
         "aten::_adaptive_avg_pool3d_backward(Tensor grad_output, Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return adaptive_avg_pool_backward(a.grad_output, last_sizes(a.self, 3)); },
};

TAPER_OP(max_pool3d_with_indices_backward,
         "aten::max_pool3d_with_indices_backward(Tensor grad_output, Tensor self, int[3] kernel_size, int[3] "
         "stride, int[3] padding, int[3] dilation, bool ceil_mode, Tensor indices) -> Tensor"){
  .ref = [](const Args& a) { return scatter_to_maxima(a.grad_output, a.self, a.indices, 3); },
};

TAPER_OP(adaptive_max_pool2d_backward,
         "aten::adaptive_max_pool2d_backward(Tensor grad_output, Tensor self, Tensor indices) -> Tensor"){
  .ref = [](const Args& a) { return scatter_to_maxima(a.grad_output, a.self, a.indices, 2); },
};

TAPER_OP(adaptive_max_pool3d_backward,
         "aten::adaptive_max_pool3d_backward(Tensor grad_output, Tensor self, Tensor indices) -> Tensor"){
  .ref = [](const Args& a) { return scatter_to_maxima(a.grad_output, a.self, a.indices, 3); },
};

}  // namespace taper::detail
