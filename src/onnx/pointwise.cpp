// The mappings of pointwise operators, and of arithmetic on numbers.
#include <numbers>

#include "onnx/mapping.h"

namespace taper::detail::onnx {
namespace {

// The operands of a pointwise operator, in the type that it computes in.
template <class O>
Names operands(const typename O::Args& a) {
  const Map map = O::op.rules->map(a);
  const size_t first = map.promotion == Promotion::condition ? 1 : 0;
  DType dtype = result_type(std::span(map.operands).subspan(first));
  if (map.promotion == Promotion::to_float) dtype = float_type(dtype);
  // A number need not fit in float16.
  if (std::ranges::any_of(map.operands, [](const Tensor* t) { return t && is_wrapped(*t); }))
    dtype = wide_type(dtype);
  Names names;
  for (const Tensor* t : map.operands) {
    if (!t) continue;
    names.push_back(names.size() < first ? cast(*t, DType::bool_) : working(cast(*t, held_type(dtype))));
  }
  return names;
}

Name like(const Name& x, const Scalar& number) { return cast(number, x.dtype); }
Name test(const char* type, const Name& x, const Name& y) { return node(type, {x, y}, {}, DType::bool_); }
Name choose(const Name& condition, const Name& x, const Name& y) {
  return node("Where", {condition, x, y}, {}, x.dtype);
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
  return choose(test("Less", x, like(x, 0)), node("Ceil", {x}), node("Floor", {x}));
}

// With the divisor's sign.
Name remainder_of(const Name& x, const Name& y) {
  if (is_integral(x.dtype)) return node("Mod", {x, y});
  const Name rest = node("Mod", {x, y}, {{"fmod", 1}});
  return choose(test("Less", node("Mul", {node("Sign", {rest}), y}), like(x, 0)), node("Add", {rest, y}),
                rest);
}

Name floor_quotient(const Name& x, const Name& y) {
  const Name whole = node("Div", {node("Sub", {x, remainder_of(x, y)}), y});
  return is_integral(x.dtype) ? whole : node("Round", {whole});
}

Name power_of_two(const Name& exponent) {
  return cast(node("BitShift", {cast(Scalar(1), DType::uint64), cast(exponent, DType::uint64)},
                   {{"direction", "LEFT"}}),
              exponent.dtype);
}

Tensor as_floats(const Tensor& t) { return t.to(wide_type(float_type(t.dtype()))); }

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
      return floor_quotient(x, power_of_two(y));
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
  kSame<op_sign, "Sign">,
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
  kSame<op_sigmoid, "Sigmoid">,
  kSame<op_hardswish, "HardSwish">,
  kSame<op_mul_Tensor, "Mul">,
  kSame<op_div_Tensor, "Div">,
  kSame<op_pow_Tensor_Tensor, "Pow">,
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
    return floor_quotient(cast(x[0], DType::int64),
                          power_of_two(node("Min", {cast(x[1], DType::int64), Scalar(62)})));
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
  rule<op_fmod_Tensor>([](const auto& a) { return node("Mod", operands<op_fmod_Tensor>(a), {{"fmod", 1}}); }),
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
  rule<op_log2>([](const auto& a) { return log(as_floats(a.self)) * std::numbers::log2e; }),
  rule<op_log10>([](const auto& a) { return log(as_floats(a.self)) * std::numbers::log10e; }),
  rule<op_erfc>([](const auto& a) { return 1 - erf(as_floats(a.self)); }),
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
  rule<op_copysign_Tensor>([](const auto& a) { return abs(a.self) * where(signbit(a.other), -1, 1); }),
  rule<op_hypot>([](const auto& a) { return sqrt(square(as_floats(a.self)) + square(as_floats(a.other))); }),
  rule<op_atan2>([](const auto& a, const Tensor& out) {
    const Tensor y = a.self.to(wide_type(out.dtype()));
    const Tensor x = a.other.to(y.dtype());
    const Tensor angle = where(y == 0, y, atan(y / x));
    return where(signbit(x), angle + copysign(full_like(y, std::numbers::pi), y), angle);
  }),

  rule<op_relu>([](const auto& a) { return require(!is_integral(a.self.dtype())), node("Relu", {a.self}); }),
  rule<op_clamp>([](const auto& a, const Tensor& out) {
    require(!is_integral(out.dtype()) && op_clamp::op.rules->accepts(a));
    const Name x = cast(a.self, held_type(out.dtype()));
    return node("Clip", {x, a.min ? like(x, *a.min) : like(x, -INFINITY),
                         a.max ? like(x, *a.max) : like(x, INFINITY)});
  }),
  rule<op_leaky_relu>([](const op_leaky_relu::Args& a) {
    return node("LeakyRelu", {a.self}, {{"alpha", a.negative_slope.to<double>()}});
  }),
  rule<op_silu>([](const auto& a) { return a.self * sigmoid(a.self); }),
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
