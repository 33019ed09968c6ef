// Convolution, and the unfolding and folding of windows that defines it.
#include "ops/define.h"
#include "ops/products.h"

namespace taper::detail {
namespace {

struct Sliding {
  Sliding(int64_t dims, const Shape& stride, const Shape& padding, const Shape& dilation)
      : stride(per_dimension(stride, dims, "the stride", 1)),
        padding(per_dimension(padding, dims, "the padding", 0)),
        dilation(per_dimension(dilation, dims, "the dilation", 1)) {}

  // How many windows fit along spatial dimension `d`.
  Size count(int64_t d, Size input, int64_t kernel) const {
    return (input + 2 * padding[d] - span(d, kernel)) / stride[d] + 1;
  }
  int64_t span(int64_t d, int64_t kernel) const { return checked_mul(dilation[d], kernel - 1) + 1; }

  Shape stride, padding, dilation;
};

SizeList spatial(const Tensor& t) { return sizes_of(t).slice(2, t.dim()); }

// [batch, channels, spatial...] as [batch, channels, windows..., kernel...].
Tensor windows(const Tensor& t, const Shape& kernel, const Sliding& s) {
  SizeList pad;
  for (int64_t d = kernel.size() - 1; d >= 0; --d) pad = pad + SizeList{s.padding[d], s.padding[d]};
  Tensor result = constant_pad_nd(t, pad);
  for (int64_t d = 0; d < kernel.size(); ++d)
    result = result.unfold(2 + d, s.span(d, kernel[d]), s.stride[d]).slice(-1, 0, kNone, s.dilation[d]);
  return result;
}

// [batch, channels, spatial...] as [batch, groups, channels, pixels].
Tensor grouped(const Tensor& t, int64_t groups) {
  return t.flatten(2).unflatten(1, {groups, size_of(t, 1) / groups});
}
// [outputs, inputs, kernel...] as [groups, outputs, inputs, taps].
Tensor grouped_weight(const Tensor& w, int64_t groups) {
  return w.flatten(2).unflatten(0, {groups, size_of(w, 0) / groups});
}

Tensor grouped_windows(const Tensor& t, const Shape& kernel, const Sliding& s, int64_t groups) {
  return windows(t, kernel, s).flatten(t.dim()).flatten(2, -2).unflatten(1, {groups, size_of(t, 1) / groups});
}

Tensor convolve_transposed(const Tensor& x, const Tensor& weight, const SizeList& size, const Sliding& s,
                           int64_t groups) {
  const Tensor columns = matmul(grouped_weight(weight, groups).flatten(2).mT(), grouped(x, groups));
  const SizeList shape = SizeList{size_of(x, 0), size_of(weight, 1) * groups} + spatial(weight) + spatial(x);
  return fold(columns.view(shape), size, s.stride, s.padding, s.dilation);
}

void check_bias(const Tensor& bias, const Tensor& input, int64_t channels) {
  if (!bias.defined()) return;
  same_dtype(input, bias);
  check(bias.shape() == Shape{channels}, "the bias has shape {}, but there are {} output channels",
        bias.shape(), channels);
}

template <class Args>
cpu::Convolution plan_of(const Args& a) {
  return plan_convolution(a.input.shape(), a.weight.shape(), values(a.stride), values(a.padding),
                          values(a.dilation), a.groups.value());
}

// The public forms also take one image without a batch dimension.
template <class Args>
Tensor convolve(const Args& a, int64_t dims, const Tensor& input, const SizeList& padding,
                bool transposed = false, const SizeList& output_padding = {0}) {
  check_rank(input, dims + 1, dims + 2);
  const bool batched = input.dim() == dims + 2;
  const Tensor result = convolution(batched ? input : input.unsqueeze(0), a.weight, a.bias, a.stride, padding,
                                    a.dilation, transposed, output_padding, a.groups);
  return batched ? result : result.squeeze(0);
}

// With "same", an odd amount of padding puts the extra element last.
template <class Args>
Tensor convolve_named(const Args& a, int64_t dims) {
  if (a.padding == "valid") return convolve(a, dims, a.input, {0});
  check(a.padding == "same", "the padding must be 'valid' or 'same', not '{}'", a.padding);
  check_rank(a.weight, dims + 2, dims + 2, "the weight");
  const Sliding s(dims, values(a.stride), {0}, values(a.dilation));
  check(s.stride == Shape::filled(dims, 1), "padding 'same' needs a stride of 1, not {}", s.stride);
  SizeList both;
  Shape extra;
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t total = s.span(d, size_of(a.weight, 2 + d).value()) - 1;
    both.push_back(total / 2);
    extra = Shape{0, total % 2} + extra;
  }
  return convolve(a, dims, std::ranges::max(extra) > 0 ? constant_pad_nd(a.input, extra) : a.input, both);
}

}  // namespace

