// Fused runs of pointwise operators and row reductions.
#include "ops/fused/fused_program.h"

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// A row is worked on whole, in as many buffers as the formula needs.
constexpr int64_t kLongestRow = int64_t{1} << 16;

DType compute_for(DType result) { return result == DType::float64 ? result : DType::float32; }

// The shape that the inputs broadcast to, and the last size of the result.
struct Extent {
  Shape shape;
  int64_t columns;
};

// Nothing where a reduction covers other rows than those of that shape.
std::optional<Extent> extent_of(const TensorList& inputs, const cpu::Code& code, DType result) {
  check(!inputs.empty() && !code.empty(), "the formula has no inputs or no instructions");
  cpu::check_code(code, std::ssize(inputs), compute_for(result));
  std::array<int64_t, cpu::FusedProgram::kMaxInputs + cpu::FusedProgram::kMaxInstructions> columns{};
  int64_t count = 0;
  int64_t widest = 1;
  Shape shape;
  for (const Tensor& t : inputs) {
    const int64_t last = columns[count++] = t.dim() == 0 ? 1 : t.shape().back();
    if (is_complex(t.dtype()) || (last != 1 && widest != 1 && last != widest)) return kNone;
    if (last != 1) widest = last;
    shape = broadcast_shapes(shape, t.shape());
  }
  for (int64_t i = 0; i < cpu::length_of(code); ++i) {
    const auto [step, operands, constants] = cpu::instruction_at(code, i);
    int64_t last = 1;
    for (const int value : operands) last = value >= 0 && columns[value] != 1 ? columns[value] : last;
    if (is_reduction(step) && (shape.empty() || last != widest || last == 0 || last > kLongestRow))
      return kNone;
    columns[count++] = is_reduction(step) ? 1 : last;
  }
  return Extent{shape, columns[count - 1]};
}

}  // namespace

Tensor run_stepwise(TensorList values, const cpu::Code& code, DType compute) {
  cpu::check_code(code, std::ssize(values), compute);
  for (Tensor& value : values) value = value.to(compute);
  if (code.empty()) return values[0];
  for (int64_t i = 0; i < cpu::length_of(code); ++i) {
    const auto [step, operands, constants] = cpu::instruction_at(code, i);
    TensorList x;
    for (int j = 0; j < arity(step); ++j) x.push_back(values[operands[j]]);
    const auto [p, q] = constants.real;
    values.push_back(step == PointwiseOp::constant  ? scalar_tensor(p, compute)
                     : step == PointwiseOp::row_sum ? sum(x[0], {-1}, true)
                     : step == PointwiseOp::row_max ? amax(x[0], {-1}, true)
                     : step == PointwiseOp::row_min ? amin(x[0], {-1}, true)
                                                    : apply_step(x, static_cast<int64_t>(step), p, q));
  }
  return values.back();
}

TAPER_OP(apply_step, "taper::apply_step(Tensor[] operands, int step, float p, float q) -> Tensor"){
  .map =
      [](const Args& a) {
        check(a.step >= 0 && a.step < static_cast<int64_t>(PointwiseOp::constant) &&
                  arity(static_cast<PointwiseOp>(a.step)) == std::ssize(a.operands),
              "{} is not a step of {} operands", a.step, a.operands.size());
        Map map{static_cast<PointwiseOp>(a.step), Promotion::floats, {}, a.p, a.q};
        for (size_t i = 0; i < a.operands.size(); ++i) map.operands[i] = &a.operands[i];
        return map;
      },
};

// Computes in float64 if that is the result's type, and otherwise in float32.

TAPER_OP(fused, "taper::fused(Tensor[] inputs, float[] code, ScalarType dtype) -> Tensor"){
  .tags = Tag::writes_strided,
  .accepts = [](const Args& a) { return extent_of(a.inputs, a.code, a.dtype).has_value(); },
  .meta =
      [](const Args& a) {
        auto [shape, columns] = *extent_of(a.inputs, a.code, a.dtype);
        SmallVector<const Tensor*> inputs;
        for (const Tensor& t : a.inputs) inputs.push_back(&t);
        const Shape order = result_order(shape, inputs);
        if (!shape.empty()) shape.back() = columns;
        return Spec{shape, a.dtype, dense_strides(shape, order)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        Shape shape = out.shape();
        for (const Tensor& t : a.inputs) {
          if (t.dim() > 0 && t.shape().back() != 1) shape.back() = t.shape().back();
        }
        std::array<cpu::Operand, cpu::FusedProgram::kMaxInputs + 1> operands{operand(out, shape)};
        for (size_t i = 0; i < a.inputs.size(); ++i) operands[i + 1] = operand(a.inputs[i], shape);
        cpu::evaluate(c, cpu::FusedProgram(a.code, std::ssize(a.inputs), compute_for(a.dtype)), shape,
                      std::span(operands).first(a.inputs.size() + 1));
      },
  .ref = [](const Args& a) { return run_stepwise(a.inputs, a.code, compute_for(a.dtype)).to(a.dtype); },
};

}  // namespace taper::detail
