// The mappings of pointwise operators, and of arithmetic on numbers.
#include <numbers>

#include "core/fused/pointwise_op.h"
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

// Returns the operands of a pointwise operator, in the dtype that it computes in.
template <class O>
OnnxValues operands(const typename O::Args& a) {
  const Map map = O::op.rules->map(a);
  const size_t first = map.promotion == Promotion::condition ? 1 : 0;
  DType common = result_type(std::span(map.operands).subspan(first));
  if (map.promotion == Promotion::to_float) common = float_type(common);
  // Arithmetic on 16-bit floats takes a Python number at full precision, but a comparison or a remainder
  // rounds the number first.
  const bool keeps_numbers =
      map.promotion != Promotion::to_bool && map.step != PointwiseOp::fmod &&
      map.step != PointwiseOp::remainder &&
      std::ranges::any_of(map.operands, [](const Tensor* t) { return t && is_wrapped(*t); });
  const DType dtype = keeps_numbers ? wide_type(common) : held_type(common);
  OnnxValues converted;
  for (const Tensor* t : map.operands) {
    if (!t) continue;
    if (converted.size() < first) {
      converted.push_back(cast(*t, DType::bool_));
      continue;
    }
    const bool is_exact = t->dtype() == common || (keeps_numbers && is_wrapped(*t));
    converted.push_back(to_working_type(cast(is_exact ? OnnxValue(*t) : cast(*t, common), dtype)));
  }
  return converted;
}

// A string literal that can be a template argument.
template <size_t kLength>
struct OperatorName {
  constexpr OperatorName(const char (&literal)[kLength]) { std::copy_n(literal, kLength, text); }
  char text[kLength]{};
};

// These four make the mappings of operators that are a single ONNX operator.
template <class O, OperatorName kType>
constexpr Mapping kDirect =
    rule<O>([](const typename O::Args& a) { return emit(kType.text, operands<O>(a)); });
template <class O, OperatorName kType>
constexpr Mapping kRounding = rule<O>([](const typename O::Args& a) {
  return is_integral(a.self.dtype()) ? OnnxValue(a.self) : emit(kType.text, {a.self});
});
template <class O, OperatorName kType>
constexpr Mapping kComparison =
    rule<O>([](const typename O::Args& a) { return emit(kType.text, operands<O>(a), {}, DType::bool_); });
template <class O, OperatorName kOnBools, OperatorName kOnIntegers>
constexpr Mapping kBitwise = rule<O>([](const typename O::Args& a, const Tensor& out) {
  return out.dtype() == DType::bool_ ? emit(kOnBools.text, {a.self, a.other})
                                     : emit(kOnIntegers.text, operands<O>(a));
});

// Adds x[0] + alpha * x[1], or the difference if `type` is "Sub".
OnnxValue scaled_sum(const char* type, const OnnxValues& x, const Scalar& alpha) {
  const bool is_one = alpha.id_() == kNoSymbol && alpha.to<double>() == 1;
  return emit(type, {x[0], is_one ? x[1] : emit("Mul", {x[1], constant_like(x[1], alpha)})});
}

OnnxValue truncated(const OnnxValue& x) {
  return emit_where(compare("Greater", x, constant_like(x, 0)), emit("Floor", {x}), emit("Ceil", {x}));
}

// Returns the remainder with the dividend's sign. For integers, ONNX Runtime's Mod would compute that in
// float64.
OnnxValue truncated_remainder(const OnnxValue& x, const OnnxValue& y) {
  if (!is_integral(x.dtype)) return emit("Mod", {x, y}, {{"fmod", 1}});
  return emit("Sub", {x, emit("Mul", {emit("Div", {x, y}), y})});
}

// Whether rounding the quotient down differs from rounding it towards 0, which leaves `rest`.
OnnxValue floor_needs_correction(const OnnxValue& remainder, const OnnxValue& y) {
  const OnnxValue zero = constant_like(y, 0);
  const OnnxValue signs_differ = emit("Xor", {compare("Less", remainder, zero), compare("Less", y, zero)});
  return emit("And", {signs_differ, emit("Not", {compare("Equal", remainder, zero)})});
}

// Returns the remainder with the divisor's sign.
OnnxValue remainder_of(const OnnxValue& x, const OnnxValue& y) {
  if (is_integral(x.dtype)) return emit("Mod", {x, y});
  const OnnxValue remainder = truncated_remainder(x, y);
  return emit_where(floor_needs_correction(remainder, y), emit("Add", {remainder, y}), remainder);
}

