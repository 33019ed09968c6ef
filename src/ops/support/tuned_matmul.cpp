#include "ops/support/tuned_matmul.h"

#include "ops/fused/fused_program.h"

namespace taper::detail {
namespace {

// `t`, broadcast to `shape`, as float32 rows that run along dimension `dim`, if it lies so in memory.
std::optional<cpu::StridedOperand> as_rows(const Tensor& t, const Shape& shape, int64_t dim) {
  // The usual case is worth a short cut, as a small model's layer takes about a microsecond.
  if (t.dtype() == DType::float32 && dim == t.dim() - 1 && t.shape() == shape && t.is_contiguous())
    return cpu::StridedOperand(pointer(t), shape[dim]);
  Shape strides = broadcast_strides(t, shape);
  if (t.dtype() != DType::float32 || (strides[dim] != 1 && shape[dim] != 1)) return kNone;
  Shape rows = shape;
  rows.erase(dim);
  strides.erase(dim);
  const std::optional<int64_t> stride = cpu::even_stride(rows, strides);
  return stride ? std::optional(cpu::StridedOperand(pointer(t), *stride)) : kNone;
}

// The same, from a copy in `held` where need be.
cpu::StridedOperand rows_of(const Tensor& t, const Shape& shape, int64_t dim, Tensor& held) {
  if (const auto place = as_rows(t, shape, dim)) return *place;
  const Shape needed = t.numel() == 1 ? Shape{shape[dim]} + Shape::filled(shape.size() - 1 - dim, 1) : shape;
  const Shape order = order_with_last(needed.size(), dim - (shape.size() - needed.size()));
  held = allocate({needed, DType::float32, dense_strides(needed, order)});
  copy_into(Context(), held, t.numel() == 1 ? t.squeeze() : t);
  return {pointer(held), t.numel() == 1 ? 0 : shape[dim]};
}

}  // namespace

Shape joined_shape(const TensorList& weights) {
  check(!weights.empty() && weights[0].dim() > 0, "there is no weight");
  Shape shape = weights[0].shape();
  int64_t outputs = 0;
  for (const Tensor& weight : weights) {
    outputs += shape[0] = weight.size(0);
    check(weight.shape() == shape, "weights of shapes {} and {} cannot be joined", weights[0].shape(),
          weight.shape());
  }
  shape[0] = outputs;
  return shape;
}

Tensor unpacked(const Tensor& packed, const Shape& weight) {
  const Tensor rows = packed.mT().flatten(1, 2).slice(1, 0, weight[0] / std::max<int64_t>(packed.size(0), 1));
  return rows.reshape(Shape{weight[0]} + weight.slice(2, weight.size()) + Shape{weight[1]}).movedim(-1, 1);
}

void check_epilogue(const FusedProgram& program, std::span<const Tensor> operands, const Shape& result) {
  cpu::check_program(program, std::ssize(operands) + 1);
  check(!program.has_reduction(), "an epilogue cannot reduce");
  for (const Tensor& t : operands) broadcast_strides(t, result);
}

Tensor after_epilogue(const Tensor& product, const TensorList& operands, const FusedProgram& program) {
  TensorList values{product};
  values.insert(values.end(), operands.begin(), operands.end());
  return run_unfused(values, program);
}

void as_matrices(const Context& c, const Tensor& out, int64_t dim, const Sequel& sequel,
                 FunctionRef<void(const cpu::Pixels&)> run) {
  const Tensor bias = dense(sequel.bias, DType::float32);
  std::array<Tensor, FusedProgram::kMaxInputs> held;
  std::array<cpu::StridedOperand, FusedProgram::kMaxInputs> places;
  const size_t count = sequel.operands.size();
  for (size_t i = 0; i < count; ++i) places[i] = rows_of(sequel.operands[i], out.shape(), dim, held[i]);
  const cpu::Evaluator evaluator(sequel.program);
  cpu::Epilogue epilogue(pointer<float>(bias), sequel.program, evaluator, std::span(places).first(count));
  epilogue.integers = sequel.integers;
  if (sequel.integers && sequel.integers->out) return run({pointer<float>(out), 0, epilogue});
  if (const auto place = as_rows(out, out.shape(), dim))
    return run({pointer<float>(out), place->stride, epilogue});
  write_as(c, out, DType::float32, order_with_last(out.dim(), dim),
           [&](const Tensor& result) { run({pointer<float>(result), out.shape()[dim], epilogue}); });
}

cpu::Operand channels_innermost(const Tensor& input) {
  cpu::Operand image = operand(input);
  std::rotate(image.strides.begin() + 1, image.strides.begin() + 2, image.strides.end());
  return image;
}

void run_linear(const Context& context, const Tensor& out, const Tensor& input,
                const cpu::RightMatrix& weight, const Sequel& sequel) {
  const int64_t n = out.shape().back();
  Tensor held;
  const cpu::StridedOperand x = rows_of(input, input.shape(), input.dim() - 1, held);
  as_matrices(context, out, out.dim() - 1, sequel, [&](const cpu::Pixels& result) {
    cpu::gemm(context, {out.numel() / n, n, input.shape().back()}, [&](int64_t) {
      return cpu::GemmOperands{
        static_cast<const float*>(x.data), x.stride, weight, result.data, result.stride, &result.epilogue};
    });
  });
}

void run_convolution(const Context& context, const Tensor& out, const Tensor& input,
                     const cpu::Convolution& convolution, const Tensor& packed, const Sequel& sequel) {
  as_matrices(context, out, 1, sequel, [&](const cpu::Pixels& result) {
    const float* weight = pointer<float>(packed);
    if (packed.shape()[0] != convolution.groups)
      return cpu::convolve_depthwise(context, convolution, result, channels_innermost(input), weight);
    cpu::convolve(context, convolution, result, channels_innermost(input),
                  cpu::RightMatrix::packed(weight, packed.shape().back()),
                  packed.numel() / convolution.groups);
  });
}

}  // namespace taper::detail
