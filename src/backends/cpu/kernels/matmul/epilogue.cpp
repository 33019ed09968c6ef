#include "backends/cpu/kernels/matmul/epilogue.h"

namespace taper::detail::cpu {

Epilogue::Epilogue(const float* bias, const FusedProgram& program, const Evaluator& evaluator,
                   std::span<const StridedOperand> operands)
    : tail{bias} {
  Tail whole = tail;
  int64_t done = 0;
  int result = 0;
  const auto take = [&] { result = static_cast<int>(operands.size()) + static_cast<int>(++done); };
  if (!program.empty() && program.instructions()[0].is_sum_of(0, 1) && operands.size() == 1 &&
      operands[0].wide) {
    whole.residual = static_cast<const float*>(operands[0].data);
    whole.ldr = operands[0].stride;
    take();
  }
  const FusedProgram::Instruction* next = done < program.size() ? &program.instructions()[done] : nullptr;
  if (next && next->op == PointwiseOp::clamp && next->operands[0] == result) {
    whole.clamp = true;
    whole.low = static_cast<float>(next->p);
    whole.high = static_cast<float>(next->q);
    take();
  }
  if (done == program.size()) {
    tail = whole;
    return;
  }
  rest = &evaluator;
  count = std::ssize(operands) + 1;
  std::ranges::copy(operands, inputs.begin() + 1);
}

Epilogue Epilogue::at(int64_t row, int64_t column) const {
  Epilogue part = *this;
  if (tail.bias) part.tail.bias += column;
  if (tail.residual) part.tail.residual += row * tail.ldr + column;
  for (int64_t i = 1; i < count; ++i) {
    const StridedOperand& in = inputs[i];
    part.inputs[i].data = static_cast<const float*>(in.data) + row * in.stride + (in.wide ? column : 0);
  }
  return part;
}

void Epilogue::finish(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                      int64_t columns) const {
  std::array places = inputs;
  places[0] = {in, ldi};
  rest->run(places.data(), out, ldo, rows, columns, columns);
}

}  // namespace taper::detail::cpu