// Python's x // y.
OnnxValue floor_quotient(const OnnxValue& x, const OnnxValue& y) {
  const OnnxValue quotient = emit("Div", {x, y});
  const OnnxValue remainder = truncated_remainder(x, y);
  const OnnxValue correction = cast(floor_needs_correction(remainder, y), x.dtype);
  if (is_integral(x.dtype)) return emit("Sub", {quotient, correction});
  // As in floor_div(), a tie goes to the lower integer. ONNX's Round would take the even one.
  const OnnxValue nearly_whole = emit("Sub", {emit("Div", {emit("Sub", {x, remainder}), y}), correction});
  const OnnxValue below = emit("Floor", {nearly_whole});
  const OnnxValue rounds_up = compare("Greater", emit("Sub", {nearly_whole, below}), constant_like(x, 0.5));
  const OnnxValue whole = emit("Add", {below, cast(rounds_up, x.dtype)});
  // The quotient is the result of a division by 0, and gives its sign to a result of 0.
  const OnnxValue zero = constant_like(x, 0);
  return emit_where(
      compare("Equal", y, zero), quotient,
      emit_where(emit("Not", {compare("Equal", whole, zero)}), whole, emit("Mul", {quotient, zero})));
}

OnnxValue is_between(const OnnxValue& x, int64_t low, int64_t high) {
  return emit("And", {compare("GreaterOrEqual", x, constant_like(x, low)),
                      compare("LessOrEqual", x, constant_like(x, high))});
}

// Returns 0 for an exponent that shifts every bit out.
OnnxValue power_of_two(const OnnxValue& exponent) {
  const OnnxValue fits = is_between(exponent, 0, 63);
  const OnnxValue bits = cast(emit_where(fits, exponent, constant_like(exponent, 0)), DType::uint64);
  return cast(emit("BitShift", {cast(fits, DType::uint64), bits}, {{"direction", "LEFT"}}), exponent.dtype);
}

// Divides by a power of two. 2^63 is not an int64, so the longest shifts take two divisions.
OnnxValue shifted_right(const OnnxValue& x, const OnnxValue& bits) {
  const OnnxValue is_short = is_between(bits, 0, 62);
  const OnnxValue shifted =
      floor_quotient(x, power_of_two(emit_where(is_short, bits, constant_like(bits, 62))));
  return floor_quotient(shifted, emit_where(is_short, constant_like(x, 1), constant_like(x, 2)));
}

// Computes the power by repeated squaring, as a runtime's Pow goes through float64.
OnnxValue integer_power(const OnnxValue& base, const OnnxValue& exponent) {
  const auto bit = [&](int bit_index) {
    return cast(emit("BitwiseAnd", {exponent, constant_like(exponent, int64_t{1} << bit_index)}),
                DType::bool_);
  };
  const OnnxValue one = constant_like(base, 1);
  OnnxValue square = base;
  OnnxValue power = emit_where(bit(0), base, one);
  for (int bit_index = 1; bit_index < 8 * itemsize(base.dtype) - 1; ++bit_index) {
    square = emit("Mul", {square, square});
    power = emit("Mul", {power, emit_where(bit(bit_index), square, one)});
  }
  // A negative power truncates to 0, unless the base is -1, 0 or 1.
  const OnnxValue is_fraction = emit(
      "And", {compare("Less", exponent, constant_like(exponent, 0)), emit("Not", {is_between(base, -1, 1)})});
  return emit_where(is_fraction, constant_like(base, 0), power);
}

Tensor as_floats(const Tensor& t) { return t.to(wide_type(float_type(t.dtype()))); }

// erfc(x). 1 - erf(x) loses its precision as x grows, so above kTail Laplace's continued fraction is used.
Tensor lower_erfc(const Tensor& x) {
  constexpr double kTail = 1.5;
  Tensor fraction = x;
  for (int term = x.dtype() == DType::float64 ? 96 : 24; term > 0; --term)
    fraction = x + scalar_tensor(term / 2.0, x.dtype()) / fraction;
  return where(x > kTail, exp(-square(x)) * std::numbers::inv_sqrtpi / fraction, 1 - erf(x));
}

// Divides by the longer side first, so that no square can overflow or underflow.
Tensor lower_hypot(const Tensor& a, const Tensor& b) {
  const Tensor is_first = a > b;
  const Tensor longer = where(is_first, a, b);
  const Tensor ratio = where(is_first, b, a) / masked_fill(longer, longer == 0, 1);
  return masked_fill(longer * sqrt(1 + square(ratio)), (a == INFINITY) | (b == INFINITY), INFINITY);
}

