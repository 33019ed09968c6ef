// The mappings of pointwise operators, and of arithmetic on numbers.
#include <numbers>

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "formats/onnx/mapping.h"

namespace taper::detail::onnx {
namespace {

// The operands of a pointwise operator, in the type that it computes in.
template <class O>
Names operands(const typename O::Args& a) {
  const Map map = O::op.rules->map(a);
  const size_t first = map.promotion == Promotion::condition ? 1 : 0;
  DType common = result_type(std::span(map.operands).subspan(first));
  if (map.promotion == Promotion::to_float) common = float_type(common);
  // Arithmetic on 16-bit floats takes a number as it is, where a comparison or a remainder rounds it.
  const bool keeps_numbers =
      map.promotion != Promotion::to_bool && map.step != PointwiseOp::fmod &&
      map.step != PointwiseOp::remainder &&
      std::ranges::any_of(map.operands, [](const Tensor* t) { return t && is_wrapped(*t); });
  const DType dtype = keeps_numbers ? wide_type(common) : held_type(common);
  Names names;
  for (const Tensor* t : map.operands) {
    if (!t) continue;
    if (names.size() < first) {
      names.push_back(cast(*t, DType::bool_));
      continue;
    }
    const bool is_exact = t->dtype() == common || (keeps_numbers && is_wrapped(*t));
    names.push_back(working(cast(is_exact ? Name(*t) : cast(*t, common), dtype)));
  }
  return names;
}

template <size_t kLength>
struct Word {
  constexpr Word(const char (&literal)[kLength]) { std::copy_n(literal, kLength, text); }
  char text[kLength]{};
};

// The operator is that one of ONNX's.
template <class O, Word kType>
constexpr Mapping kSame = rule<O>([](const typename O::Args& a) { return node(kType.text, operands<O>(a)); });
template <class O, Word kType>
constexpr Mapping kRounding = rule<O>([](const typename O::Args& a) {
  return is_integral(a.self.dtype()) ? Name(a.self) : node(kType.text, {a.self});
});
template <class O, Word kType>
constexpr Mapping kComparison =
    rule<O>([](const typename O::Args& a) { return node(kType.text, operands<O>(a), {}, DType::bool_); });
template <class O, Word kOnBools, Word kOnIntegers>
constexpr Mapping kBitwise = rule<O>([](const typename O::Args& a, const Tensor& out) {
  return out.dtype() == DType::bool_ ? node(kOnBools.text, {a.self, a.other})
                                     : node(kOnIntegers.text, operands<O>(a));
});

Name scaled_sum(const char* type, const Names& x, const Scalar& alpha) {
  const bool is_one = alpha.id_() == kNoSymbol && alpha.to<double>() == 1;
  return node(type, {x[0], is_one ? x[1] : node("Mul", {x[1], like(x[1], alpha)})});
}

Name truncated(const Name& x) {
  return choose(test("Greater", x, like(x, 0)), node("Floor", {x}), node("Ceil", {x}));
}

// With the dividend's sign. ONNX Runtime would take that of integers in float64.
Name truncated_remainder(const Name& x, const Name& y) {
  if (!is_integral(x.dtype)) return node("Mod", {x, y}, {{"fmod", 1}});
  return node("Sub", {x, node("Mul", {node("Div", {x, y}), y})});
}

// Whether rounding the quotient down differs from rounding it towards 0, which leaves `rest`.
Name floor_is_lower(const Name& rest, const Name& y) {
  const Name zero = like(y, 0);
  const Name signs_differ = node("Xor", {test("Less", rest, zero), test("Less", y, zero)});
  return node("And", {signs_differ, node("Not", {test("Equal", rest, zero)})});
}

// With the divisor's sign.
Name remainder_of(const Name& x, const Name& y) {
  if (is_integral(x.dtype)) return node("Mod", {x, y});
  const Name rest = truncated_remainder(x, y);
  return choose(floor_is_lower(rest, y), node("Add", {rest, y}), rest);
}

Name floor_quotient(const Name& x, const Name& y) {
  const Name quotient = node("Div", {x, y});
  const Name rest = truncated_remainder(x, y);
  const Name correction = cast(floor_is_lower(rest, y), x.dtype);
  if (is_integral(x.dtype)) return node("Sub", {quotient, correction});
  const Name whole = node("Sub", {node("Round", {node("Div", {node("Sub", {x, rest}), y})}), correction});
  // The quotient is the result of a division by 0, and gives its sign to a result of 0.
  const Name zero = like(x, 0);
  return choose(test("Equal", y, zero), quotient,
                choose(node("Not", {test("Equal", whole, zero)}), whole, node("Mul", {quotient, zero})));
}

Name is_between(const Name& x, int64_t low, int64_t high) {
  return node("And", {test("GreaterOrEqual", x, like(x, low)), test("LessOrEqual", x, like(x, high))});
}

// It is 0 for an exponent that shifts every bit out.
Name power_of_two(const Name& exponent) {
  const Name fits = is_between(exponent, 0, 63);
  const Name bits = cast(choose(fits, exponent, like(exponent, 0)), DType::uint64);
  return cast(node("BitShift", {cast(fits, DType::uint64), bits}, {{"direction", "LEFT"}}), exponent.dtype);
}

// 2^63 is no int64, so the longest shifts are made in two.
Name shifted_right(const Name& x, const Name& bits) {
  const Name is_short = is_between(bits, 0, 62);
  const Name shifted = floor_quotient(x, power_of_two(choose(is_short, bits, like(bits, 62))));
  return floor_quotient(shifted, choose(is_short, like(x, 1), like(x, 2)));
}

// By squaring, since a runtime's Pow goes through float64.
Name integer_power(const Name& base, const Name& exponent) {
  const auto bit = [&](int place) {
    return cast(node("BitwiseAnd", {exponent, like(exponent, int64_t{1} << place)}), DType::bool_);
  };
  const Name one = like(base, 1);
  Name square = base;
  Name power = choose(bit(0), base, one);
  for (int place = 1; place < 8 * itemsize(base.dtype) - 1; ++place) {
    square = node("Mul", {square, square});
    power = node("Mul", {power, choose(bit(place), square, one)});
  }
  const Name is_fraction =
      node("And", {test("Less", exponent, like(exponent, 0)), node("Not", {is_between(base, -1, 1)})});
  return choose(is_fraction, like(base, 0), power);
}

Tensor as_floats(const Tensor& t) { return t.to(wide_type(float_type(t.dtype()))); }

// 1 - erf(x) cancels as x grows, so there Laplace's continued fraction takes over.
Tensor complementary_error(const Tensor& x) {
  constexpr double kTail = 1.5;
  Tensor fraction = x;
  for (int term = x.dtype() == DType::float64 ? 96 : 24; term > 0; --term)
    fraction = x + scalar_tensor(term / 2.0, x.dtype()) / fraction;
  return where(x > kTail, exp(-square(x)) * std::numbers::inv_sqrtpi / fraction, 1 - erf(x));
}

// No square can overflow or underflow.
Tensor hypotenuse(const Tensor& a, const Tensor& b) {
  const Tensor is_first = a > b;
  const Tensor longer = where(is_first, a, b);
  const Tensor ratio = where(is_first, b, a) / masked_fill(longer, longer == 0, 1);
  return masked_fill(longer * sqrt(1 + square(ratio)), (a == INFINITY) | (b == INFINITY), INFINITY);
}

Tensor angle_of(const Tensor& y, const Tensor& x) {
  const auto unit = [](const Tensor& t) { return copysign(ones_like(t), t); };
  // Neither 0 / 0 nor infinity / infinity has a value, but both have an angle.
  const Tensor slope =
      where(isinf(y) & isinf(x), unit(y) * unit(x), y / where((y == 0) & (x == 0), unit(x), x));
  const Tensor angle = atan(slope);
  return where(signbit(x), angle + unit(y) * std::numbers::pi, angle);
}

// In float64, so that a power of the base gives a whole number in float32.
Tensor logarithm(const Tensor& x, double base) { return log(x.to(DType::float64)) / std::log(base); }

Name calculation(Arithmetic function, const Scalar& a, const Scalar& b, const Scalar& c) {
  using enum Arithmetic;
  const bool is_real =
      a.is_floating_point() || b.is_floating_point() || function == truediv || function == sqrt;
  const DType dtype = is_real ? DType::float64 : DType::int64;
  Name x = cast(a, dtype);
  const Name y = cast(b, dtype);
  // NOLINTBEGIN(bugprone-branch-clone)
  switch (function) {
    case pos:
    case to_int:
    case to_float:
      return x;
    case floor:
      return is_real ? node("Floor", {x}) : x;
    case ceil:
      return is_real ? node("Ceil", {x}) : x;
    case round:
      return is_real ? node("Round", {x}) : x;
    case not_:
      return test("Equal", x, like(x, 0));
    case floordiv:
      return floor_quotient(x, y);
    case ceildiv:
      return node("Neg", {floor_quotient(node("Neg", {x}), y)});
    case mod:
      return remainder_of(x, y);
    case lshift:
      return node("Mul", {x, power_of_two(y)});
    case rshift:
      return shifted_right(x, y);
    case pow:
      return node("Pow", {cast(x, DType::float64), cast(y, DType::float64)});
    case ne:
      return node("Not", {test("Equal", x, y)});
    case if_else: {
      const DType chosen = b.is_floating_point() || c.is_floating_point() ? DType::float64 : DType::int64;
      return choose(cast(a, DType::bool_), cast(b, chosen), cast(c, chosen));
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
  return node(found->second, operand_count(function) == 1 ? Names{x} : Names{x, y}, {},
              function >= eq ? DType::bool_ : dtype);
}

constexpr Mapping kPointwise[] = {
  kSame<op_abs, "Abs">,
  kSame<op_neg, "Neg">,
  kSame<op_reciprocal, "Reciprocal">,
  kSame<op_sqrt, "Sqrt">,
  kSame<op_exp, "Exp">,
  kSame<op_log, "Log">,
  kSame<op_sin, "Sin">,
  kSame<op_cos, "Cos">,
  kSame<op_tan, "Tan">,
  kSame<op_asin, "Asin">,
  kSame<op_acos, "Acos">,
  kSame<op_atan, "Atan">,
  kSame<op_sinh, "Sinh">,
  kSame<op_cosh, "Cosh">,
  kSame<op_tanh, "Tanh">,
  kSame<op_asinh, "Asinh">,
  kSame<op_acosh, "Acosh">,
  kSame<op_atanh, "Atanh">,
  kSame<op_erf, "Erf">,
  kSame<op_hardswish, "HardSwish">,
  kSame<op_mul_Tensor, "Mul">,
  kSame<op_div_Tensor, "Div">,
  kSame<op_maximum, "Max">,
  kSame<op_minimum, "Min">,
  kRounding<op_ceil, "Ceil">,
  kRounding<op_floor, "Floor">,
  kRounding<op_round, "Round">,
  kComparison<op_eq_Tensor, "Equal">,
  kComparison<op_lt_Tensor, "Less">,
  kComparison<op_le_Tensor, "LessOrEqual">,
  // These two exchange their operands.
  kComparison<op_gt_Tensor, "Less">,
  kComparison<op_ge_Tensor, "LessOrEqual">,
  kBitwise<op_bitwise_and_Tensor, "And", "BitwiseAnd">,
  kBitwise<op_bitwise_or_Tensor, "Or", "BitwiseOr">,
  kBitwise<op_bitwise_xor_Tensor, "Xor", "BitwiseXor">,

  rule<op_ne_Tensor>([](const auto& a) { return ~(a.self == a.other); }),
  rule<op_bitwise_not>([](const auto& a) {
    return a.self.dtype() == DType::bool_ ? node("Not", {a.self}) : node("BitwiseNot", {working(a.self)});
  }),
  rule<op_bitwise_left_shift_Tensor>([](const auto& a) {
    const Names x = operands<op_bitwise_left_shift_Tensor>(a);
    return node("Mul", {x[0], power_of_two(x[1])});
  }),
  rule<op_bitwise_right_shift_Tensor>([](const auto& a) {
    const Names x = operands<op_bitwise_right_shift_Tensor>(a);
    return shifted_right(cast(x[0], DType::int64), cast(x[1], DType::int64));
  }),
  rule<op_where_self>([](const auto& a) {
    const Names x = operands<op_where_self>(a);
    return choose(x[0], x[1], x[2]);
  }),
  rule<op_add_Tensor>([](const auto& a) { return scaled_sum("Add", operands<op_add_Tensor>(a), a.alpha); }),
  rule<op_sub_Tensor>([](const op_sub_Tensor::Args& a) {
    return scaled_sum("Sub", operands<op_add_Tensor>({{}, a.self, a.other, 1}), a.alpha);
  }),
  rule<op_addcmul>([](const auto& a) {
    const Names x = operands<op_addcmul>(a);
    return scaled_sum("Add", {x[0], node("Mul", {x[1], x[2]})}, a.value);
  }),
  rule<op_sign>([](const auto& a) {
    const Name x = working(a.self);
    Name sign = node("Sign", {x});
    return is_integral(x.dtype) ? sign : choose(is_nan(x), like(x, 0), sign);
  }),
  rule<op_pow_Tensor_Tensor>([](const auto& a) {
    const Names x = operands<op_pow_Tensor_Tensor>(a);
    return is_integral(x[0].dtype) ? integer_power(x[0], x[1]) : node("Pow", x);
  }),
  rule<op_pow_Tensor_Scalar>([](const op_pow_Tensor_Scalar::Args& a) {  // Squares need no such loop.
    require(is_integral(a.self.dtype()) && a.exponent.is_integer() && a.exponent.to<int64_t>() == 2);
    return node("Mul", {working(a.self), working(a.self)});
  }),
  rule<op_fmod_Tensor>([](const auto& a) {
    const Names x = operands<op_fmod_Tensor>(a);
    return truncated_remainder(x[0], x[1]);
  }),
  rule<op_remainder_Tensor>([](const auto& a) {
    const Names x = operands<op_remainder_Tensor>(a);
    return remainder_of(x[0], x[1]);
  }),
  rule<op_div_Tensor_mode>([](const auto& a) {
    const Names x = operands<op_div_Tensor_mode>(a);
    if (a.rounding_mode == "floor") return floor_quotient(x[0], x[1]);
    return a.rounding_mode && !is_integral(x[0].dtype) ? truncated(node("Div", x)) : node("Div", x);
  }),
  rule<op_trunc>(
      [](const auto& a) { return is_integral(a.self.dtype()) ? Name(a.self) : truncated(a.self); }),
  rule<op_rsqrt>([](const auto& a) { return reciprocal(sqrt(a.self)); }),
  rule<op_log2>([](const auto& a) { return logarithm(a.self, 2); }),
  rule<op_log10>([](const auto& a) { return logarithm(a.self, 10); }),
  rule<op_erfc>([](const auto& a) { return complementary_error(as_floats(a.self)); }),
  // These two keep their precision near 0.
  rule<op_expm1>([](const auto& a) {
    const Tensor x = as_floats(a.self);
    return where(abs(x) < 0.01, x * (1 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x / 120)))), exp(x) - 1);
  }),
  rule<op_log1p>([](const auto& a) {
    const Tensor x = as_floats(a.self);
    return where(abs(x) < 0.01, x * (1 - x * (0.5 - x * (1.0 / 3 - x * (0.25 - x * (0.2 - x / 6))))),
                 log(1 + x));
  }),
  rule<op_signbit>([](const auto& a) { return (a.self < 0) | (reciprocal(as_floats(a.self)) < 0); }),
  rule<op_copysign_Tensor>(
      [](const auto& a) { return abs(as_floats(a.self)) * where(signbit(a.other), -1, 1); }),
  rule<op_hypot>([](const auto& a, const Tensor& out) {
    const DType dtype = wide_type(out.dtype());
    return hypotenuse(abs(a.self.to(dtype)), abs(a.other.to(dtype)));
  }),
  rule<op_atan2>([](const auto& a, const Tensor& out) {
    const DType dtype = wide_type(out.dtype());
    return angle_of(a.self.to(dtype), a.other.to(dtype));
  }),

