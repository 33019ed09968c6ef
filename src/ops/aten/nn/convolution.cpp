// Convolution, transposed convolution, and their gradients. A "tap" is one spatial position of the weight.
#include "ops/aten/image/windows.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

SizeList spatial_sizes(const Tensor& t) { return sizes_of(t).slice(2, t.dim()); }

// Reshapes [batch, channels, spatial...] to [batch, groups, channels per group, pixels].
Tensor split_groups(const Tensor& t, int64_t groups) {
  return t.flatten(2).unflatten(1, {groups, size_of(t, 1) / groups});
}
// Reshapes [outputs, inputs, kernel...] to [groups, outputs per group, inputs, taps].
Tensor split_weight_groups(const Tensor& w, int64_t groups) {
  return w.flatten(2).unflatten(0, {groups, size_of(w, 0) / groups});
}

// The sliding windows of `t` (im2col), as [batch, groups, channels per group, output pixels, taps].
Tensor grouped_windows(const Tensor& t, const Shape& kernel, const WindowSteps& s, int64_t groups) {
  return windows(t, kernel, s).flatten(t.dim()).flatten(2, -2).unflatten(1, {groups, size_of(t, 1) / groups});
}

// Computes a transposed convolution as several ordinary ones, so that no work is spent on inserted zeros.
// With a stride of s, the outputs at positions p, p + s, p + 2s... form phase p. Only every s-th tap reaches
// a phase, so each phase is a convolution of stride 1 with those taps. The phases are then interleaved.
//
// The function recurses over the spatial dimensions. `pads` has the input's padding for those already
// handled, in the order of constant_pad_nd, so its length gives the depth. The result has the channels as its
// last dimension.
Tensor convolve_phases(const Tensor& x, const Tensor& weight, const SizeList& size, const WindowSteps& s,
                       int64_t groups, const SizeList& pads = {}) {
  const int64_t d = pads.size() / 2;
  if (d == size.size()) {
    // The convolution can do the padding itself if that is the same on both sides, and not negative.
    bool is_symmetric = true;
    SizeList padding;
    for (int64_t i = pads.size() - 2; i >= 0; i -= 2) {
      is_symmetric = is_symmetric && pads[i].value() >= 0 &&
                     is_constant(pads[i + 1], static_cast<double>(pads[i].value()));
      padding.push_back(pads[i]);
    }
    return convolution(is_symmetric ? x : constant_pad_nd(x, pads), turn_kernel(weight, groups), Tensor(),
                       {1}, is_symmetric ? padding : SizeList{0}, s.dilation, false, {0}, groups)
        .movedim(1, -1);
  }
  const int64_t stride = s.stride[d];
  const Size count = (size[d] + (stride - 1)) / stride;
  TensorList phases(stride);
  Tensor any_phase;
  for (int64_t phase = 0; phase < stride; ++phase) {
    const auto [shift, first] = std::div(phase + s.padding[d], stride);
    const int64_t taps = ceil_div(std::max<int64_t>(weight.size(2 + d) - first, 0), stride);
    if (taps == 0) continue;
    const SizeList pad{s.span(d, taps) - 1 - shift, count + shift - size_of(x, 2 + d)};
    const Tensor phase_weight = stride == 1 ? weight : weight.slice(2 + d, first, kNone, stride);
    phases[phase] = convolve_phases(x, phase_weight, size, s, groups, pad + pads);
    any_phase = phases[phase];
  }
  if (stride == 1) return any_phase;
  // A phase that no tap reaches is all zeros.
  for (Tensor& phase : phases) {
    if (!phase.defined()) phase = any_phase.new_zeros({}).expand(sizes_of(any_phase));
  }
  return stack(phases, 2 + d).flatten(1 + d, 2 + d).slice(1 + d, 0, size[d]);
}