// atan2(y, x), which ONNX lacks.
Tensor lower_atan2(const Tensor& y, const Tensor& x) {
  const auto unit = [](const Tensor& t) { return copysign(ones_like(t), t); };
  // Neither 0 / 0 nor infinity / infinity has a value, but both have an angle.
  const Tensor slope =
      where(isinf(y) & isinf(x), unit(y) * unit(x), y / where((y == 0) & (x == 0), unit(x), x));
  const Tensor angle = atan(slope);
  return where(signbit(x), angle + unit(y) * std::numbers::pi, angle);
}

// Computes in float64, so that a power of the base gives a whole number in float32.
Tensor log_in_base(const Tensor& x, double base) { return log(x.to(DType::float64)) / std::log(base); }

// Lowers Python's arithmetic on sizes and other symbolic numbers.
OnnxValue lower_scalar_arithmetic(Arithmetic function, const Scalar& a, const Scalar& b, const Scalar& c) {
  using enum Arithmetic;
  const bool is_float =
      a.is_floating_point() || b.is_floating_point() || function == truediv || function == sqrt;
  const DType dtype = is_float ? DType::float64 : DType::int64;
  OnnxValue x = cast(a, dtype);
  const OnnxValue y = cast(b, dtype);
  // NOLINTBEGIN(bugprone-branch-clone)
  switch (function) {
    case pos:
    case to_int:
    case to_float:
      return x;
    case floor:
      return is_float ? emit("Floor", {x}) : x;
    case ceil:
      return is_float ? emit("Ceil", {x}) : x;
    case round:
      return is_float ? emit("Round", {x}) : x;
    case not_:
      return compare("Equal", x, constant_like(x, 0));
    case floordiv:
      return floor_quotient(x, y);
    case ceildiv:
      return emit("Neg", {floor_quotient(emit("Neg", {x}), y)});
    case mod:
      return remainder_of(x, y);
    case lshift:
      return emit("Mul", {x, power_of_two(y)});
    case rshift:
      return shifted_right(x, y);
    case pow:
      return emit("Pow", {cast(x, DType::float64), cast(y, DType::float64)});
    case ne:
      return emit("Not", {compare("Equal", x, y)});
    case if_else: {
      const DType chosen = b.is_floating_point() || c.is_floating_point() ? DType::float64 : DType::int64;
      return emit_where(cast(a, DType::bool_), cast(b, chosen), cast(c, chosen));
    }
    default:
      break;
  }
  // NOLINTEND(bugprone-branch-clone)
  static constexpr std::pair<Arithmetic, const char*> kTypes[] = {
    {neg, "Neg"},    {abs, "Abs"},          {sqrt, "Sqrt"},       {add, "Add"},       {sub, "Sub"},
    {mul, "Mul"},    {truediv, "Div"},      {and_, "BitwiseAnd"}, {or_, "BitwiseOr"}, {xor_, "BitwiseXor"},
    {max, "Max"},    {min, "Min"},          {eq, "Equal"},        {lt, "Less"},       {le, "LessOrEqual"},
    {gt, "Greater"}, {ge, "GreaterOrEqual"}};
  const auto* found = std::ranges::find(kTypes, function, &std::pair<Arithmetic, const char*>::first);
  require(found != std::end(kTypes));
  return emit(found->second, operand_count(function) == 1 ? OnnxValues{x} : OnnxValues{x, y}, {},
              function >= eq ? DType::bool_ : dtype);
}

