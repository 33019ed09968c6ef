// The loops of the pointwise operations, in float32 and in float64.
#include "backends/cpu/simd/double_math.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// The operation's two constants, in every lane.
template <class X>
struct ConstantVectors {
  X p;
  X q;
};

// Applies F to each vector of the rows. F takes the constants, and then one to three vectors.
template <class T, class F>
HWY_FLATTEN void run_loop(const PointwiseArgs& args) {
  using X = Vector<T>;
  const ConstantVectors<X> k{splat<T>(static_cast<T>(args.constants.real[0])),
                             splat<T>(static_cast<T>(args.constants.real[1]))};
  auto* out = static_cast<T*>(args.out);
  const auto* a = static_cast<const T*>(args.in[0].data);
  const auto* b = static_cast<const T*>(args.in[1].data);
  const auto* c = static_cast<const T*>(args.in[2].data);
  const int64_t count = args.count;
  // A broadcast operand has one vector for a whole row. Its mask of 0 turns every index into 0, with no
  // branch.
  const std::array<int64_t, 3> mask{-int64_t{args.in[0].wide}, -int64_t{args.in[1].wide},
                                    -int64_t{args.in[2].wide}};
  for (int64_t rows = args.rows; rows > 0; --rows) {
    store_all(out, count, [&](int64_t i, int64_t n) {
      const X x = load(a + (i & mask[0]), n);
      if constexpr (std::is_invocable_v<F, const ConstantVectors<X>&, X>)
        return F{}(k, x);
      else if constexpr (std::is_invocable_v<F, const ConstantVectors<X>&, X, X>)
        return F{}(k, x, load(b + (i & mask[1]), n));
      else
        return F{}(k, x, load(b + (i & mask[1]), n), load(c + (i & mask[2]), n));
    });
    out += args.stride;
    a += args.in[0].stride;
    b += args.in[1].stride;
    c += args.in[2].stride;
  }
}

// Returns the loop over a lambda, which must be generic. A lambda that is not generic converts to a function
// pointer through a thunk, and the compiler would build that thunk without the target's instructions.
template <class T, class F>
PointwiseFunction loop(F /*unused*/) {
  return &run_loop<T, F>;
}

template <class T>
HWY_INLINE Vector<T> one_or_zero(hn::Mask<hn::ScalableTag<T>> mask) {
  return hn::IfThenElseZero(mask, splat<T>(1));
}
template <class X, class T = hn::TFromV<X>>
HWY_INLINE X hardsigmoid(X x) {
  return clamp(x + splat<T>(3), splat<T>(0), splat<T>(6)) * splat<T>(T{1} / 6);
}

HWY_INLINE Vector<double> silu(Vector<double> x) { return x * sigmoid(x); }
using TAPER_ISA::silu;

// Highway's emulated target loses the sign of a value that rounds to 0.
template <class X>
HWY_INLINE X with_sign_of(X rounded, X x) {
  return HWY_TARGET == HWY_EMU128 ? hn::CopySign(rounded, x) : rounded;
}

// log(1 + x). The second term restores what was lost when 1 + x was rounded.
template <class X, class T = hn::TFromV<X>>
HWY_INLINE X log_of_one_plus(X x) {
  const X u = x + splat<T>(1);
  const auto ordinary = hn::And(u > splat<T>(0), u < splat<T>(kInfinity));
  const X result = log(u) + hn::IfThenElseZero(ordinary, (x - (u - splat<T>(1))) / u);
  return hn::IfThenElse(x == splat<T>(0), x, result);
}

// Computes exp(exponent * log(base)) in float64. If a lane of that is NaN, or a base has its sign bit set,
// the whole vector goes to std::pow instead.
HWY_INLINE V power(V base, V exponent) {
  const hn::Half<Floats> half;
  const auto part = [&](auto a, auto b) {
    return hn::DemoteTo(half, exp(hn::PromoteTo(kD, b) * log(hn::PromoteTo(kD, a))));
  };
  const V result = hn::Combine(kF, part(hn::UpperHalf(half, base), hn::UpperHalf(half, exponent)),
                               part(hn::LowerHalf(half, base), hn::LowerHalf(half, exponent)));
  if (hn::AllFalse(kF, hn::Or(hn::IsNaN(result), hn::CopySign(splat(1), base) < splat(0)))) return result;
  float a[kLanes];
  float b[kLanes];
  store(base, a);
  store(exponent, b);
  for (int64_t i = 0; i < kLanes; ++i) a[i] = static_cast<float>(std::pow(double{a[i]}, double{b[i]}));
  return load(a);
}

