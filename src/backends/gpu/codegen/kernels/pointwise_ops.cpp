#include "backends/gpu/codegen/kernels/pointwise_ops.h"

namespace taper::detail::gpu {
namespace {

// The next three functions return the body of a device function of the operands a, b and c and the constants
// p and q, or an empty string if they have none for the operation. These bodies suit both integers and
// floats.
std::string_view generic_op_body(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::identity:
      return "return a;";
    case PointwiseOp::neg:
      return "return -a;";
    case PointwiseOp::sign:
      return "return (T)((a > 0) - (a < 0));";
    case PointwiseOp::square:
      return "return a * a;";
    case PointwiseOp::cube:
      return "return a * a * a;";
    case PointwiseOp::clamp:
      return "a = a < p || p != p ? p : a; return a > q || q != q ? q : a;";
    case PointwiseOp::add:
      return "return a + p * b;";
    case PointwiseOp::mul:
      return "return a * b;";
    case PointwiseOp::maximum:
      return "return a > b || a != a ? a : b;";
    case PointwiseOp::minimum:
      return "return a < b || a != a ? a : b;";
    case PointwiseOp::eq:
      return "return a == b;";
    case PointwiseOp::ne:
      return "return a != b;";
    case PointwiseOp::lt:
      return "return a < b;";
    case PointwiseOp::le:
      return "return a <= b;";
    case PointwiseOp::mul_add:
      return "return a + p * b * c;";
    case PointwiseOp::where:
      return "return a != 0 ? b : c;";
    default:
      return "";
  }
}

// Bodies for int64. print_op() ensures that no divisor is 0. A divisor of -1 is a separate case, because
// dividing the lowest integer by it can trap. The only special function of integers is the greatest common
// divisor.
std::string_view integer_op_body(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::ceil:
    case PointwiseOp::floor:
    case PointwiseOp::round:
    case PointwiseOp::trunc:
      return "return a;";
    case PointwiseOp::abs:
      return "return (T)(a < 0 ? -(u64)a : (u64)a);";
    case PointwiseOp::signbit:
      return "return a < 0;";
    case PointwiseOp::bitwise_not:
      return "return ~a;";
    case PointwiseOp::div_trunc:
      return "return b == -1 ? (T)-(u64)a : a / b;";
    case PointwiseOp::div_floor:
      return "return b == -1 ? (T)-(u64)a : a / b - (a % b != 0 && (a < 0) != (b < 0));";
    case PointwiseOp::fmod:
      return "return b == -1 ? 0 : a % b;";
    case PointwiseOp::remainder:
      return "return b == -1 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);";
    case PointwiseOp::pow:
      return "if (b < 0) return a == 1 || a == -1 ? (b % 2 == 0 ? 1 : a) : 0; u64 r = 1, x = a; "
             "for (; b != 0; b /= 2, x *= x) r *= b % 2 == 0 ? 1 : x; return (T)r;";
    case PointwiseOp::bitwise_and:
      return "return a & b;";
    case PointwiseOp::bitwise_or:
      return "return a | b;";
    case PointwiseOp::bitwise_xor:
      return "return a ^ b;";
    case PointwiseOp::shift_left:
      return "return b < 0 || b > 63 ? 0 : (T)((u64)a << b);";
    case PointwiseOp::shift_right:
      return "return a >> (b < 0 || b > 63 ? 63 : b);";
    case PointwiseOp::special_of_two:
      return "u64 x = a < 0 ? -(u64)a : (u64)a, y = b < 0 ? -(u64)b : (u64)b; "
             "while (y != 0) { const u64 r = x % y; x = y, y = r; } return (T)x;";
    default:
      return generic_op_body(op);
  }
}

// Bodies for float32 and float64.
std::string_view float_op_body(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::abs:
      return "return fabs(a);";
    case PointwiseOp::signbit:
      return "return copysign((T)1, a) < 0;";
    case PointwiseOp::round:
      return "return rint(a);";
    case PointwiseOp::reciprocal:
      return "return 1 / a;";
    case PointwiseOp::rsqrt:
      return "return 1 / sqrt(a);";
    case PointwiseOp::sigmoid:
      return "return 1 / (1 + exp(-a));";
    case PointwiseOp::silu:
      return "return a / (1 + exp(-a));";
    case PointwiseOp::gelu:
      return "return a / 2 * (1 + erf(a * (T)0.70710678118654752440));";
    case PointwiseOp::gelu_tanh:
      return "return a / (1 + exp(-(T)1.5957691216057307118 * (a + (T)0.044715 * a * a * a)));";
    case PointwiseOp::hardsigmoid:
      return "return (a < -3 ? 0 : a > 3 ? 6 : a + 3) / 6;";
    case PointwiseOp::hardswish:
      return "return a * (a < -3 ? 0 : a > 3 ? 6 : a + 3) / 6;";
    case PointwiseOp::leaky_relu:
      return "return a > 0 ? a : a * p;";
    case PointwiseOp::softplus:
      return "return a * p > q ? a : log1p(exp(a * p)) / p;";
    case PointwiseOp::div:
      return "return a / b;";
    case PointwiseOp::div_trunc:
      return "return trunc(a / b);";
    case PointwiseOp::div_floor:
      return "if (b == 0) return a / b; const T r = fmod(a, b), "
             "near_whole = (a - r) / b - (r != 0 && (r < 0) != (b < 0)), below = floor(near_whole); "
             "return near_whole == 0 ? copysign((T)0, a / b) : below + (near_whole - below > (T)0.5);";
    case PointwiseOp::remainder:
      return "const T r = fmod(a, b); return r != 0 && (r < 0) != (b < 0) ? r + b : r;";
    case PointwiseOp::threshold_backward:
      return "return b <= p ? 0 : a;";
    case PointwiseOp::sigmoid_backward:
      return "return a * (b * (1 - b));";
    case PointwiseOp::tanh_backward:
      return "return a * (1 - b * b);";
    case PointwiseOp::silu_backward:
      return "const T s = 1 / (1 + exp(-b)); return a * s * (1 + b * (1 - s));";
    case PointwiseOp::gelu_backward:
      return "return a * ((1 + erf(b * (T)0.70710678118654752440)) / 2 + "
             "b * exp(-b * b / 2) * (T)0.39894228040143267794);";
    case PointwiseOp::gelu_tanh_backward:
      return "const T k = (T)1.5957691216057307118, s = 1 / (1 + exp(-k * (b + (T)0.044715 * b * b * b))); "
             "return a * s * (1 + (1 - s) * k * b * (1 + (T)0.134145 * b * b));";
    default:
      return generic_op_body(op);
  }
}

