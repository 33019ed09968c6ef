// The linear layers and convolutions that the optimizer makes. Each has an epilogue: a fused program whose
// first input is the result with its bias, and whose other inputs are `operands`. Most read a weight that
// pack_weight has rearranged for the CPU's kernels.
#include "ops/fused/fused_program.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"
#include "ops/support/words.h"

namespace taper::detail {
namespace {

// Returns the shape that a weight of [outputs, inputs, kernel...] has when packed. It is [groups, panels,
// taps * inputs, width], where a panel holds `width` outputs and a tap is one position in the kernel. A
// depthwise weight counts as one group. If `side` is not 0, the taps are those of Winograd's transform for
// tiles of side x side results. Each panel of a `balanced` weight has the paired kernel's header too.
Shape packed_shape(const Shape& weight, int64_t groups, int64_t side = 0, bool balanced = false) {
  check(weight.size() >= 2 && groups > 0 && weight[0] % groups == 0,
        "a weight of shape {} cannot be packed in {} groups", weight, groups);
  check(
      side == 0 || ((side == 2 || side == 4) && groups == 1 && weight.slice(2, weight.size()) == Shape{3, 3}),
      "a weight of shape {} in {} groups has no Winograd form of side {}", weight, groups, side);
  check(
      !balanced || (side == 0 && !cpu::is_depthwise(weight, groups) && cpu::kernels().paired_micro_kernel()),
      "a weight of shape {} cannot be balanced on this CPU", weight);
  if (cpu::is_depthwise(weight, groups)) groups = 1;
  const cpu::PanelLayout layout =
      cpu::weight_layout(cpu::NumberFormat::float32, weight[0] / groups, balanced);
  const int64_t depth =
      side == 0 ? product(weight.slice(1, weight.size())) : (side + 2) * (side + 2) * weight[1];
  return {groups, ceil_div(weight[0] / groups, layout.width), layout.header_words + depth, layout.width};
}

// Returns the floats that pack_weight packs.
Tensor scaled_floats(const Tensor& weight, const Tensor& scale, bool uneven = false) {
  if (weight.dtype() == DType::uint8 && scale.defined())
    return dequantize_int4(weight, scale, DType::float32, uneven);
  check(weight.dtype() != DType::uint8, "4-bit weights need their scales");
  return scale.defined() ? weight * broadcast_along(scale, 0, weight.dim()) : weight;
}

// Returns the stride between the values of one filter, taken with its channels innermost, if they are evenly
// spaced.
std::optional<int64_t> filter_stride(const Tensor& weight) {
  const Tensor filter = weight.movedim(1, -1)[0];
  return cpu::even_stride(filter.shape(), filter.strides());
}

// Returns the end of what it has written.
float* pack_groups(const Context& c, float* out, const Tensor& source, int64_t groups,
                   bool balanced = false) {
  const bool usable = source.dtype() == DType::float32 && filter_stride(source);
  const Tensor weight = usable ? source : as_dense(source, DType::float32, channels_last_order(source.dim()));
  const int64_t n = weight.size(0) / groups;
  const int64_t k = weight.numel() / weight.size(0);
  const int64_t row = weight.stride(0);
  for (int64_t group = 0; group < groups; ++group) {
    const cpu::StridedMatrix matrix{cpu::as_words(pointer(weight)) + group * n * row, *filter_stride(weight),
                                    row};
    const cpu::PackedWeight packed = cpu::pack_weight(c, cpu::as_words(out), matrix, k, n, balanced);
    out += ceil_div(n, packed.layout.width) * packed.panel_words();
  }
  return out;
}

void check_weight(const Tensor& packed, const Tensor& bias, const Shape& weight, int64_t groups,
                  int64_t side = 0, bool balanced = false) {
  check(packed.dtype() == DType::float32 && packed.is_contiguous() &&
            packed.shape() == packed_shape(weight, groups, side, balanced),
        "the packed weight is not what pack_weight gives for shape {}", weight);
  check(!bias.defined() || bias.shape() == Shape{weight[0]}, "the bias must have {} elements", weight[0]);
}

template <class Args>
Spec matmul_spec(const Args& a, const Shape& shape, const Shape& order) {
  check(fits_float32(a.input.dtype()), "expected float32 or a 16-bit float, not {}", a.input.dtype());
  check_epilogue(a.epilogue, a.operands, shape);
  return {shape, a.input.dtype(), dense_strides(shape, order)};
}

// The result is channels-last, whatever the input is.
template <class Args>
Spec convolution_spec(const Args& a, const cpu::Convolution& convolution) {
  return matmul_spec(a, output_shape(convolution), channels_last_order(a.input.dim()));
}

template <class Args>
Tensor with_epilogue(const Args& a, const Tensor& result) {
  return after_epilogue(result, a.operands, a.epilogue).to(a.input.dtype());
}

template <class Args>
cpu::Convolution packed_plan(const Args& a) {
  return plan_convolution(a.input.shape(), a.weight_shape, a.conv);
}

// A back end that packs its weights has no kernel for a plain one, and runs the ref.
bool reads_unpacked_weights() { return !backend_of(dispatch_state().device).capabilities.packs_weights; }

template <class Args>
void check_plain_weight(const Args& a) {
  check_same_dtype(a.input, a.weight);
  check(!a.bias.defined() || a.bias.shape() == Shape{a.weight.size(0)}, "the bias must have {} elements",
        a.weight.size(0));
}

cpu::Convolution fused_plan(const op_fused_convolution::Args& a) {
  return plan_convolution(a.input.shape(), a.weight.shape(), a.conv);
}

cpu::Convolution winograd_plan(const op_winograd_convolution::Args& a) {
  return plan_convolution(a.input.shape(), a.weight.shape(), {1}, a.padding, {1}, 1);
}

// Computes the pixels that Winograd's method has rejected as too inexact, by the direct method. It reads the
// original weight in place if the values of each filter are evenly spaced, with the channels either innermost
// or outermost.
void convolve_directly(const Context& c, const op_winograd_convolution::Args& a,
                       const cpu::ResultMatrix& result, const cpu::Image& image,
                       std::span<const int64_t> pixels) {
  const std::optional<int64_t> by_channels =
      a.weight.dtype() == DType::float32 ? filter_stride(a.weight) : kNone;
  const Tensor weight = by_channels ? a.weight : as_dense(a.weight, DType::float32);
  const Tensor scales =
      a.scale.defined() ? as_dense(a.scale.expand({weight.size(0)}), DType::float32) : Tensor();
  const cpu::StridedMatrix matrix{cpu::as_words(pointer(weight)), by_channels.value_or(1), weight.stride(0)};
  cpu::convolve_at(c, winograd_plan(a), result, image, {matrix, !by_channels, pointer<float>(scales)},
                   pixels);
}

cpu::Convolution depthwise_plan(const op_expanded_depthwise::Args& a) {
  check_rank(a.input, 3, 5);
  Shape expanded = a.input.shape();
  expanded[1] = a.conv.groups;
  return plan_convolution(expanded, a.weight_shape, a.conv);
}

// Returns the shape of the 1 x 1 convolution's weight.
Shape expansion_shape(const op_expanded_depthwise::Args& a) {
  return Shape{a.conv.groups, a.input.size(1)} + Shape::filled(a.input.dim() - 2, 1);
}

void check_expansion(const op_expanded_depthwise::Args& a) {
  const Shape weight = expansion_shape(a);
  if (!a.round_input) {
    check(!a.expansion_scales.defined(), "only a bfloat16 expansion has scales");
    return check_weight(a.expansion_packed, a.expansion_bias, weight, 1, 0,
                        is_balanced(a.expansion_packed, weight));
  }
  check(cpu::kernels().default_micro_kernel(cpu::NumberFormat::bfloat16) != nullptr,
        "this CPU cannot multiply in bfloat16");
  check_packed_words(a.expansion_packed, weight, DType::bfloat16, 1);
  check_per_channel(a.expansion_bias, DType::float32, weight[0]);
  check_per_channel(a.expansion_scales, DType::float32, weight[0]);
}

cpu::PackedWeight expansion_weight(const op_expanded_depthwise::Args& a) {
  if (!a.round_input) return as_float_weight(a.expansion_packed, a.input.size(1));
  cpu::PackedWeight weight = as_packed_weight(a.expansion_packed, cpu::NumberFormat::bfloat16);
  weight.column_scales = pointer<float>(a.expansion_scales);
  return weight;
}

Tensor unfused_expansion(const op_expanded_depthwise::Args& a) {
  const ConvParams plain{.stride = {1}, .padding = {0}, .dilation = {1}};
  if (!a.round_input) {
    return packed_convolution(a.input, a.expansion_packed, expansion_shape(a), a.expansion_bias, {},
                              a.expansion_epilogue, plain);
  }
  return low_precision_matmul(a.input, a.expansion_packed, expansion_shape(a), a.expansion_bias, {},
                              a.expansion_epilogue, plain, a.expansion_scales, DType::bfloat16, Tensor(),
                              true);
}

int64_t flops_of(const cpu::Convolution& c, const Shape& weight) {
  return 2 * c.batch * product(c.window.output) * product(weight);
}

}  // namespace

// Concatenates the weights along their first dimension, multiplies each output channel by its `scale`, and
// packs the result as float32. A uint8 weight, its scale and `uneven` are the arguments of dequantize_int4. A
// `balanced` weight is for the paired kernel.

TAPER_OP(pack_weight,
         "taper::pack_weight(Tensor[] weights, Tensor? scale=None, int groups=1, int side=0, "
         "bool balanced=False, bool uneven=False) -> Tensor"){
  .meta =
      [](const Args& a) {
        Shape shape = joined_shape(a.weights);
        if (a.weights[0].dtype() == DType::uint8) shape[1] *= 2;
        return Spec{packed_shape(shape, a.groups, a.side, a.balanced), DType::float32};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t width = out.size(3);
        const auto fills_panels = [&](const Tensor& w) {
          return w.size(0) % cpu::kernels().max_panel_width == 0 && w.numel() > 0 &&
                 w.dtype() != DType::uint8;
        };
        if (!a.scale.defined() && a.groups == 1 && a.side == 0 &&
            std::ranges::all_of(a.weights, fills_panels)) {
          auto* next = pointer<float>(out);
          for (const Tensor& weight : a.weights) next = pack_groups(c, next, weight, 1, a.balanced);
          return;
        }
        const Tensor weight =
            scaled_floats(a.weights.size() == 1 ? a.weights[0] : cat(a.weights), a.scale, a.uneven);
        if (a.side == 0) {
          pack_groups(c, pointer<float>(out), weight, out.size(0), a.balanced);
          return;
        }
        const Scratch<float> plain(out.size(1) * 9 * weight.size(1) * width);
        pack_groups(c, plain.data(), weight, 1);
        const cpu::PackedWeight taps =
            cpu::packed_weight(plain.data(), cpu::NumberFormat::float32, 9 * weight.size(1), weight.size(0));
        cpu::transform_weight(c, pointer<float>(out), taps, weight.size(0), a.side);
      },
  .vjp = {Arg::weights | Arg::scale, kNothing,
          [](const Args& a, const Back& b) {
            check(a.weights.size() == 1 && !a.scale.defined() && a.side == 0 && !a.balanced,
                  "only the packing of one plain weight has a gradient");
            return std::array{unpacked(b.grad, a.weights[0].shape()), Tensor()};
          }},
};

TAPER_OP(packed_linear,
         "taper::packed_linear(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias=None, Tensor[]"
         " operands=[], FusedProgram epilogue={}) -> Tensor"){
  .tags = Tag::writes_strided,
  .meta =
      [](const Args& a) {
        check(a.weight_shape.size() == 2 && a.input.size(-1) == a.weight_shape[1],
              "an input of shape {} does not match a weight of shape {}", a.input.shape(), a.weight_shape);
        check_weight(a.packed, a.bias, a.weight_shape, 1, 0, is_balanced(a.packed, a.weight_shape));
        Shape shape = a.input.shape();
        shape.back() = a.weight_shape[0];
        return matmul_spec(a, shape, row_major_order(shape.size()));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_linear(c, out, a.input, as_float_weight(a.packed, a.weight_shape[1]),
                   {a.bias, a.operands, a.epilogue});
      },
  .ref =
      [](const Args& a) {
        return with_epilogue(
            a, linear(upcast_half(a.input), unpacked(a.packed, a.weight_shape), upcast_half(a.bias)));
      },
  .flops = [](const Args& a) { return 2 * a.input.numel() * a.weight_shape[0]; },
};

TAPER_OP(packed_convolution,
         "taper::packed_convolution(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias=None, "
         "Tensor[] operands=[], FusedProgram epilogue={}, ConvParams conv) -> Tensor"){
  .tags = Tag::writes_strided,
  .meta =
      [](const Args& a) {
        check_weight(a.packed, a.bias, a.weight_shape, a.conv.groups, 0,
                     is_balanced(a.packed, a.weight_shape));
        return convolution_spec(a, packed_plan(a));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_convolution(c, out, a.input, packed_plan(a), a.packed, {a.bias, a.operands, a.epilogue});
      },
  .ref =
      [](const Args& a) {
        return with_epilogue(a, unfused_convolution(upcast_half(a.input), unpacked(a.packed, a.weight_shape),
                                                    upcast_half(a.bias), a.conv));
      },
  .flops = [](const Args& a) { return flops_of(packed_plan(a), a.weight_shape); },
};

// These two take the places of those above on a GPU, whose kernels read a weight as it lies.

TAPER_OP(fused_linear,
         "taper::fused_linear(Tensor input, Tensor weight, Tensor? bias=None, Tensor[] operands=[], "
         "FusedProgram epilogue={}) -> Tensor"){
  .tags = Tag::writes_strided,
  .accepts = [](const Args& a) { return a.meta || reads_unpacked_weights(); },
  .meta =
      [](const Args& a) {
        check(a.weight.dim() == 2 && a.input.size(-1) == a.weight.size(1),
              "an input of shape {} does not match a weight of shape {}", a.input.shape(), a.weight.shape());
        check_plain_weight(a);
        Shape shape = a.input.shape();
        shape.back() = a.weight.size(0);
        return matmul_spec(a, shape, row_major_order(shape.size()));
      },
  .ref =
      [](const Args& a) {
        return with_epilogue(a, linear(upcast_half(a.input), upcast_half(a.weight), upcast_half(a.bias)));
      },
  .flops = [](const Args& a) { return 2 * a.input.numel() * a.weight.size(0); },
};

TAPER_OP(fused_convolution,
         "taper::fused_convolution(Tensor input, Tensor weight, Tensor? bias=None, Tensor[] operands=[], "
         "FusedProgram epilogue={}, ConvParams conv) -> Tensor"){
  .tags = Tag::writes_strided,
  .accepts = [](const Args& a) { return a.meta || reads_unpacked_weights(); },
  .meta =
      [](const Args& a) {
        const cpu::Convolution plan = fused_plan(a);
        check_plain_weight(a);
        return convolution_spec(a, plan);
      },
  .ref =
      [](const Args& a) {
        return with_epilogue(
            a, unfused_convolution(upcast_half(a.input), upcast_half(a.weight), upcast_half(a.bias), a.conv));
      },
  .flops = [](const Args& a) { return flops_of(fused_plan(a), a.weight.shape()); },
};

// A 3 x 3 convolution by Winograd's method, in tiles of side x side results. `weight` and `scale` are what
// `packed` was made from. They are read only for the results that would be too inexact, which are computed
// directly.

TAPER_OP(winograd_convolution,
         "taper::winograd_convolution(Tensor input, Tensor packed, Tensor weight, Tensor? bias=None, "
         "Tensor[] operands=[], FusedProgram epilogue={}, Tensor? scale, int[] padding, int side) -> Tensor"){
  .tags = Tag::writes_strided,
  .meta =
      [](const Args& a) {
        check(a.side != 0, "the side must be 2 or 4");
        check_weight(a.packed, a.bias, a.weight.shape(), 1, a.side);
        return convolution_spec(a, winograd_plan(a));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const cpu::Convolution plan = winograd_plan(a);
        const cpu::Image image(c, plan, channels_innermost(a.input), {0, 0});
        as_matrices(c, out, 1, {a.bias, a.operands, a.epilogue}, [&](const cpu::ResultMatrix& result) {
          const std::vector<int64_t> rejected =
              cpu::convolve_winograd(c, plan, result, image, as_packed_weight(a.packed), a.side);
          if (!rejected.empty()) convolve_directly(c, a, result, image, rejected);
        });
      },
  .ref =
      [](const Args& a) {
        return with_epilogue(a, conv2d(upcast_half(a.input), scaled_floats(upcast_half(a.weight), a.scale),
                                       upcast_half(a.bias), {1}, a.padding));
      },
  .flops = [](const Args& a) { return flops_of(winograd_plan(a), a.weight.shape()); },
};

// The first two layers of an inverted residual block: a 1 x 1 convolution that expands the input to
// `conv.groups` channels, and a depthwise convolution of that. The expanded tensor never reaches memory as a
// whole. With `round_input`, the expansion multiplies in bfloat16, as a low_precision_matmul does, and may
// have a scale for each channel.

TAPER_OP(expanded_depthwise,
         "taper::expanded_depthwise(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias=None, "
         "Tensor[] operands=[], FusedProgram epilogue={}, ConvParams conv, Tensor expansion_packed, Tensor?"
         " expansion_bias, FusedProgram expansion_epilogue, bool round_input=False, Tensor? "
         "expansion_scales=None) -> Tensor"){
  .tags = Tag::writes_strided,
  .meta =
      [](const Args& a) {
        const cpu::Convolution plan = depthwise_plan(a);
        check(cpu::is_depthwise(a.weight_shape, a.conv.groups), "a weight of shape {} is not depthwise",
              a.weight_shape);
        check_weight(a.packed, a.bias, a.weight_shape, a.conv.groups);
        check_expansion(a);
        check(a.expansion_packed.size(3) == a.packed.size(3),
              "the two weights have panels of different widths");
        check_epilogue(a.expansion_epilogue, {}, {});
        return convolution_spec(a, plan);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor bias = as_dense(a.expansion_bias, DType::float32);
        const cpu::Evaluator evaluator(a.expansion_epilogue);
        const cpu::Epilogue epilogue(pointer<float>(bias), a.expansion_epilogue, evaluator, {});
        const cpu::Expansion expansion{expansion_weight(a), epilogue};
        const Tensor input = a.round_input ? pad_to_words(c, a.input, 1, 1, DType::bfloat16) : a.input;
        const cpu::Operand image = a.round_input ? image_of_words(input) : channels_innermost(input);
        as_matrices(c, out, 1, {a.bias, a.operands, a.epilogue}, [&](const cpu::ResultMatrix& result) {
          cpu::convolve_depthwise(c, depthwise_plan(a), result, image, as_packed_weight(a.packed),
                                  &expansion);
        });
      },
  .ref =
      [](const Args& a) {
        return packed_convolution(unfused_expansion(a), a.packed, a.weight_shape, a.bias, a.operands,
                                  a.epilogue, a.conv);
      },
  .flops =
      [](const Args& a) {
        return 2 * a.input.numel() * a.conv.groups + flops_of(depthwise_plan(a), a.weight_shape);
      },
};

}  // namespace taper::detail