// The operations that have loops in both types.
template <class T>
PointwiseFunction find_loop(PointwiseOp op) {
  using X = Vector<T>;
  switch (op) {
    case PointwiseOp::identity:
      return loop<T>([](auto&, X x) { return x; });
    case PointwiseOp::abs:
      return loop<T>([](auto&, X x) { return hn::Abs(x); });
    case PointwiseOp::neg:
      return loop<T>([](auto&, X x) { return hn::Neg(x); });
    case PointwiseOp::sign:
      return loop<T>(
          [](auto&, X x) { return one_or_zero<T>(x > splat<T>(0)) - one_or_zero<T>(x < splat<T>(0)); });
    case PointwiseOp::ceil:
      return loop<T>([](auto&, X x) { return with_sign_of(hn::Ceil(x), x); });
    case PointwiseOp::floor:
      return loop<T>([](auto&, X x) { return with_sign_of(hn::Floor(x), x); });
    case PointwiseOp::round:
      return loop<T>([](auto&, X x) { return with_sign_of(hn::Round(x), x); });
    case PointwiseOp::trunc:
      return loop<T>([](auto&, X x) { return with_sign_of(hn::Trunc(x), x); });
    case PointwiseOp::reciprocal:
      return loop<T>([](auto&, X x) { return splat<T>(1) / x; });
    case PointwiseOp::sqrt:
      return loop<T>([](auto&, X x) { return hn::Sqrt(x); });
    case PointwiseOp::rsqrt:
      return loop<T>([](auto&, X x) { return splat<T>(1) / hn::Sqrt(x); });
    case PointwiseOp::square:
      return loop<T>([](auto&, X x) { return x * x; });
    case PointwiseOp::cube:
      return loop<T>([](auto&, X x) { return x * x * x; });
    case PointwiseOp::exp:
      return loop<T>([](auto&, X x) { return exp(x); });
    case PointwiseOp::log:
      return loop<T>([](auto&, X x) { return log(x); });
    case PointwiseOp::log1p:
      return loop<T>([](auto&, X x) { return log_of_one_plus(x); });
    case PointwiseOp::sin:
      return loop<T>([](auto&, X x) { return sine<0>(x); });
    case PointwiseOp::cos:
      return loop<T>([](auto&, X x) { return sine<1>(x); });
    case PointwiseOp::tanh:
      return loop<T>([](auto&, X x) { return tanh(x); });
    case PointwiseOp::sigmoid:
      return loop<T>([](auto&, X x) { return sigmoid(x); });
    case PointwiseOp::silu:
      return loop<T>([](auto&, X x) { return silu(x); });
    case PointwiseOp::hardsigmoid:
      return loop<T>([](auto&, X x) { return hardsigmoid(x); });
    case PointwiseOp::hardswish:
      return loop<T>([](auto&, X x) { return x * hardsigmoid(x); });
    case PointwiseOp::clamp:
      return loop<T>([](auto& k, X x) { return clamp(x, k.p, k.q); });
    case PointwiseOp::leaky_relu:
      return loop<T>([](auto& k, X x) { return hn::IfThenElse(x > splat<T>(0), x, x * k.p); });
    case PointwiseOp::softplus:
      return loop<T>(
          [](auto& k, X x) { return hn::IfThenElse(x * k.p > k.q, x, log_of_one_plus(exp(x * k.p)) / k.p); });
    case PointwiseOp::add:
      return loop<T>([](auto& k, X a, X b) { return hn::MulAdd(k.p, b, a); });
    case PointwiseOp::mul:
      return loop<T>([](auto&, X a, X b) { return a * b; });
    case PointwiseOp::div:
      return loop<T>([](auto&, X a, X b) { return a / b; });
    case PointwiseOp::maximum:
      return loop<T>([](auto&, X a, X b) { return maximum(a, b); });
    case PointwiseOp::minimum:
      return loop<T>([](auto&, X a, X b) { return minimum(a, b); });
    case PointwiseOp::eq:
      return loop<T>([](auto&, X a, X b) { return one_or_zero<T>(a == b); });
    case PointwiseOp::ne:
      return loop<T>([](auto&, X a, X b) { return one_or_zero<T>(hn::Not(a == b)); });
    case PointwiseOp::lt:
      return loop<T>([](auto&, X a, X b) { return one_or_zero<T>(a < b); });
    case PointwiseOp::le:
      return loop<T>([](auto&, X a, X b) { return one_or_zero<T>(a <= b); });
    case PointwiseOp::threshold_backward:
      return loop<T>([](auto& k, X grad, X x) { return hn::IfThenZeroElse(x <= k.p, grad); });
    case PointwiseOp::sigmoid_backward:
      return loop<T>([](auto&, X grad, X y) { return grad * (y * (splat<T>(1) - y)); });
    case PointwiseOp::tanh_backward:
      return loop<T>([](auto&, X grad, X y) { return grad * hn::NegMulAdd(y, y, splat<T>(1)); });
    case PointwiseOp::silu_backward:
      return loop<T>([](auto&, X grad, X x) { return grad * gated_slope(sigmoid(x), x); });
    case PointwiseOp::mul_add:
      return loop<T>([](auto& k, X a, X b, X c) { return hn::MulAdd(k.p * b, c, a); });
    case PointwiseOp::where:
      return loop<T>([](auto&, X a, X b, X c) { return hn::IfThenElse(a == splat<T>(0), c, b); });
    default:
      return nullptr;
  }
}

// Float32 has some more, whose polynomials are too short for float64.
PointwiseFunction find_float_loop(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::pow:
      return loop<float>([](auto&, V a, V b) { return power(a, b); });
    case PointwiseOp::erf:
      return loop<float>([](auto&, V x) { return erf(x); });
    case PointwiseOp::erfc:
      return loop<float>([](auto&, V x) { return erfc(x); });
    case PointwiseOp::gelu:
      return loop<float>([](auto&, V x) { return gelu(x); });
    case PointwiseOp::gelu_tanh:
      return loop<float>([](auto&, V x) { return gelu_tanh(x); });
    case PointwiseOp::gelu_backward:
      return loop<float>([](auto&, V grad, V x) { return grad * gelu_slope(x); });
    case PointwiseOp::gelu_tanh_backward:
      return loop<float>([](auto&, V grad, V x) { return grad * gelu_tanh_slope(x); });
    default:
      return find_loop<float>(op);
  }
}

}  // namespace

void add_pointwise_loops(Kernels& table) {
  table.float_pointwise = find_float_loop;
  table.double_pointwise = find_loop<double>;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