// A transposed convolution with an output of spatial size `size`. It goes by phases if there are at most 8 of
// them, and otherwise by a matmul whose columns are then summed into the image (col2im).
Tensor convolve_transposed(const Tensor& x, const Tensor& weight, const SizeList& size, const WindowSteps& s,
                           int64_t groups) {
  bool use_phases = x.dtype() == DType::float32 && x.numel() > 0 && weight.numel() > 0;
  for (int64_t d = 0, phases = 1; d < size.size(); ++d) {
    phases *= std::min<int64_t>(s.stride[d], 16);
    // If the padding reached the kernel's span, a phase could crop more than the input has.
    use_phases = use_phases && phases <= 8 && (s.stride[d] == 1 || s.dilation[d] == 1) &&
                 s.padding[d] < s.span(d, size_of(weight, 2 + d).value()) && size[d].example_() > 0;
  }
  if (use_phases) return convolve_phases(x, weight, size, s, groups).movedim(-1, 1);
  const Tensor columns = matmul(split_weight_groups(weight, groups).flatten(2).mT(), split_groups(x, groups));
  const SizeList shape =
      SizeList{size_of(x, 0), size_of(weight, 1) * groups} + spatial_sizes(weight) + spatial_sizes(x);
  return fold(columns.view(shape), size, s.stride, s.padding, s.dilation);
}

void check_bias(const Tensor& bias, const Tensor& input, int64_t channels) {
  if (!bias.defined()) return;
  check_same_dtype(input, bias);
  check(bias.shape() == Shape{channels}, "the bias has shape {}, but there are {} output channels",
        bias.shape(), channels);
}

template <class Args>
cpu::Convolution convolution_plan(const Args& a) {
  return plan_convolution(a.input.shape(), a.weight.shape(), values(a.stride), values(a.padding),
                          values(a.dilation), a.groups.value());
}

// The ref of conv1d, conv2d and so on. Unlike `convolution`, they also take one image without a batch
// dimension.
template <class Args>
Tensor convolve(const Args& a, int64_t dims, const Tensor& input, const SizeList& padding,
                bool transposed = false, const SizeList& output_padding = {0}) {
  check_rank(input, dims + 1, dims + 2);
  const bool batched = input.dim() == dims + 2;
  const Tensor result = convolution(batched ? input : input.unsqueeze(0), a.weight, a.bias, a.stride, padding,
                                    a.dilation, transposed, output_padding, a.groups);
  return batched ? result : result.squeeze(0);
}

// For padding="valid" or "same". With "same", an odd total of padding puts the extra element at the end.
template <class Args>
Tensor convolve_with_padding_mode(const Args& a, int64_t dims) {
  if (a.padding == "valid") return convolve(a, dims, a.input, {0});
  check(a.padding == "same", "the padding must be 'valid' or 'same', not '{}'", a.padding);
  check_rank(a.weight, dims + 2, dims + 2, "the weight");
  const WindowSteps s(dims, values(a.stride), {0}, values(a.dilation));
  check(s.stride == Shape::filled(dims, 1), "padding 'same' needs a stride of 1, not {}", s.stride);
  SizeList each_side;
  Shape extra;
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t total = s.span(d, size_of(a.weight, 2 + d).value()) - 1;
    each_side.push_back(total / 2);
    extra = Shape{0, total % 2} + extra;
  }
  return convolve(a, dims, std::ranges::max(extra) > 0 ? constant_pad_nd(a.input, extra) : a.input,
                  each_side);
}

// Crops the spatial dimensions of `t` to those of `small`. With output padding, a transposed convolution's
// output may have room for more windows than its input has pixels.
Tensor crop_like(Tensor t, const Tensor& small) {
  for (int64_t d = 2; d < small.dim(); ++d) t = t.slice(d, 0, size_of(small, d));
  return t;
}

