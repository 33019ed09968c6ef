#include "backends/cpu/kernels/matmul/epilogue.h"

#include <algorithm>
#include <optional>

namespace taper::detail::cpu {
namespace {

// Returns the tile's part that does all of `fused`, if that is at most a sum with a residual and then a
// clamp.
std::optional<TileEpilogue> as_tile_epilogue(const float* bias, const FusedProgram& fused,
                                             std::span<const StridedOperand> operands) {
  TileEpilogue tile{bias};
  std::span<const FusedProgram::Instruction> rest = fused.instructions();
  int64_t result = 0;  // The number of the value that `tile` computes so far.
  if (!rest.empty() && rest[0].is_sum_of(0, 1) && operands.size() == 1 && operands[0].wide) {
    tile.residual = static_cast<const float*>(operands[0].data);
    tile.residual_stride = operands[0].stride;
    result = fused.input_count();
    rest = rest.subspan(1);
  }
  if (!rest.empty() && rest[0].op == PointwiseOp::clamp && rest[0].operands[0] == result) {
    tile.clamp = true;
    tile.low = static_cast<float>(rest[0].p);
    tile.high = static_cast<float>(rest[0].q);
    rest = rest.subspan(1);
  }
  if (!rest.empty()) return std::nullopt;
  return tile;
}

}  // namespace

Epilogue::Epilogue(const float* bias, const FusedProgram& fused, const Evaluator& evaluator,
                   std::span<const StridedOperand> operands)
    : tile{bias} {
  if (const std::optional<TileEpilogue> whole = as_tile_epilogue(bias, fused, operands)) {
    tile = *whole;
    return;
  }
  program = &evaluator;
  input_count_ = std::ssize(operands) + 1;
  std::ranges::copy(operands, inputs_.begin() + 1);
}

Epilogue Epilogue::at(int64_t row, int64_t column) const {
  Epilogue part = *this;
  if (rounded.data) part.rounded.data += row * rounded.stride + column / 2;
  part.tile = tile_at(row, column);
  for (int64_t i = 1; i < input_count_; ++i) {
    const StridedOperand& input = inputs_[i];
    const int64_t offset = row * input.stride + (input.wide ? column : 0);
    part.inputs_[i].data = static_cast<const float*>(input.data) + offset;
  }
  return part;
}

UpcomingRows Epilogue::full_operand() const {
  for (int64_t i = 1; i < input_count_; ++i) {
    if (inputs_[i].wide && inputs_[i].stride != 0)
      return {static_cast<const float*>(inputs_[i].data), inputs_[i].stride};
  }
  return {};
}

void Epilogue::run_program(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                           int64_t columns) const {
  std::array inputs = inputs_;
  inputs[0] = {in, ldi};
  // Rows that follow each other in both matrices are one long row.
  if (input_count_ == 1 && ldo == columns && ldi == columns && program->is_one_instruction())
    return program->run(inputs.data(), out, 0, 1, rows * columns, rows * columns);
  program->run(inputs.data(), out, ldo, rows, columns, columns);
}

}  // namespace taper::detail::cpu