  rule<op_relu>([](const auto& a) {
    require(!is_integral(a.self.dtype()));
    return node("Relu", {a.self});
  }),
  rule<op_clamp>([](const auto& a, const Tensor& out) {
    require(!is_integral(out.dtype()) && op_clamp::op.rules->accepts(a));
    const Name x = cast(a.self, held_type(out.dtype()));
    return node("Clip", {x, a.min ? like(x, *a.min) : like(x, -INFINITY),
                         a.max ? like(x, *a.max) : like(x, INFINITY)});
  }),
  rule<op_leaky_relu>([](const op_leaky_relu::Args& a) {
    return node("LeakyRelu", {a.self}, {{"alpha", a.negative_slope.to<double>()}});
  }),
  // ONNX Runtime's Sigmoid is good to 1e-7 of 1, which suits an activation but not a small probability.
  rule<op_sigmoid>([](const auto& a) { return reciprocal(1 + exp(-as_floats(a.self))); }),
  rule<op_silu>([](const auto& a) { return node("Mul", {a.self, node("Sigmoid", {a.self})}); }),
  rule<op_hardsigmoid>(
      [](const auto& a) { return node("HardSigmoid", {a.self}, {{"alpha", 1.0 / 6}, {"beta", 0.5}}); }),
  rule<op_gelu>([](const auto& a) {
    return node("Gelu", {a.self}, {{"approximate", a.approximate == "tanh" ? "tanh" : "none"}});
  }),
  rule<op_softplus>([](const op_softplus::Args& a) {
    const Name x = a.self;
    const Name z = node("Mul", {x, like(x, a.beta)});
    return choose(test("Greater", z, like(x, a.threshold)), x,
                  node("Div", {node("Softplus", {z}), like(x, a.beta)}));
  }),

  rule<op_arithmetic>(
      [](const auto& a) { return calculation(static_cast<Arithmetic>(a.function), a.a, a.b, a.c); }),
  rule<op_sym_numel>([](const auto& a) { return Scalar(numel_of(a.self)); }),
  rule<op_sym_size_int>([](const auto& a) {
    if (is_fixed(a.self, a.dim)) return Name(Scalar(a.self.size(a.dim)));
    return node("Gather", {shape_of(a.self), Scalar(wrap_dim(a.dim, a.self.dim()))});
  }),
  rule<op__local_scalar_dense>(
      [](const auto& a) { return node("Gather", {reshaped(a.self, Shape{-1}), Scalar(0)}); }),
};

}  // namespace

std::span<const Mapping> pointwise_mappings() { return kPointwise; }

}  // namespace taper::detail::onnx