cpu::Convolution plan_convolution(const Shape& input, const Shape& weight, const Shape& stride,
                                  const Shape& padding, const Shape& dilation, int64_t groups) {
  const int64_t dims = input.size() - 2;
  check(dims >= 1 && weight.size() == input.size() && groups > 0 && weight[0] % groups == 0 &&
            input[1] == checked_mul(weight[1], groups),
        "an input of shape {} does not match a weight of shape {} in {} groups", input, weight, groups);
  const Sliding s(dims, stride, padding, dilation);
  cpu::Window w{
    input.slice(2, input.size()), weight.slice(2, weight.size()), s.stride, s.padding, s.dilation, {}};
  for (int64_t d = 0; d < dims; ++d) {
    w.output.push_back(s.count(d, w.input[d], w.kernel[d]).value());
    check(w.kernel[d] > 0 && w.output[d] > 0,
          "a kernel of size {} with dilation {} does not fit an input of size {} with padding {}", w.kernel,
          w.dilation, w.input, w.padding);
  }
  return {w, input[0], input[1], weight[0], groups};
}

TAPER_OP(convolution,
         "aten::convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
         "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor"){
  .tags = Tag::autocast_low,
  .accepts =
      [](const Args& a) { return !a.transposed && fits_float32(a.input.dtype()) && a.weight.numel() > 0; },
  .meta =
      [](const Args& a) {
        const Shape shape = output_shape(plan_of(a));
        same_dtype(a.input, a.weight);
        check_bias(a.bias, a.input, shape[1]);
        return image_spec(shape, is_channels_last(a.weight) ? a.weight : a.input);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_convolution(c, out, a.input, plan_of(a), pack_weight({a.weight}, Tensor(), a.groups.value(), 0),
                        {a.bias});
      },
  .ref =
      [](const Args& a) {
        check_rank(a.input, 3, kMaxRank);
        check_rank(a.weight, a.input.dim(), a.input.dim(), "the weight");
        const int64_t dims = a.input.dim() - 2;
        const int64_t groups = a.groups.value();
        const Sliding s(dims, values(a.stride), values(a.padding), values(a.dilation));
        const Shape kernel = values(spatial(a.weight));
        const DType dtype = same_dtype(a.input, a.weight);
        SizeList size;
        Tensor result;
        if (a.transposed) {
          check(groups > 0 && a.input.size(1) == a.weight.size(0) && a.input.size(1) % groups == 0,
                "an input of shape {} does not match a transposed weight of shape {} in {} groups",
                a.input.shape(), a.weight.shape(), groups);
          const Shape extra = per_dimension(values(a.output_padding), dims, "the output padding", 0);
          for (int64_t d = 0; d < dims; ++d) {
            check(extra[d] < std::max(s.stride[d], s.dilation[d]),
                  "the output padding {} must be less than the stride or the dilation", extra);
            size.push_back((size_of(a.input, 2 + d) - 1) * s.stride[d] - 2 * s.padding[d] +
                           s.span(d, kernel[d]) + extra[d]);
          }
          result = convolve_transposed(widened(a.input), widened(a.weight), size, s, groups);
        } else {
          plan_of(a);
          for (int64_t d = 0; d < dims; ++d) size.push_back(s.count(d, size_of(a.input, 2 + d), kernel[d]));
          result = einsum("gock,ngcpk->ngop", {grouped_weight(widened(a.weight), groups),
                                               grouped_windows(widened(a.input), kernel, s, groups)});
          result = result.reshape(SizeList{size_of(a.input, 0), size_of(a.weight, 0)} + size).contiguous();
        }
        check_bias(a.bias, a.input, result.size(1));
        return scale_and_shift(result, Tensor(), along(a.bias, 1, result.dim())).to(dtype);
      },
  .flops =
      [](const Args& a) {
        const Shape pixels =
            a.transposed ? a.input.shape().slice(2, a.input.dim()) : plan_of(a).window.output;
        return 2 * a.input.size(0) * product(pixels) * a.weight.numel();
      },
};

