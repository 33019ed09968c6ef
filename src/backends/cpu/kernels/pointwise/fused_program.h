// A formula: a short program of steps, which runs on one L1-sized block at a time. It is how an eager
// pointwise operator, a fused region and the epilogue of a product all compute.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels/loop.h"
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"

namespace taper::detail::cpu {

// Values are numbered: the inputs first, then each instruction's result. The last one is the formula's.
struct Instruction {
  PointwiseOp step;
  std::array<int16_t, 3> operands;  // Those that the step does not take are -1.
  Constants constants;
};

// The instructions of a formula as an operator's argument, six numbers for each.
using Code = std::vector<double>;
void append(Code& code, const Instruction& instruction);
inline int64_t length_of(const Code& code) { return std::ssize(code) / 6; }
Instruction instruction_at(const Code& code, int64_t index);
// Refuses whatever is not a formula over that many inputs.
void check_code(const Code& code, int64_t inputs, DType compute = DType::float32);

class FusedProgram {
 public:
  static constexpr int kMaxInputs = 8, kMaxInstructions = 24;

  // One step over its operands.
  FusedProgram(PointwiseOp step, const Constants& constants, DType compute);
  // Of checked code, in float32 or float64.
  FusedProgram(const Code& code, int64_t inputs, DType compute = DType::float32);

  DType compute() const { return compute_; }
  bool reduces() const { return reduces_; }
  // A rough count of simple operations for each element.
  int64_t cost() const { return cost_; }

  // A formula that reduces must be given whole rows, and writes `out_columns` of each: all, or one.
  // `out` may be one of the inputs.
  void run(const StridedOperand* inputs, void* out, int64_t out_stride, int64_t rows, int64_t columns,
           int64_t out_columns) const;

 private:
  struct Prepared {
    Instruction instruction;
    PointwiseFunction function;
    int64_t slot;
  };
  void add(const Instruction& instruction);
  StridedOperand perform(const Prepared& prepared, const StridedOperand* values, std::byte* slot,
                         int64_t rows, int64_t columns) const;

  DType compute_;
  int64_t inputs_, length_ = 0, slots_ = 0, cost_ = 0;
  bool reduces_ = false;
  std::array<Prepared, kMaxInstructions> program_;
};

// operands[0] = formula(operands[1], ...), over any strides and types, on threads. Reductions are along the
// last dimension of `shape`, and if the result has one value for each row, its last stride is 0.
void evaluate(const Context& context, const FusedProgram& formula, const Shape& shape,
              std::span<const Operand> operands);

}  // namespace taper::detail::cpu