constexpr Mapping kPointwise[] = {
  kDirect<op_abs, "Abs">,
  kDirect<op_neg, "Neg">,
  kDirect<op_reciprocal, "Reciprocal">,
  kDirect<op_sqrt, "Sqrt">,
  kDirect<op_exp, "Exp">,
  kDirect<op_log, "Log">,
  kDirect<op_sin, "Sin">,
  kDirect<op_cos, "Cos">,
  kDirect<op_tan, "Tan">,
  kDirect<op_asin, "Asin">,
  kDirect<op_acos, "Acos">,
  kDirect<op_atan, "Atan">,
  kDirect<op_sinh, "Sinh">,
  kDirect<op_cosh, "Cosh">,
  kDirect<op_tanh, "Tanh">,
  kDirect<op_asinh, "Asinh">,
  kDirect<op_acosh, "Acosh">,
  kDirect<op_atanh, "Atanh">,
  kDirect<op_erf, "Erf">,
  kDirect<op_hardswish, "HardSwish">,
  kDirect<op_mul_Tensor, "Mul">,
  kDirect<op_div_Tensor, "Div">,
  kDirect<op_maximum, "Max">,
  kDirect<op_minimum, "Min">,
  kRounding<op_ceil, "Ceil">,
  kRounding<op_floor, "Floor">,
  kRounding<op_round, "Round">,
  kComparison<op_eq_Tensor, "Equal">,
  kComparison<op_lt_Tensor, "Less">,
  kComparison<op_le_Tensor, "LessOrEqual">,
  // Taper's gt and ge give their operands in the opposite order.
  kComparison<op_gt_Tensor, "Less">,
  kComparison<op_ge_Tensor, "LessOrEqual">,
  kBitwise<op_bitwise_and_Tensor, "And", "BitwiseAnd">,
  kBitwise<op_bitwise_or_Tensor, "Or", "BitwiseOr">,
  kBitwise<op_bitwise_xor_Tensor, "Xor", "BitwiseXor">,

  rule<op_ne_Tensor>([](const auto& a) { return ~(a.self == a.other); }),
  rule<op_bitwise_not>([](const auto& a) {
    return a.self.dtype() == DType::bool_ ? emit("Not", {a.self})
                                          : emit("BitwiseNot", {to_working_type(a.self)});
  }),
  rule<op_bitwise_left_shift_Tensor>([](const auto& a) {
    const OnnxValues x = operands<op_bitwise_left_shift_Tensor>(a);
    return emit("Mul", {x[0], power_of_two(x[1])});
  }),
  rule<op_bitwise_right_shift_Tensor>([](const auto& a) {
    const OnnxValues x = operands<op_bitwise_right_shift_Tensor>(a);
    return shifted_right(cast(x[0], DType::int64), cast(x[1], DType::int64));
  }),
  rule<op_where_self>([](const auto& a) {
    const OnnxValues x = operands<op_where_self>(a);
    return emit_where(x[0], x[1], x[2]);
  }),
  rule<op_add_Tensor>([](const auto& a) { return scaled_sum("Add", operands<op_add_Tensor>(a), a.alpha); }),
  rule<op_sub_Tensor>([](const op_sub_Tensor::Args& a) {
    return scaled_sum("Sub", operands<op_add_Tensor>({{}, a.self, a.other, 1}), a.alpha);
  }),
  rule<op_addcmul>([](const auto& a) {
    const OnnxValues x = operands<op_addcmul>(a);
    return scaled_sum("Add", {x[0], emit("Mul", {x[1], x[2]})}, a.value);
  }),
  rule<op_sign>([](const auto& a) {
    const OnnxValue x = to_working_type(a.self);
    OnnxValue sign = emit("Sign", {x});
    return is_integral(x.dtype) ? sign : emit_where(is_nan(x), constant_like(x, 0), sign);
  }),
  rule<op_pow_Tensor_Tensor>([](const auto& a) {
    const OnnxValues x = operands<op_pow_Tensor_Tensor>(a);
    return is_integral(x[0].dtype) ? integer_power(x[0], x[1]) : emit("Pow", x);
  }),
  // The square of an integer is one multiplication. Other powers go through the ref.
  rule<op_pow_Tensor_Scalar>([](const op_pow_Tensor_Scalar::Args& a) {
    require(is_integral(a.self.dtype()) && a.exponent.is_integer() && a.exponent.to<int64_t>() == 2);
    return emit("Mul", {to_working_type(a.self), to_working_type(a.self)});
  }),
  rule<op_fmod_Tensor>([](const auto& a) {
    const OnnxValues x = operands<op_fmod_Tensor>(a);
    return truncated_remainder(x[0], x[1]);
  }),
  rule<op_remainder_Tensor>([](const auto& a) {
    const OnnxValues x = operands<op_remainder_Tensor>(a);
    return remainder_of(x[0], x[1]);
  }),
  rule<op_div_Tensor_mode>([](const auto& a) {
    const OnnxValues x = operands<op_div_Tensor_mode>(a);
    if (a.rounding_mode == "floor") return floor_quotient(x[0], x[1]);
    return a.rounding_mode && !is_integral(x[0].dtype) ? truncated(emit("Div", x)) : emit("Div", x);
  }),
  rule<op_trunc>(
      [](const auto& a) { return is_integral(a.self.dtype()) ? OnnxValue(a.self) : truncated(a.self); }),
  rule<op_rsqrt>([](const auto& a) { return reciprocal(sqrt(a.self)); }),
  rule<op_log2>([](const auto& a) { return log_in_base(a.self, 2); }),
  rule<op_log10>([](const auto& a) { return log_in_base(a.self, 10); }),
  rule<op_erfc>([](const auto& a) { return lower_erfc(as_floats(a.self)); }),
  // expm1 and log1p use their Taylor series near 0, to keep their precision there.
  rule<op_expm1>([](const auto& a) {
    const Tensor x = as_floats(a.self);
    return where(abs(x) < 0.01, x * (1 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x / 120)))), exp(x) - 1);
  }),
  rule<op_log1p>([](const auto& a) {
    const Tensor x = as_floats(a.self);
    return where(abs(x) < 0.01, x * (1 - x * (0.5 - x * (1.0 / 3 - x * (0.25 - x * (0.2 - x / 6))))),
                 log(1 + x));
  }),
  // The reciprocal of -0 is minus infinity, which shows the sign of a zero.
  rule<op_signbit>([](const auto& a) { return (a.self < 0) | (reciprocal(as_floats(a.self)) < 0); }),
  rule<op_copysign_Tensor>(
      [](const auto& a) { return abs(as_floats(a.self)) * where(signbit(a.other), -1, 1); }),
  rule<op_hypot>([](const auto& a, const Tensor& out) {
    const DType dtype = wide_type(out.dtype());
    return lower_hypot(abs(a.self.to(dtype)), abs(a.other.to(dtype)));
  }),
  rule<op_atan2>([](const auto& a, const Tensor& out) {
    const DType dtype = wide_type(out.dtype());
    return lower_atan2(a.self.to(dtype), a.other.to(dtype));
  }),

  rule<op_relu>([](const auto& a) {
    require(!is_integral(a.self.dtype()));
    return emit("Relu", {a.self});
  }),
  rule<op_clamp>([](const auto& a, const Tensor& out) {
    require(!is_integral(out.dtype()) && op_clamp::op.rules->accepts(a));
    const OnnxValue x = cast(a.self, held_type(out.dtype()));
    return emit("Clip", {x, a.min ? constant_like(x, *a.min) : constant_like(x, -INFINITY),
                         a.max ? constant_like(x, *a.max) : constant_like(x, INFINITY)});
  }),
  rule<op_leaky_relu>([](const op_leaky_relu::Args& a) {
    return emit("LeakyRelu", {a.self}, {{"alpha", a.negative_slope.to<double>()}});
  }),
  // ONNX Runtime's Sigmoid has an absolute error of 1e-7, which suits an activation but not a small
  // probability.
  rule<op_sigmoid>([](const auto& a) { return reciprocal(1 + exp(-as_floats(a.self))); }),
  rule<op_silu>([](const auto& a) { return emit("Mul", {a.self, emit("Sigmoid", {a.self})}); }),
  rule<op_hardsigmoid>(
      [](const auto& a) { return emit("HardSigmoid", {a.self}, {{"alpha", 1.0 / 6}, {"beta", 0.5}}); }),
  rule<op_gelu>([](const auto& a) {
    return emit("Gelu", {a.self}, {{"approximate", a.approximate == "tanh" ? "tanh" : "none"}});
  }),
  rule<op_softplus>([](const op_softplus::Args& a) {
    const OnnxValue x = a.self;
    const OnnxValue z = emit("Mul", {x, constant_like(x, a.beta)});
    return emit_where(compare("Greater", z, constant_like(x, a.threshold)), x,
                      emit("Div", {emit("Softplus", {z}), constant_like(x, a.beta)}));
  }),

  rule<op_arithmetic>([](const auto& a) {
    return lower_scalar_arithmetic(static_cast<Arithmetic>(a.function), a.a, a.b, a.c);
  }),
  rule<op_sym_numel>([](const auto& a) { return Scalar(numel_of(a.self)); }),
  rule<op_sym_size_int>([](const auto& a) {
    if (is_fixed(a.self, a.dim)) return OnnxValue(Scalar(a.self.size(a.dim)));
    return emit("Gather", {shape_of(a.self), Scalar(wrap_dim(a.dim, a.self.dim()))});
  }),
  rule<op__local_scalar_dense>(
      [](const auto& a) { return emit("Gather", {reshaped(a.self, Shape{-1}), Scalar(0)}); }),
};

}  // namespace

std::span<const Mapping> pointwise_mappings() { return kPointwise; }

}  // namespace taper::detail::onnx
