#include "ops/support/tuned_matmul.h"

#include <algorithm>
#include <array>
#include <optional>

#include "ops/fused/fused_program.h"

namespace taper::detail {
namespace {

// Views `t`, broadcast to `shape`, as float32 rows that run along dimension `dim`. It returns nothing if `t`
// does not lie so in memory.
std::optional<cpu::StridedOperand> view_as_rows(const Tensor& t, const Shape& shape, int64_t dim) {
  // The usual case is worth a short cut, as a small model's layer takes about a microsecond.
  if (t.dtype() == DType::float32 && dim == t.dim() - 1 && t.shape() == shape && t.is_contiguous())
    return cpu::StridedOperand(pointer(t), shape[dim]);
  Shape strides = broadcast_strides(t, shape);
  if (t.dtype() != DType::float32 || (strides[dim] != 1 && shape[dim] != 1)) return kNone;
  Shape rows = shape;
  rows.erase(dim);
  strides.erase(dim);
  const std::optional<int64_t> stride = cpu::even_stride(rows, strides);
  if (!stride) return kNone;
  return cpu::StridedOperand(pointer(t), *stride);
}

// Returns such a view, or else the rows of a copy, which it leaves in `copy`.
cpu::StridedOperand view_or_copy_rows(const Tensor& t, const Shape& shape, int64_t dim, Tensor& copy) {
  if (const auto view = view_as_rows(t, shape, dim)) return *view;
  // A single value is expanded to one row, which stands for all rows.
  const bool is_single = t.numel() == 1;
  const Shape copied = is_single ? Shape{shape[dim]} + Shape::filled(shape.size() - 1 - dim, 1) : shape;
  const Shape order = order_with_last(copied.size(), dim - (shape.size() - copied.size()));
  copy = allocate({copied, DType::float32, dense_strides(copied, order)});
  copy_into(Context(), copy, is_single ? t.squeeze() : t);
  return {pointer(copy), is_single ? 0 : shape[dim]};
}

}  // namespace

void check_epilogue(const FusedProgram& program, std::span<const Tensor> operands, const Shape& result) {
  cpu::check_program(program, std::ssize(operands) + 1);
  check(!program.has_reduction(), "an epilogue cannot reduce");
  for (const Tensor& t : operands) broadcast_strides(t, result);  // It throws if the shapes do not broadcast.
}

Tensor after_epilogue(const Tensor& result, const TensorList& operands, const FusedProgram& program) {
  TensorList inputs{result};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  return run_unfused(inputs, program);
}

void as_matrices(const Context& context, const Tensor& out, int64_t dim, const EpilogueArgs& epilogue,
                 FunctionRef<void(const cpu::ResultMatrix&)> run) {
  const Tensor bias = as_dense(epilogue.bias, DType::float32);
  std::array<Tensor, FusedProgram::kMaxInputs> copies;
  std::array<cpu::StridedOperand, FusedProgram::kMaxInputs> operands;
  const size_t count = epilogue.operands.size();
  for (size_t i = 0; i < count; ++i)
    operands[i] = view_or_copy_rows(epilogue.operands[i], out.shape(), dim, copies[i]);
  const cpu::Evaluator evaluator(epilogue.program);
  cpu::Epilogue prepared(pointer<float>(bias), epilogue.program, evaluator, std::span(operands).first(count));
  prepared.quantized = epilogue.quantized;
  if (epilogue.rounds_result) prepared.rounded = {cpu::as_words(pointer(out)), out.shape()[dim] / 2};

  // Quantized and rounded results go to the epilogue's own output, so the matrix of floats is never written.
  if (epilogue.rounds_result || (epilogue.quantized && epilogue.quantized->out))
    return run({pointer<float>(out), 0, prepared});
  if (const auto view = view_as_rows(out, out.shape(), dim))
    return run({pointer<float>(out), view->stride, prepared});
  fill_as_dense(context, out, DType::float32, order_with_last(out.dim(), dim),
                [&](const Tensor& result) { run({pointer<float>(result), out.shape()[dim], prepared}); });
}

cpu::Operand channels_innermost(const Tensor& input) {
  cpu::Operand image = operand(input);
  std::rotate(image.strides.begin() + 1, image.strides.begin() + 2, image.strides.end());
  return image;
}

Shape joined_shape(const TensorList& weights) {
  check(!weights.empty() && weights[0].dim() > 0, "there is no weight");
  Shape shape = weights[0].shape();
  int64_t outputs = 0;
  for (const Tensor& weight : weights) {
    shape[0] = weight.size(0);
    check(weight.shape() == shape, "weights of shapes {} and {} cannot be joined", weights[0].shape(),
          weight.shape());
    outputs += shape[0];
  }
  shape[0] = outputs;
  return shape;
}

cpu::PackedWeight as_packed_weight(const Tensor& packed, cpu::NumberFormat format) {
  const Shape& shape = packed.shape();
  return {.data = cpu::as_words(pointer(packed)), .layout = {format, shape[3]}, .depth = shape[2]};
}

cpu::PackedWeight as_float_weight(const Tensor& packed, int64_t depth) {
  cpu::PackedWeight weight = as_packed_weight(packed);
  weight.layout.header_words = weight.depth - depth;
  weight.depth = depth;
  return weight;
}

bool is_balanced(const Tensor& packed, const Shape& weight) {
  return packed.dim() == 4 && weight.size() >= 2 &&
         packed.size(2) == product(weight.slice(1, weight.size())) + cpu::kBalancedPanelRows;
}

Tensor unpacked(const Tensor& packed, const Shape& weight) {
  const int64_t outputs_in_group = weight[0] / std::max<int64_t>(packed.size(0), 1);
  const Tensor values = is_balanced(packed, weight) ? packed.slice(2, cpu::kBalancedPanelRows) *
                                                          packed.narrow(2, cpu::kColumnScales, 1)
                                                    : packed;
  // [groups, outputs, depth], without the columns that pad the last panel.
  const Tensor filters = values.mT().flatten(1, 2).slice(1, 0, outputs_in_group);
  const Shape channels_last = Shape{weight[0]} + weight.slice(2, weight.size()) + Shape{weight[1]};
  return filters.reshape(channels_last).movedim(-1, 1);
}

void run_linear(const Context& context, const Tensor& out, const Tensor& input,
                const cpu::RightMatrix& weight, const EpilogueArgs& epilogue) {
  const int64_t n = out.shape().back();
  Tensor copy;
  const cpu::StridedOperand rows = view_or_copy_rows(input, input.shape(), input.dim() - 1, copy);
  as_matrices(context, out, out.dim() - 1, epilogue, [&](const cpu::ResultMatrix& result) {
    cpu::gemm(
        context, {out.numel() / n, n, input.shape().back()},
        cpu::GemmOperands{
          {cpu::as_words(rows.data), rows.stride}, weight, result.data, result.stride, &result.epilogue});
  });
}

void run_convolution(const Context& context, const Tensor& out, const Tensor& input,
                     const cpu::Convolution& convolution, const Tensor& packed,
                     const EpilogueArgs& epilogue) {
  // pack_weight puts all the groups of a depthwise weight in one matrix.
  const bool is_depthwise = packed.shape()[0] != convolution.groups;
  const cpu::PackedWeight weight = as_float_weight(
      packed, product(convolution.window.kernel) * convolution.in_channels / convolution.groups);
  as_matrices(context, out, 1, epilogue, [&](const cpu::ResultMatrix& result) {
    if (is_depthwise)
      cpu::convolve_depthwise(context, convolution, result, channels_innermost(input), weight);
    else
      cpu::convolve(context, convolution, result, channels_innermost(input), weight);
  });
}

}  // namespace taper::detail
