// Unfolding an image into its sliding windows (im2col), and folding them back (col2im).
#include "ops/aten/image/windows.h"

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The folded image is channels-last if the windows' channels are closer together in memory than their
// positions are.
Shape image_order(const Tensor& windows, int64_t dims) {
  return windows.stride(1) < windows.stride(-1) ? channels_last_order(dims + 2) : row_major_order(dims + 2);
}

}  // namespace

Tensor windows(const Tensor& t, const Shape& kernel, const WindowSteps& s) {
  SizeList pad;
  for (int64_t d = kernel.size() - 1; d >= 0; --d) pad = pad + SizeList{s.padding[d], s.padding[d]};
  Tensor result = constant_pad_nd(t, pad);
  for (int64_t d = 0; d < kernel.size(); ++d)
    result = result.unfold(2 + d, s.span(d, kernel[d]), s.stride[d]).slice(-1, 0, kNone, s.dilation[d]);
  return result;
}

// Unfolds [batch, channels, spatial...] to [batch, windows..., channels * taps]. A convolution is then a
// linear layer over the last dimension, with the weight in its own layout.
TAPER_OP(patches,
         "taper::patches(Tensor self, int[] kernel, int[] stride, int[] padding, int[] dilation) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        const int64_t dims = a.kernel.size();
        check_rank(a.self, dims + 2, dims + 2);
        return windows(a.self, a.kernel, {dims, a.stride, a.padding, a.dilation})
            .movedim(1, dims + 1)
            .flatten(dims + 1);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            const SizeList sizes = sizes_of(a.self);
            Tensor grad = b.grad.unflatten(-1, SizeList{sizes[1]} + SizeList(a.kernel));
            for (int64_t d = 0; d < a.kernel.size(); ++d) grad = grad.movedim(1, -1);
            return fold(grad, sizes.slice(2, sizes.size()), a.stride, a.padding, a.dilation);
          }},
};

// Sums windows of shape [batch, channels, kernel..., windows...] into an image of the given spatial size.
TAPER_OP(fold,
         "taper::fold(Tensor self, SymInt[] size, int[] stride, int[] padding, int[] dilation) -> Tensor"){
  .meta =
      [](const Args& a) {
        const int64_t dims = a.size.size();
        check_rank(a.self, 2 + 2 * dims, 2 + 2 * dims);
        const WindowSteps s(dims, a.stride, a.padding, a.dilation);
        for (int64_t d = 0; d < dims; ++d) {
          check(a.size[d].value() > 0 &&
                    s.count(d, a.size[d], a.self.size(2 + d)).value() >= a.self.size(2 + dims + d),
                "windows of shape {} do not fit an image of size {}", a.self.shape(), values(a.size));
        }
        const Shape shape = a.self.shape().slice(0, 2) + values(a.size);
        return Spec{shape, a.self.dtype(), dense_strides(shape, image_order(a.self, dims))};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t dims = a.size.size();
        const WindowSteps s(dims, a.stride, a.padding, a.dilation);
        fill_as_dense(c, out, compute_type(out.dtype()), image_order(a.self, dims), [&](const Tensor& image) {
          copy_into(c, image, wrap(0));
          // One tap of all the windows lands on a strided slice of the image, so each tap is a single
          // addition.
          for (int64_t tap = 0; tap < product(a.self.shape().slice(2, 2 + dims)); ++tap) {
            Tensor from = a.self;
            Tensor to = image;
            int64_t rest = tap;
            for (int64_t d = dims - 1; d >= 0; --d) {
              const int64_t k = rest % a.self.size(2 + d);
              rest /= a.self.size(2 + d);
              // Leave out the windows in which this tap falls in the padding, at either end.
              const int64_t start = k * s.dilation[d] - s.padding[d];
              const int64_t skipped = ceil_div(std::max<int64_t>(-start, 0), s.stride[d]);
              from = from.select(2 + d, k).slice(d - dims, skipped);
              to = to.slice(2 + d, start + skipped * s.stride[d], kNone, s.stride[d])
                       .slice(2 + d, 0, from.size(d - dims));
              from = from.slice(d - dims, 0, to.size(2 + d));
            }
            if (to.numel() > 0)
              cpu::map(c, PointwiseOp::add, kUnit, to.dtype(), to.shape(),
                       std::array{operand(to), operand(to), operand(from)});
          }
        });
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            const int64_t dims = a.size.size();
            const SizeList sizes = sizes_of(a.self);
            Tensor patches =
                windows(b.grad, values(sizes.slice(2, 2 + dims)), {dims, a.stride, a.padding, a.dilation});
            for (int64_t d = 0; d < dims; ++d)
              patches = patches.slice(2, 0, sizes[2 + dims + d]).movedim(2, -1);
            return patches;
          }},
};

TAPER_OP(im2col,
         "aten::im2col(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> "
         "Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 3, 4);
        const Tensor patches = windows(a.self.dim() == 3 ? a.self.unsqueeze(0) : a.self,
                                       expand_int_list(a.kernel_size, 2, "the kernel size", 1),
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
        const Shape kernel = expand_int_list(a.kernel_size, 2, "the kernel size", 1);
        const WindowSteps s(2, a.stride, a.padding, a.dilation);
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