TAPER_OP(conv1d,
         "aten::conv1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], SymInt[1] "
         "padding=[0], SymInt[1] dilation=[1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref = [](const Args& a) { return convolve(a, 1, a.input, a.padding); },
};

TAPER_OP(conv2d,
         "aten::conv2d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], SymInt[2] "
         "padding=[0, 0], SymInt[2] dilation=[1, 1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref = [](const Args& a) { return convolve(a, 2, a.input, a.padding); },
};

TAPER_OP(conv3d,
         "aten::conv3d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], SymInt[3] "
         "padding=[0, 0, 0], SymInt[3] dilation=[1, 1, 1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref = [](const Args& a) { return convolve(a, 3, a.input, a.padding); },
};

TAPER_OP(conv1d_padding,
         "aten::conv1d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], str "
         "padding=\"valid\", SymInt[1] dilation=[1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low, .ref = [](const Args& a) { return convolve_named(a, 1); }};
TAPER_OP(conv2d_padding,
         "aten::conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], str "
         "padding=\"valid\", SymInt[2] dilation=[1, 1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low, .ref = [](const Args& a) { return convolve_named(a, 2); }};
TAPER_OP(conv3d_padding,
         "aten::conv3d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], "
         "str padding=\"valid\", SymInt[3] dilation=[1, 1, 1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low, .ref = [](const Args& a) { return convolve_named(a, 3); }};
TAPER_OP(conv_transpose1d,
         "aten::conv_transpose1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], "
         "SymInt[1] padding=[0], SymInt[1] output_padding=[0], SymInt groups=1, SymInt[1] dilation=[1]) -> "
         "Tensor"){
  .tags = Tag::autocast_low,
  .ref = [](const Args& a) { return convolve(a, 1, a.input, a.padding, true, a.output_padding); },
};

TAPER_OP(conv_transpose2d_input,
         "aten::conv_transpose2d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, "
         "1], SymInt[2] padding=[0, 0], SymInt[2] output_padding=[0, 0], SymInt groups=1, SymInt[2] "
         "dilation=[1, 1]) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref = [](const Args& a) { return convolve(a, 2, a.input, a.padding, true, a.output_padding); },
};

TAPER_OP(conv_transpose3d_input,
         "aten::conv_transpose3d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, "
         "1, 1], SymInt[3] padding=[0, 0, 0], SymInt[3] output_padding=[0, 0, 0], SymInt groups=1, SymInt[3] "
         "dilation=[1, 1, 1]) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref = [](const Args& a) { return convolve(a, 3, a.input, a.padding, true, a.output_padding); },
};

TAPER_OP(_convolution,
         "aten::_convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
         "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, bool benchmark, bool "
         "deterministic, bool cudnn_enabled, bool allow_tf32) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        return convolution(a.input, a.weight, a.bias, a.stride, a.padding, a.dilation, a.transposed,
                           a.output_padding, a.groups);
      },
};

TAPER_OP(convolution_backward,
         "aten::convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, "
         "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, "
         "SymInt groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check(a.output_mask.size() == 3, "output_mask must have 3 entries");
        check_rank(a.grad_output, std::max<int64_t>(a.input.dim(), 3), a.input.dim(), "the gradient");
        const int64_t groups = a.groups.value();
        const Sliding s(a.input.dim() - 2, values(a.stride), values(a.padding), values(a.dilation));
        // A transposed convolution is the same relation between two images, read the other way.
        const Tensor& large = a.transposed ? a.grad_output : a.input;
        const Tensor& small = a.transposed ? a.input : a.grad_output;
        plan_convolution(large.shape(), a.weight.shape(), s.stride, s.padding, s.dilation, groups);
        const auto cropped = [&](Tensor t) {
          for (int64_t d = 2; d < small.dim(); ++d) t = t.slice(d, 0, size_of(small, d));
          return t;
        };
        Result grads;
        if (a.output_mask[0] != 0) {
          grads[0] = a.transposed ? cropped(convolution(large, a.weight, Tensor(), s.stride, s.padding,
                                                        s.dilation, false, {0}, groups))
                                  : convolve_transposed(small, a.weight, spatial(large), s, groups);
        }
        if (a.output_mask[1] != 0) {
          const Tensor patches =
              cropped(windows(large, values(spatial(a.weight)), s)).flatten(large.dim()).flatten(2, -2);
          grads[1] = einsum("ngop,ngcpk->gock", {grouped(small, groups),
                                                 patches.unflatten(1, {groups, size_of(large, 1) / groups})})
                         .reshape_as(a.weight);
        }
        if (a.output_mask[2] != 0) grads[2] = sum(a.grad_output.flatten(2), {0, 2});
        return grads;
      },
};