// The input gradient of a convolution is a transposed convolution, and the other way round.
template <class Args>
Tensor input_gradient(const Args& a, const Tensor& grad) {
  const WindowSteps s(a.input.dim() - 2, values(a.stride), values(a.padding), values(a.dilation));
  if (!a.transposed)
    return spread_windows(upcast_half(grad), conjugate(upcast_half(a.weight)), spatial_sizes(a.input),
                          s.stride, s.padding, s.dilation, a.groups.value());
  return crop_like(
      convolution(grad, conjugate(a.weight), Tensor(), s.stride, s.padding, s.dilation, false, {0}, a.groups),
      a.input);
}

template <class Args>
Tensor weight_gradient(const Args& a, const Tensor& grad) {
  const Tensor input = conjugate(a.input);
  return correlate(a.transposed ? input : grad, a.transposed ? grad : input, values(spatial_sizes(a.weight)),
                   values(a.stride), values(a.padding), values(a.dilation), a.groups.value());
}

Tensor bias_gradient(const Tensor& grad) { return sum(grad.movedim(1, -1), row_major_order(grad.dim() - 1)); }

// Checks the arguments of `correlate`, and describes the convolution that computes `small` from `large`.
cpu::Convolution correlation_plan(const op_correlate::Args& a) {
  check_rank(a.large, 3, kMaxRank);
  check_rank(a.small, a.large.dim(), a.large.dim(), "the gradient");
  check(a.groups > 0, "there must be a group");
  cpu::Convolution plan =
      plan_convolution(a.large.shape(), Shape{a.small.size(1), a.large.size(1) / a.groups} + a.kernel,
                       a.stride, a.padding, a.dilation, a.groups);
  bool fits = a.small.size(0) == plan.batch;
  for (int64_t d = 0; d < a.kernel.size(); ++d) {
    // `small` may cover fewer windows than `large` has room for. See crop_like().
    fits = fits && a.small.size(2 + d) <= plan.window.output[d];
    plan.window.output[d] = a.small.size(2 + d);
  }
  check(fits, "shape {} does not come from convolving shape {}", a.small.shape(), a.large.shape());
  return plan;
}

}  // namespace