// Whether every dialect has a math function with the operation's own name.
bool is_built_in(PointwiseOp op) {
  return (op >= PointwiseOp::exp && op <= PointwiseOp::erfc) || op == PointwiseOp::ceil ||
         op == PointwiseOp::floor || op == PointwiseOp::trunc || op == PointwiseOp::sqrt ||
         op == PointwiseOp::fmod || (op >= PointwiseOp::pow && op <= PointwiseOp::copysign);
}

bool is_special(PointwiseOp op) { return op == PointwiseOp::special || op == PointwiseOp::special_of_two; }

// How many of the constants p and q the operation takes.
int constant_count(PointwiseOp op) {
  if (op == PointwiseOp::clamp || op == PointwiseOp::softplus) return 2;
  const bool takes_p = op == PointwiseOp::add || op == PointwiseOp::mul_add ||
                       op == PointwiseOp::leaky_relu || op == PointwiseOp::threshold_backward;
  return takes_p ? 1 : 0;
}

}  // namespace

bool supports_op(PointwiseOp op, DType compute, double p) {
  if (compute == DType::int64) return !integer_op_body(op).empty();
  if (is_complex(compute)) return false;
  if (is_special(op)) return supports_special(static_cast<int64_t>(p));
  return op == PointwiseOp::constant || is_reduction(op) || is_built_in(op) || !float_op_body(op).empty();
}

std::string print_op(Kernel& kernel, PointwiseOp op, const std::vector<std::string>& operands,
                     const PointwiseConstants& constants) {
  const bool is_float = kernel.compute() != DType::int64;
  const auto constant = [&](int i) {
    std::string name = kernel.fresh_name();
    kernel.number(name, is_float ? Scalar(constants.real[i]) : Scalar(constants.whole[i]));
    return name;
  };
  if (op == PointwiseOp::constant) return constant(0);
  std::vector<std::string> arguments = operands;
  if (is_float && is_built_in(op)) return text(name_of(op), "(", join(arguments), ")");
  if (is_float && is_special(op))
    return print_special(kernel, static_cast<int64_t>(constants.real[0]), arguments[0], arguments.back());
  if (!is_float && op >= PointwiseOp::div_trunc && op <= PointwiseOp::remainder) {
    kernel.may_fail("DIVIDES_BY_ZERO", Error::Kind::runtime, "integer division by zero");
    arguments[1] = text("(", arguments[1], " != 0 ? ", arguments[1], " : (DIVIDES_BY_ZERO(0, 0, 0), (T)1))");
  }
  // One parameter for each operand.
  std::string parameters = "T a";
  if (arguments.size() > 1) parameters += ", T b";
  if (arguments.size() > 2) parameters += ", T c";
  for (int i = 0; i < constant_count(op); ++i) {
    parameters += i == 0 ? ", T p" : ", T q";
    // The default constants are printed as a literal, so that the compiler can drop a multiplication by 1.
    arguments.push_back(&constants == &kUnit ? "1" : constant(i));
  }
  kernel.helper(text("FUNCTION T step_", name_of(op), "(", parameters, ") { ",
                     is_float ? float_op_body(op) : integer_op_body(op), " }\n"));
  return text("step_", name_of(op), "(", join(arguments), ")");
}

bool supports_program(const FusedProgram& program, DType compute) {
  for (const FusedProgram::Instruction& instruction : program.instructions()) {
    if (!supports_op(instruction.op, compute, instruction.p)) return false;
  }
  return true;
}

std::string print_instruction(Kernel& kernel, const FusedProgram::Instruction& instruction,
                              std::vector<std::string>& values) {
  std::vector<std::string> operands(arity(instruction.op));
  for (size_t i = 0; i < operands.size(); ++i) operands[i] = values[instruction.operands[i]];
  const std::string value = print_op(kernel, instruction.op, operands, instruction.constants());
  values.push_back(kernel.fresh_name());
  return text("  const T ", values.back(), " = ", value, ";\n");
}

std::string print_program(Kernel& kernel, const FusedProgram& program, std::vector<std::string>& values) {
  std::string statements;
  for (const FusedProgram::Instruction& instruction : program.instructions())
    statements += print_instruction(kernel, instruction, values);
  return statements;
}

std::string_view identity_element(PointwiseOp op, DType compute) {
  if (op == PointwiseOp::maximum) return compute == DType::int64 ? "(-0x7fffffffffffffffL - 1)" : "-(T)INF";
  if (op == PointwiseOp::minimum) return compute == DType::int64 ? "0x7fffffffffffffffL" : "(T)INF";
  return op == PointwiseOp::mul ? "(T)1" : "(T)0";
}

}  // namespace taper::detail::gpu