// Adds [batch, channels, kernel..., windows...] into an image of the given size.

TAPER_OP(fold,
         "taper::fold(Tensor self, SymInt[] size, int[] stride, int[] padding, int[] dilation) -> Tensor"){
  .meta =
      [](const Args& a) {
        const int64_t dims = a.size.size();
        check_rank(a.self, 2 + 2 * dims, 2 + 2 * dims);
        const Sliding s(dims, a.stride, a.padding, a.dilation);
        for (int64_t d = 0; d < dims; ++d) {
          check(a.size[d].value() > 0 &&
                    s.count(d, a.size[d], a.self.size(2 + d)).value() >= a.self.size(2 + dims + d),
                "windows of shape {} do not fit an image of size {}", a.self.shape(), values(a.size));
        }
        return Spec{a.self.shape().slice(0, 2) + values(a.size), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t dims = a.size.size();
        const Sliding s(dims, a.stride, a.padding, a.dilation);
        write_as(c, out, compute_type(out.dtype()), row_major_order(out.dim()), [&](const Tensor& image) {
          copy_into(c, image, wrap(0));
          for (int64_t tap = 0; tap < product(a.self.shape().slice(2, 2 + dims)); ++tap) {
            Tensor from = a.self;
            Tensor to = image;
            for (int64_t d = dims - 1, rest = tap; d >= 0; rest /= a.self.size(2 + d--)) {
              const int64_t k = rest % a.self.size(2 + d);
              const int64_t start = k * s.dilation[d] - s.padding[d];
              const int64_t skipped = ceil_div(std::max<int64_t>(-start, 0), s.stride[d]);
              from = from.select(2 + d, k).slice(d - dims, skipped);
              to = to.slice(2 + d, start + skipped * s.stride[d], kNone, s.stride[d])
                       .slice(2 + d, 0, from.size(d - dims));
              from = from.slice(d - dims, 0, to.size(2 + d));
            }
            if (to.numel() > 0)
              cpu::map(c, Step::add, cpu::kUnit, to.dtype(), to.shape(),
                       std::array{operand(to), operand(to), operand(from)});
          }
        });
      },
};

TAPER_OP(im2col,
         "aten::im2col(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> "
         "Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 3, 4);
        const Tensor patches = windows(a.self.dim() == 3 ? a.self.unsqueeze(0) : a.self,
                                       per_dimension(a.kernel_size, 2, "the kernel size", 1),
                                       {2, a.stride, a.padding, a.dilation});
        const Tensor columns =
            patches.permute({0, 1, 4, 5, 2, 3}).clone(kContiguous).flatten(4).flatten(1, 3);
        return a.self.dim() == 3 ? columns.squeeze(0) : columns;
      },
};

TAPER_OP(col2im,
         "aten::col2im(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] "
         "padding, int[2] stride) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, 3);
        check(a.output_size.size() == 2, "the output size must have 2 entries");
        const Shape kernel = per_dimension(a.kernel_size, 2, "the kernel size", 1);
        const Sliding s(2, a.stride, a.padding, a.dilation);
        const Tensor columns =
            (a.self.dim() == 2 ? a.self.unsqueeze(0) : a.self)
                .unflatten(2,
                           {s.count(0, a.output_size[0], kernel[0]), s.count(1, a.output_size[1], kernel[1])})
                .unflatten(1, {size_of(a.self, -2) / product(kernel), kernel[0], kernel[1]});
        const Tensor image = fold(columns, a.output_size, s.stride, s.padding, s.dilation);
        return a.self.dim() == 2 ? image.squeeze(0) : image;
      },
};

}  // namespace taper::detail