cpu::Convolution plan_convolution(const Shape& input, const Shape& weight, const Shape& stride,
                                  const Shape& padding, const Shape& dilation, int64_t groups) {
  const int64_t dims = input.size() - 2;
  check(dims >= 1 && weight.size() == input.size() && groups > 0 && weight[0] % groups == 0 &&
            input[1] == checked_mul(weight[1], groups),
        "an input of shape {} does not match a weight of shape {} in {} groups", input, weight, groups);
  const WindowSteps s(dims, stride, padding, dilation);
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

// A transposed convolution with a given output size. `flops` leaves out the padding that the ref also
// multiplies.
TAPER_OP(spread_windows,
         "taper::spread_windows(Tensor self, Tensor weight, SymInt[] size, int[] stride, int[] padding, "
         "int[] dilation, int groups) -> Tensor"){
  .ref =
      [](const Args& a) {
        return convolve_transposed(a.self, a.weight, a.size,
                                   WindowSteps(a.size.size(), a.stride, a.padding, a.dilation), a.groups);
      },
  .flops =
      [](const Args& a) { return 2 * a.self.numel() * product(a.weight.shape().slice(1, a.weight.dim())); },
};

TAPER_OP(convolution,
         "aten::convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
         "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor"){
  .accepts =
      [](const Args& a) { return !a.transposed && fits_float32(a.input.dtype()) && a.weight.numel() > 0; },
  .meta =
      [](const Args& a) {
        const Shape shape = output_shape(convolution_plan(a));
        check_same_dtype(a.input, a.weight);
        check_bias(a.bias, a.input, shape[1]);
        return image_spec(shape, is_channels_last(a.weight) ? a.weight : a.input);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_convolution(c, out, a.input, convolution_plan(a),
                        pack_weight({a.weight}, Tensor(), a.groups.value(), 0), {a.bias});
      },
  .ref =
      [](const Args& a) {
        check_rank(a.input, 3, kMaxRank);
        check_rank(a.weight, a.input.dim(), a.input.dim(), "the weight");
        const int64_t dims = a.input.dim() - 2;
        const int64_t groups = a.groups.value();
        const WindowSteps s(dims, values(a.stride), values(a.padding), values(a.dilation));
        const Shape kernel = values(spatial_sizes(a.weight));
        const DType dtype = check_same_dtype(a.input, a.weight);
        SizeList size;
        Tensor result;
        if (a.transposed) {
          check(groups > 0 && a.input.size(1) == a.weight.size(0) && a.input.size(1) % groups == 0,
                "an input of shape {} does not match a transposed weight of shape {} in {} groups",
                a.input.shape(), a.weight.shape(), groups);
          const Shape extra = expand_int_list(values(a.output_padding), dims, "the output padding", 0);
          for (int64_t d = 0; d < dims; ++d) {
            check(extra[d] < std::max(s.stride[d], s.dilation[d]),
                  "the output padding {} must be less than the stride or the dilation", extra);
            size.push_back((size_of(a.input, 2 + d) - 1) * s.stride[d] - 2 * s.padding[d] +
                           s.span(d, kernel[d]) + extra[d]);
          }
          result = spread_windows(upcast_half(a.input), upcast_half(a.weight), size, s.stride, s.padding,
                                  s.dilation, groups);
          result = result.contiguous(memory_format_of(a.input));
        } else {
          convolution_plan(a);  // Checks the shapes.
          for (int64_t d = 0; d < dims; ++d) size.push_back(s.count(d, size_of(a.input, 2 + d), kernel[d]));
          // n: batch, g: group, o: output channel, c: input channel, p: output pixel, k: tap.
          result = einsum("gock,ngcpk->ngop", {split_weight_groups(upcast_half(a.weight), groups),
                                               grouped_windows(upcast_half(a.input), kernel, s, groups)});
          result = result.reshape(SizeList{size_of(a.input, 0), size_of(a.weight, 0)} + size).contiguous();
        }
        check_bias(a.bias, a.input, result.size(1));
        return scale_and_shift(result, Tensor(), broadcast_along(a.bias, 1, result.dim())).to(dtype);
      },
  .vjp = {{Arg::input, Arg::weight, [](const Args& a, const Back& b) { return input_gradient(a, b.grad); }},
          {Arg::weight, Arg::input, [](const Args& a, const Back& b) { return weight_gradient(a, b.grad); }},
          {Arg::bias, kNothing, [](const Args&, const Back& b) { return bias_gradient(b.grad); }}},
  .flops =
      [](const Args& a) {
        return 2 * a.input.size(0) * product(convolution_plan(a).window.output) * a.weight.numel();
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
  .tags = Tag::autocast_low, .ref = [](const Args& a) { return convolve_with_padding_mode(a, 1); }};
TAPER_OP(conv2d_padding,
         "aten::conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], str "
         "padding=\"valid\", SymInt[2] dilation=[1, 1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low, .ref = [](const Args& a) { return convolve_with_padding_mode(a, 2); }};
TAPER_OP(conv3d_padding,
         "aten::conv3d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], "
         "str padding=\"valid\", SymInt[3] dilation=[1, 1, 1], SymInt groups=1) -> Tensor"){
  .tags = Tag::autocast_low, .ref = [](const Args& a) { return convolve_with_padding_mode(a, 3); }};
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
  .tags = Tag::autocast_whole,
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
        // This call is here to check the shapes.
        plan_convolution((a.transposed ? a.grad_output : a.input).shape(), a.weight.shape(), values(a.stride),
                         values(a.padding), values(a.dilation), a.groups.value());
        return std::array{a.output_mask[0] != 0 ? input_gradient(a, a.grad_output) : Tensor(),
                          a.output_mask[1] != 0 ? weight_gradient(a, a.grad_output) : Tensor(),
                          a.output_mask[2] != 0 ? bias_gradient(a.grad_output) : Tensor()};
      },
};

// The weight gradient of a convolution. `large` is the convolution's input, and `small` its output's
// gradient. For a transposed convolution the two change roles.
TAPER_OP(correlate,
         "taper::correlate(Tensor small, Tensor large, int[] kernel, int[] stride, int[] padding, int[] "
         "dilation, int groups) -> Tensor"){
  .tags = Tag::widen_half,
  .accepts =
      [](const Args& a) {
        return a.small.dtype() == DType::float32 && a.small.numel() > 0 && a.large.numel() > 0;
      },
  .meta =
      [](const Args& a) {
        const cpu::Convolution plan = correlation_plan(a);
        return Spec{Shape{plan.out_channels, plan.in_channels / a.groups} + a.kernel,
                    check_same_dtype(a.small, a.large)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor small = as_dense(a.small, DType::float32, channels_last_order(out.dim()));
        fill_as_dense(c, out, DType::float32, channels_last_order(out.dim()), [&](const Tensor& result) {
          cpu::correlate(c, correlation_plan(a), pointer<float>(result), pointer<float>(small),
                         operand(a.large.movedim(1, -1)));
        });
      },
  .ref =
      [](const Args& a) {
        const cpu::Window w = correlation_plan(a).window;
        const Tensor patches =
            crop_like(windows(a.large, a.kernel, {a.kernel.size(), w.stride, w.padding, w.dilation}), a.small)
                .flatten(a.large.dim())
                .flatten(2, -2);
        const Size inputs = size_of(a.large, 1) / a.groups;
        return einsum("ngop,ngcpk->gock",
                      {split_groups(a.small, a.groups), patches.unflatten(1, {a.groups, inputs})})
            .reshape(SizeList{size_of(a.small, 1), inputs} + a.kernel);
      },
  .flops = [](const Args& a) { return 2 * a.small.numel() * a.large.size(1) / a.groups * product(a.kernel); },
};

// The weight with which an ordinary convolution computes a transposed one: input and output channels are
// swapped, and the taps reversed. The CPU kernel's result has its output channels innermost, which suits
// packing.
TAPER_OP(turn_kernel, "taper::turn_kernel(Tensor self, int groups) -> Tensor"){
  .tags = Tag::may_alias,
  .accepts =
      [](const Args& a) {
        return a.groups == 1 && a.self.dtype() == DType::float32 && a.self.dim() > 2 &&
               a.self.numel() > a.self.size(0) * a.self.size(1);
      },
  .meta =
      [](const Args& a) {
        const Shape shape = a.self.transpose(0, 1).shape();
        return Spec{shape, a.self.dtype(),
                    dense_strides(shape, row_major_order(shape.size()).slice(2, shape.size()) + Shape{1, 0})};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor in = as_dense(a.self, DType::float32);
        const int64_t pairs = in.size(0) * in.size(1);
        const int64_t taps = in.numel() / pairs;
        c.parallel_for(ceil_div(pairs, cpu::kSplat), taps * cpu::kSplat, [&](int64_t begin, int64_t end) {
          const int64_t first = begin * cpu::kSplat;
          // Transpose [channel pairs, taps]. The negative row stride reverses the taps.
          cpu::kernels().transpose(pointer<float>(out) + (taps - 1) * pairs + first, -pairs,
                                   pointer<float>(in) + first * taps, taps,
                                   std::min(end * cpu::kSplat, pairs) - first, taps);
        });
      },
  .ref =
      [](const Args& a) {
        check_rank(a.self, 3, kMaxRank);
        const Tensor swapped = a.self.unflatten(0, {a.groups, -1}).transpose(1, 2).flatten(0, 1);
        return product(values(spatial_sizes(a.self))) == 1
                   ? swapped
                   : swapped.flip(row_major_order(a.self.dim()).slice(2, a.self.dim()));
      },
};

}  // namespace taper::detail
