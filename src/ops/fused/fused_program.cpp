// The operator that runs a fused program of pointwise operations and row reductions.
#include "ops/fused/fused_program.h"

#include "backends/cpu/kernels/pointwise/evaluator.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// To reduce a row, the kernel keeps it whole in each of its buffers. Longer rows are left to the ref.
constexpr int64_t kMaxReducedRow = int64_t{1} << 16;

DType fused_compute_type(DType result) { return result == DType::float64 ? result : DType::float32; }

struct FusedShapes {
  Shape loop;  // The shape to which the inputs broadcast.
  int64_t
      result_columns;  // The result's last size, which is 1 if the program ends with a value for each row.
};

// Returns nothing if the kernel cannot run the program, as when a reduction covers less than the loop's rows.
std::optional<FusedShapes> fused_shapes(const op_fused::Args& a) {
  check(!a.program.empty(), "the fused program has no instructions");
  cpu::check_program(a.program, std::ssize(a.inputs), fused_compute_type(a.dtype));
  // The last size of each of the program's values.
  std::array<int64_t, FusedProgram::kMaxInputs + FusedProgram::kMaxInstructions> columns{};
  int64_t value_count = 0;
  int64_t loop_columns = 1;
  Shape loop;
  for (const Tensor& t : a.inputs) {
    const int64_t width = t.dim() == 0 ? 1 : t.shape().back();
    if (is_complex(t.dtype()) || (width != 1 && loop_columns != 1 && width != loop_columns)) return kNone;
    if (width != 1) loop_columns = width;
    columns[value_count++] = width;
    loop = broadcast_shapes(loop, t.shape());
  }
  for (const FusedProgram::Instruction& instruction : a.program.instructions()) {
    int64_t width = 1;
    for (const int operand : instruction.operands) {
      if (operand >= 0 && columns[operand] != 1) width = columns[operand];
    }
    if (is_reduction(instruction.op)) {
      if (loop.empty() || width != loop_columns || width == 0 || width > kMaxReducedRow) return kNone;
      width = 1;
    }
    columns[value_count++] = width;
  }
  return FusedShapes{loop, columns[value_count - 1]};
}

Tensor run_instruction(const FusedProgram::Instruction& instruction, const TensorList& operands,
                       DType compute) {
  switch (instruction.op) {
    case PointwiseOp::constant:
      return scalar_tensor(instruction.p, compute);
    case PointwiseOp::row_sum:
      return sum(operands[0], {-1}, true);
    case PointwiseOp::row_max:
      return amax(operands[0], {-1}, true);
    case PointwiseOp::row_min:
      return amin(operands[0], {-1}, true);
    default:
      return apply_pointwise(operands, static_cast<int64_t>(instruction.op), instruction.p, instruction.q);
  }
}

}  // namespace

Tensor run_unfused(TensorList inputs, const FusedProgram& program, DType compute) {
  cpu::check_program(program, std::ssize(inputs), compute);
  TensorList values = std::move(inputs);
  for (Tensor& value : values) value = value.to(compute);
  for (const FusedProgram::Instruction& instruction : program.instructions()) {
    TensorList operands;
    for (int i = 0; i < arity(instruction.op); ++i) operands.push_back(values[instruction.operands[i]]);
    values.push_back(run_instruction(instruction, operands, compute));
  }
  return values[program.result()];
}

Tensor unfused_convolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                           const ConvParams& conv) {
  return convolution(input, weight, bias, conv.stride, conv.padding, conv.dilation, false, {0}, conv.groups);
}

// Runs one pointwise operation on floats. `opcode` is a PointwiseOp.

TAPER_OP(apply_pointwise,
         "taper::apply_pointwise(Tensor[] operands, int opcode, float p, float q) -> Tensor"){
  .map =
      [](const Args& a) {
        const auto op = static_cast<PointwiseOp>(a.opcode);
        check(a.opcode >= 0 && a.opcode < static_cast<int64_t>(PointwiseOp::constant) &&
                  arity(op) == std::ssize(a.operands),
              "{} is not the number of a pointwise operation with {} operands", a.opcode, a.operands.size());
        Map map{op, Promotion::floats, {}, a.p, a.q};
        for (size_t i = 0; i < a.operands.size(); ++i) map.operands[i] = &a.operands[i];
        return map;
      },
};

// `dtype` is the result's. The program computes in float64 if that is float64, and otherwise in float32.

TAPER_OP(fused, "taper::fused(Tensor[] inputs, FusedProgram program, ScalarType dtype) -> Tensor"){
  .tags = Tag::writes_strided,
  .accepts = [](const Args& a) { return fused_shapes(a).has_value(); },
  .meta =
      [](const Args& a) {
        auto [shape, result_columns] = *fused_shapes(a);
        SmallVector<const Tensor*> inputs;
        for (const Tensor& t : a.inputs) inputs.push_back(&t);
        const Shape order = result_order(shape, inputs);
        if (!shape.empty()) shape.back() = result_columns;
        return Spec{shape, a.dtype, dense_strides(shape, order)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        Shape loop = out.shape();
        for (const Tensor& t : a.inputs) {
          if (t.dim() > 0 && t.shape().back() != 1) loop.back() = t.shape().back();
        }
        std::array<cpu::Operand, FusedProgram::kMaxInputs + 1> operands{operand(out, loop)};
        for (size_t i = 0; i < a.inputs.size(); ++i) operands[i + 1] = operand(a.inputs[i], loop);
        cpu::evaluate(c, cpu::Evaluator(a.program, fused_compute_type(a.dtype)), loop,
                      std::span(operands).first(a.inputs.size() + 1));
      },
  .ref =
      [](const Args& a) { return run_unfused(a.inputs, a.program, fused_compute_type(a.dtype)).to(a.dtype); },
};

}  // namespace taper::detail
