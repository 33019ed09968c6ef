#include "core/fused/fused_program.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "base/scanner.h"

namespace taper::detail {
namespace {

std::string value_name(int64_t value) { return format("x{}", value); }

// Reads what follows the `=` of an instruction, such as "clamp(x2, p=0.0, q=6.0)".
FusedProgram::Instruction parse_instruction(Scanner& scanner) {
  const std::string_view name = scanner.word();
  const std::optional<PointwiseOp> op = find_pointwise_op(name);
  if (!op) fail("'{}' is not a pointwise operation", name);
  FusedProgram::Instruction instruction{.op = *op};
  int operand_count = 0;
  scanner.expect("(");
  scanner.list(")", [&] {
    if (scanner.take("p=")) {
      instruction.p = scanner.number<double>();
    } else if (scanner.take("q=")) {
      instruction.q = scanner.number<double>();
    } else {
      check(operand_count < arity(*op), "{} takes {} operands, but has more", name, arity(*op));
      scanner.expect("x");
      instruction.operands[operand_count++] = scanner.number<FusedProgram::ValueId>();
    }
  });
  return instruction;
}

std::string print_instruction(const FusedProgram::Instruction& instruction) {
  std::vector<std::string> arguments;
  for (const int operand : std::span(instruction.operands).first(arity(instruction.op)))
    arguments.push_back(value_name(operand));
  if (instruction.p != 1 || instruction.op == PointwiseOp::constant)
    arguments.push_back(format("p={}", instruction.p));
  if (instruction.q != 0 || std::signbit(instruction.q)) arguments.push_back(format("q={}", instruction.q));
  return format("{}({})", name_of(instruction.op), join(arguments));
}

}  // namespace

bool FusedProgram::Instruction::is_sum_of(ValueId a, ValueId b) const {
  const bool has_both = (operands[0] == a && operands[1] == b) || (operands[0] == b && operands[1] == a);
  return op == PointwiseOp::add && p == 1 && has_both;
}

FusedProgram::FusedProgram(int64_t input_count) : input_count_(input_count) {
  check(input_count >= 1 && input_count <= kMaxInputs,
        "a fused program must have from 1 to {} inputs, but has {}", kMaxInputs, input_count);
}

FusedProgram FusedProgram::parse(std::string_view text) {
  return with_error_context("the fused program cannot be read", [&] {
    Scanner scanner(text);
    int64_t value_count = 0;
    scanner.expect("(");
    scanner.list(")", [&] { scanner.expect(value_name(value_count++)); });
    FusedProgram program(value_count);
    scanner.expect("{");
    while (!scanner.take("}")) {
      if (!program.empty()) scanner.expect(";");
      scanner.expect(value_name(value_count++));
      scanner.expect("=");
      program.append(parse_instruction(scanner));
    }
    scanner.expect_end();
    return program;
  });
}

FusedProgram::ValueId FusedProgram::append(const Instruction& instruction) {
  check(size() < kMaxInstructions, "a fused program may have at most {} instructions", kMaxInstructions);
  const int64_t value_count = input_count_ + size();
  for (int i = 0; i < std::ssize(instruction.operands); ++i) {
    const ValueId operand = instruction.operands[i];
    const bool is_valid =
        i < arity(instruction.op) ? operand >= 0 && operand < value_count : operand == kNoValue;
    check(is_valid, "instruction {} is {}, which needs {} operands among the {} values before it", size(),
          name_of(instruction.op), arity(instruction.op), value_count);
  }
  instructions_.push_back(instruction);
  return result();
}

FusedProgram::ValueId FusedProgram::append(PointwiseOp op, std::initializer_list<ValueId> operands, double p,
                                           double q) {
  check(std::ssize(operands) == arity(op), "{} takes {} operands, but has {}", name_of(op), arity(op),
        operands.size());
  Instruction instruction{.op = op, .p = p, .q = q};
  std::ranges::copy(operands, instruction.operands.begin());
  return append(instruction);
}

bool FusedProgram::has_reduction() const {
  return std::ranges::any_of(instructions_, is_reduction, &Instruction::op);
}

std::string to_string(const FusedProgram& program) {
  std::vector<std::string> inputs(program.input_count());
  int64_t next_value = 0;
  for (std::string& input : inputs) input = value_name(next_value++);
  std::vector<std::string> statements;
  for (const FusedProgram::Instruction& instruction : program.instructions())
    statements.push_back(format("{} = {}", value_name(next_value++), print_instruction(instruction)));
  return format("({}) {{{}}}", join(inputs), join(statements, "; "));
}

}  // namespace taper::detail
