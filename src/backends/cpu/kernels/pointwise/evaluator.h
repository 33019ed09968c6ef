// The CPU's interpreter of fused programs. It runs one instruction at a time over a block that fits the L1
// cache, so no code is generated, and yet intermediate values never reach memory. Eager pointwise operators,
// `fused` nodes and the epilogues of matmuls all run on it.
#pragma once

#include <array>
#include <span>

#include "backends/cpu/kernels/loop.h"
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"
#include "core/fused/fused_program.h"

namespace taper::detail::cpu {

// Throws an Error unless the program has that many inputs, and all its operations exist for that compute
// type.
void check_program(const FusedProgram& program, int64_t input_count, DType compute = DType::float32);

// A program whose instructions have been given their loops and their buffers. It allocates nothing.
class Evaluator {
 public:
  // Prepares a single operation, whose operands are the inputs.
  Evaluator(PointwiseOp op, const PointwiseConstants& constants, DType compute);
  // Prepares a program that check_program() has accepted. `compute` is float32 or float64.
  explicit Evaluator(const FusedProgram& program, DType compute = DType::float32);

  DType compute() const { return compute_; }
  bool reduces() const { return reduces_; }
  bool is_one_instruction() const { return length_ == 1; }
  // Returns a rough count of the simple operations for each element.
  int64_t cost() const { return cost_; }

  // Runs the program on matrices of the compute type. A program that reduces must be given whole rows, and
  // writes `out_columns` elements of each: all of them, or one. `out` may be one of the inputs.
  void run(const StridedOperand* inputs, void* out, int64_t out_stride, int64_t rows, int64_t columns,
           int64_t out_columns) const;

 private:
  using Operands = std::array<FusedProgram::ValueId, 3>;

  struct PreparedInstruction {
    PointwiseOp op;
    Operands operands;
    PointwiseConstants constants;
    PointwiseFunction function;  // Null for a constant and for a reduction.
    int64_t slot;                // Which buffer holds the result.
  };

  void prepare(PointwiseOp op, const Operands& operands, const PointwiseConstants& constants);
  void assign_slots();
  StridedOperand execute(const PreparedInstruction& instruction, const StridedOperand* values,
                         std::byte* slot, int64_t rows, int64_t columns) const;

  DType compute_;
  int64_t input_count_;
  int64_t length_ = 0;
  int64_t slot_count_ = 0;
  int64_t cost_ = 0;
  bool reduces_ = false;
  std::array<PreparedInstruction, FusedProgram::kMaxInstructions> instructions_;
};

// Computes operands[0] = program(operands[1], ...) on threads, for any strides and dtypes. Reductions run
// along the last dimension of `shape`. If the result has one value for each row, its last stride is 0.
void evaluate(const Context& context, const Evaluator& evaluator, const Shape& shape,
              std::span<const Operand> operands);

}  // namespace taper::detail::cpu
