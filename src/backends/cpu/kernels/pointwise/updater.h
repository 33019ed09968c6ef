// Runs a fused program that has several results, each of which replaces one of its inputs. An optimizer's
// step is such a program: it reads a parameter, its gradient and its state once, and writes them once.
#pragma once

#include <taper/dtype.h>

#include <array>
#include <span>
#include <vector>

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "core/fused/fused_program.h"

namespace taper::detail::cpu {

class Updater {
 public:
  // Input k becomes the program's value results[k], which is an instruction's. The program has no reduction.
  // `dtype` is that of the arrays. 16-bit floats are computed in float32, and rounded once.
  Updater(const FusedProgram& program, std::span<const int64_t> results, DType dtype);

  // Updates `count` contiguous elements. `arrays` has a pointer for each of the program's inputs.
  void run(std::span<std::byte* const> arrays, int64_t count) const;

 private:
  struct Step {
    PointwiseFunction function;  // Null for a constant.
    PointwiseConstants constants;
    std::array<FusedProgram::ValueId, 3> operands;
    // Where the value goes: over the input of that number, or else to a buffer, which are numbered after the
    // inputs.
    int64_t place;
  };

  void run_block(std::span<std::byte* const> places, int64_t count) const;

  DType dtype_;
  DType compute_;
  int64_t input_count_;
  int64_t place_count_;
  std::vector<Step> steps_;
  std::vector<int64_t> result_places_;
};

}  // namespace taper::detail::cpu
