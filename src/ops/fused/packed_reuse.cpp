// Other uses of a linear layer's packed weight, which spare a second copy of it: the gradient of the layer's
// input, and an embedding that is tied to the layer. `packed` comes from pack_weight if the weight's dtype is
// float32, and otherwise from pack_words.
#include <cstring>

#include "backends/cpu/kernels/matmul/transposed_matmul.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"
#include "ops/support/words.h"

namespace taper::detail {
namespace {

// `shape` is that of the tensor that was packed.
void check_packed_matrix(const Tensor& packed, const Shape& shape, DType dtype) {
  check(fits_float32(dtype) || is_byte(dtype), "{} cannot be packed", dtype);
  check(shape.size() == 2 && shape[1] % values_per_word(dtype) == 0,
        "expected a matrix whose rows fill their words, not the shape {}", shape);
  if (dtype != DType::float32 || !is_balanced(packed, shape))
    return check_packed_words(packed, shape, dtype, 1);
  const int64_t width = cpu::kernels().max_panel_width;
  check(packed.dtype() == DType::float32 && packed.is_contiguous() && shape[1] > 0 &&
            packed.shape() == Shape{1, ceil_div(shape[0], width), packed.size(2), width},
        "the packed weight is not what pack_weight gives for shape {}", shape);
}

cpu::PackedWeight packed_matrix(const Tensor& packed, const Shape& shape, DType dtype) {
  return dtype == DType::float32 ? as_float_weight(packed, shape[1])
                                 : as_packed_weight(packed, weight_format(dtype));
}

}  // namespace

// Computes input @ weight, where a linear layer computes input @ weight.T. The other arguments are those of
// low_precision_matmul.

TAPER_OP(
        transposed_packed_linear,
        "taper::transposed_packed_linear(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias=None, "
        "Tensor[] operands=[], FusedProgram epilogue={}, Tensor? scales=None, ScalarType weight_dtype, "
        "Tensor? group_scales=None, bool uneven=False) -> Tensor"){
  .tags = Tag::writes_strided | Tag::no_gradient,
  .meta =
      [](const Args& a) {
        const Shape& weight = a.weight_shape;
        check(weight.size() == 2 && a.input.dim() > 0 && a.input.size(-1) == weight[0],
              "an input of shape {} does not match the transpose of a weight of shape {}", a.input.shape(),
              weight);
        check(fits_float32(a.input.dtype()), "expected float32 or a 16-bit float, not {}", a.input.dtype());
        check_packed_matrix(a.packed, stored_shape(weight, a.weight_dtype), a.weight_dtype);
        if (a.weight_dtype == DType::uint8) {
          check(weight[1] % kInt4Group == 0, "a 4-bit weight needs groups of {} inputs", kInt4Group);
          check_packed_words(a.group_scales, group_scales_shape(weight), DType::bfloat16, 1);
        }
        check(!a.scales.defined() || itemsize(a.weight_dtype) == 2 || a.weight_dtype == DType::int8,
              "a weight of {} has no scale for each output", a.weight_dtype);
        check_per_channel(a.scales, DType::float32, weight[0]);
        check_per_channel(a.bias, DType::float32, weight[1]);
        Shape shape = a.input.shape();
        shape.back() = weight[1];
        check_epilogue(a.epilogue, a.operands, shape);
        return Spec{shape, a.input.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t outputs = a.weight_shape[0];
        const bool in_bfloat16 = a.input.dtype() == DType::bfloat16 && a.weight_dtype == DType::bfloat16 &&
                                 !a.scales.defined() && outputs % 2 == 0 &&
                                 cpu::kernels().default_micro_kernel(cpu::NumberFormat::bfloat16);
        const DType dtype = in_bfloat16 ? DType::bfloat16 : DType::float32;
        const Tensor input = pad_to_words(c, a.input, a.input.dim() - 1, 1, dtype);
        cpu::TransposedMatmul matmul{
          .rows = input.numel() / outputs,
          .outputs = outputs,
          .inputs = a.weight_shape[1],
          .a = {cpu::as_words(pointer(input)), outputs / values_per_word(dtype), weight_format(dtype)},
          .weight = packed_matrix(a.packed, a.weight_shape, a.weight_dtype),
          .levels = int4_levels(a.uneven)};
        matmul.weight.column_scales = pointer<float>(a.scales);
        if (a.weight_dtype == DType::uint8)
          matmul.weight.group_scales = cpu::as_words(pointer(a.group_scales));
        as_matrices(c, out, out.dim() - 1, {a.bias, a.operands, a.epilogue},
                    [&](const cpu::ResultMatrix& result) { cpu::multiply_transposed(c, matmul, result); });
      },
  .ref =
      [](const Args& a) {
        const Tensor weight =
            unpack_weight(a.packed, a.weight_shape, a.weight_dtype, a.group_scales, a.uneven);
        const Tensor result =
            linear(upcast_half(a.input), scale_and_shift(weight.t(), a.scales, Tensor()), a.bias);
        return after_epilogue(result, a.operands, a.epilogue).to(a.input.dtype());
      },
  .flops = [](const Args& a) { return 2 * a.input.numel() * a.weight_shape[1]; },
};

// Returns the rows that `index` names, of the matrix of that shape and dtype that was packed.

TAPER_OP(select_packed_rows,
         "taper::select_packed_rows(Tensor packed, int[] shape, ScalarType dtype, Tensor index) -> Tensor"){
  .tags = Tag::picks | Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check_packed_matrix(a.packed, a.shape, a.dtype);
        check(a.index.dtype() == DType::int64 || a.index.dtype() == DType::int32,
              "the index must be int64 or int32, not {}", a.index.dtype());
        check_rank(a.index, 0, 1, "the index");
        return Spec{{a.index.numel(), a.shape[1]}, a.dtype};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const cpu::PackedWeight weight = packed_matrix(a.packed, a.shape, a.dtype);
        const int64_t width = weight.layout.width;
        const Tensor index = as_dense(a.index, DType::int64);
        c.parallel_for(index.numel(), 16 * weight.depth, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            const int64_t row = pointer<int64_t>(index)[i];
            check_index(row >= 0 && row < a.shape[0], "index {} is out of range for dimension 0 of size {}",
                        row, a.shape[0]);
            const auto* const column =
                reinterpret_cast<const float*>(weight.panel(row / width)) + row % width;
            auto* const to = reinterpret_cast<float*>(pointer(out)) + i * weight.depth;
            for (int64_t k = 0; k < weight.depth; ++k)
              std::memcpy(to + k, column + (weight.layout.header_words + k) * width, sizeof(float));
            if (weight.layout.is_plain()) continue;
            for (int64_t k = 0; k < weight.depth; ++k) to[k] *= column[cpu::kColumnScales * width];
          }
        });
      },
  .ref = [](const Args& a) { return index_select(unpack_words(a.packed, a.shape, a.dtype), 0, a.index); },
};

}  // namespace taper::detail
