// A fused program is a short list of pointwise operations and row reductions that runs as one kernel. It is
// the argument of `taper::fused`, and the epilogue of a matmul or convolution. The CPU interprets it, and a
// GPU prints it as source code.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/fused/pointwise_op.h"

namespace taper::detail {

// The values of a program are numbered: first its inputs, and then the result of each instruction. The last
// value is the program's result. A program is always well formed, because append() checks each instruction.
//
// Its text form, which graphs print and .taper files store, leaves out p = 1 and q = 0:
//   (x0, x1) {x2 = add(x0, x1); x3 = clamp(x2, p=0.0, q=6.0)}
class FusedProgram {
 public:
  // Kernels keep arrays of these sizes on the stack.
  static constexpr int kMaxInputs = 8;
  static constexpr int kMaxInstructions = 24;

  using ValueId = int16_t;
  static constexpr ValueId kNoValue = -1;

  struct Instruction {
    PointwiseConstants constants() const { return {.real = {p, q}}; }
    // Whether it is the plain sum of those two values, in either order.
    bool is_sum_of(ValueId a, ValueId b) const;

    PointwiseOp op;
    // The entries past the arity of `op` are kNoValue.
    std::array<ValueId, 3> operands = {kNoValue, kNoValue, kNoValue};
    double p = 1;
    double q = 0;
  };

  // The default program has one input and returns it, which makes it the epilogue that does nothing.
  FusedProgram() = default;
  explicit FusedProgram(int64_t input_count);
  // Reads the text form, and throws an Error if the text is not a well-formed program.
  static FusedProgram parse(std::string_view text);

  // Adds an instruction, and returns the number of its result. It throws an Error if the program is full, or
  // if the operands are not earlier values.
  ValueId append(const Instruction& instruction);
  // The same, with as many operands as `op` takes.
  ValueId append(PointwiseOp op, std::initializer_list<ValueId> operands, double p = 1, double q = 0);

  int64_t input_count() const { return input_count_; }
  std::span<const Instruction> instructions() const { return instructions_; }
  int64_t size() const { return std::ssize(instructions_); }
  bool empty() const { return instructions_.empty(); }
  ValueId result() const { return static_cast<ValueId>(empty() ? 0 : input_count_ + size() - 1); }
  bool has_reduction() const;

 private:
  int64_t input_count_ = 1;
  std::vector<Instruction> instructions_;
};

std::string to_string(const FusedProgram& program);

}  // namespace taper::detail
