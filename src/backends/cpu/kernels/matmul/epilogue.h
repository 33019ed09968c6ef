// What follows a product, applied while its results are in registers or in L1.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/pointwise/evaluator.h"

namespace taper::detail::cpu {

// The results form a matrix: a row for each pixel or token, and a column for each channel.
struct Epilogue {
  Epilogue(const float* bias = nullptr) : tail{bias} {}
  // Input 0 of `program`, which `evaluator` runs, is the product with its bias. The others are `operands`.
  Epilogue(const float* bias, const FusedProgram& program, const Evaluator& evaluator,
           std::span<const StridedOperand> operands);

  // The epilogue of the results from that row and column on.
  Epilogue at(int64_t row, int64_t column) const;
  // Applies `rest`, which must be there, to results that have had their `tail`. The two may be one.
  void finish(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t columns) const;

  Tail tail;
  const IntegerTail* integers = nullptr;  // Of the whole matrix, whatever at() is given.
  const Evaluator* rest = nullptr;        // Null where the tail does all.
  int64_t count = 0;
  std::array<StridedOperand, FusedProgram::kMaxInputs> inputs;  // The first `count`, from the second on.
};

}  // namespace taper::detail::cpu
