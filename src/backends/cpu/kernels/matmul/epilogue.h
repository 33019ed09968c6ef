// The epilogue of a matmul or a convolution: the pointwise work that follows it, done while the results are
// still in registers or in L1.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels/inner_loops/micro_kernel.h"
#include "backends/cpu/kernels/pointwise/evaluator.h"

namespace taper::detail::cpu {

// The results form a matrix, with a row for each pixel or token and a column for each channel. An epilogue
// has three parts, which apply in this order:
//
//   `quantized` turns the integer sums of a matmul of bytes into floats;
//   `tile` adds a bias and a residual, and clamps, inside the kernel;
//   `program` does anything else, to a block of results that the kernel has just stored.
//
// If `quantized` has an output, the results are then quantized into that. If `rounded` has one, they are
// rounded into that.
class Epilogue {
 public:
  explicit Epilogue(const float* bias = nullptr) : tile{bias} {}
  // Input 0 of `fused` is the matmul's result with its bias, and the other inputs are `operands`. `evaluator`
  // must run that program, and outlive the epilogue. It is used only if the tile's part cannot do the whole
  // program.
  Epilogue(const float* bias, const FusedProgram& fused, const Evaluator& evaluator,
           std::span<const StridedOperand> operands);

  // Returns the epilogue of the results from that row and column on. `quantized` is not moved.
  Epilogue at(int64_t row, int64_t column) const;
  TileEpilogue tile_at(int64_t row, int64_t column) const {
    TileEpilogue part = tile;
    if (part.bias) part.bias += column;
    if (part.residual) part.residual += row * part.residual_stride + column;
    return part;
  }

  // Returns an operand of `program` that has a value for each result, if there is one.
  UpcomingRows full_operand() const;

  // Runs `program`, which must not be null, on results that have had the tile's part. `out` may be `in`.
  void run_program(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                   int64_t columns) const;

  const QuantizedEpilogue* quantized = nullptr;
  TileEpilogue tile;
  const Evaluator* program = nullptr;
  // A matrix of bfloat16 that takes the place of C. Only the matmul driver writes it. Each item of the batch
  // must have an even number of columns.
  struct {
    Word* data = nullptr;
    int64_t stride = 0;
  } rounded;

 private:
  // The program's inputs. The first is the matmul's result, which run_program() fills in.
  int64_t input_count_ = 0;
  std::array<StridedOperand, FusedProgram::kMaxInputs> inputs_;
};

// Where a kernel writes its results, and what it does to them first.
struct ResultMatrix {
  float* data;
  int64_t stride;
  const Epilogue& epilogue;
};

}  // namespace taper::detail::cpu
