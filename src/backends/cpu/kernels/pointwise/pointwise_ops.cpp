// The scalar loops of the pointwise operations: all of those for int64 and complex128, and those for floats
// that backends/cpu/simd does not vectorize. Each function here returns the loop for an operation, or null.
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/pointwise/special.h"
#include "base/numbers.h"
#include "base/optional_parts.h"

namespace taper::detail::cpu {
namespace {

template <class T>
struct TypedConstants {
  T p;
  T q;
};

// F computes one element. It takes the operands, and before them the constants if it needs them.
template <class T, class F>
void run_loop(const PointwiseArgs& given) {
  // The compiler can keep a copy in registers, as no store to the result can change it.
  const PointwiseArgs args = given;
  TypedConstants<T> k{};
  if constexpr (std::is_integral_v<T>) {
    k = {args.constants.whole[0], args.constants.whole[1]};
  } else if constexpr (std::is_same_v<T, Complex>) {
    k.p = {args.constants.real[0], args.constants.real[1]};
  } else {
    k = {static_cast<T>(args.constants.real[0]), static_cast<T>(args.constants.real[1])};
  }
  for (int64_t row = 0; row < args.rows; ++row) {
    T* out = static_cast<T*>(args.out) + row * args.stride;
    for (int64_t i = 0; i < args.count; ++i) {
      const auto in = [&](int j) {
        return static_cast<const T*>(args.in[j].data)[row * args.in[j].stride + (args.in[j].wide ? i : 0)];
      };
      if constexpr (std::is_invocable_v<F, T>)
        out[i] = static_cast<T>(F{}(in(0)));
      else if constexpr (std::is_invocable_v<F, T, T>)
        out[i] = static_cast<T>(F{}(in(0), in(1)));
      else if constexpr (std::is_invocable_v<F, TypedConstants<T>, T>)
        out[i] = F{}(k, in(0));
      else if constexpr (std::is_invocable_v<F, TypedConstants<T>, T, T>)
        out[i] = F{}(k, in(0), in(1));
      else
        out[i] = F{}(k, in(0), in(1), in(2));
    }
  }
}

template <class T, class F>
PointwiseFunction loop(F /*unused*/) {
  return &run_loop<T, F>;
}

// The functions that the standard library has for real and complex numbers alike.
template <class T>
PointwiseFunction analytic_loop(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::log10:
      return loop<T>([](T x) { return std::log10(x); });
    case PointwiseOp::tan:
      return loop<T>([](T x) { return std::tan(x); });
    case PointwiseOp::asin:
      return loop<T>([](T x) { return std::asin(x); });
    case PointwiseOp::acos:
      return loop<T>([](T x) { return std::acos(x); });
    case PointwiseOp::atan:
      return loop<T>([](T x) { return std::atan(x); });
    case PointwiseOp::sinh:
      return loop<T>([](T x) { return std::sinh(x); });
    case PointwiseOp::cosh:
      return loop<T>([](T x) { return std::cosh(x); });
    case PointwiseOp::asinh:
      return loop<T>([](T x) { return std::asinh(x); });
    case PointwiseOp::acosh:
      return loop<T>([](T x) { return std::acosh(x); });
    case PointwiseOp::atanh:
      return loop<T>([](T x) { return std::atanh(x); });
    default:
      return nullptr;
  }
}

// With their tables these take half a megabyte of a static executable, so a small build leaves them out.
template <class T>
PointwiseFunction rare_loop(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::special:
      return loop<T>([](TypedConstants<T> k, T x) {
        return static_cast<T>(special(static_cast<Special>(static_cast<int>(k.p)), x));
      });
    case PointwiseOp::special_of_two:
      return loop<T>([](TypedConstants<T> k, T a, T b) {
        return static_cast<T>(special(static_cast<Special>(static_cast<int>(k.p)), a, b));
      });
    case PointwiseOp::atan2:
      return loop<T>([](T a, T b) { return std::atan2(a, b); });
    default:
      return analytic_loop<T>(op);
  }
}

bool is_rare(PointwiseOp op) {
  return op == PointwiseOp::log10 ||
         (op >= PointwiseOp::tan && op <= PointwiseOp::atanh && op != PointwiseOp::tanh) ||
         op == PointwiseOp::special || op == PointwiseOp::special_of_two || op == PointwiseOp::atan2;
}

// The operations that are vectorized for neither float32 nor float64.
template <class T>
PointwiseFunction library_loop(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::signbit:
      return loop<T>([](T x) { return std::signbit(x); });
    case PointwiseOp::expm1:
      return loop<T>([](T x) { return std::expm1(x); });
    case PointwiseOp::log2:
      return loop<T>([](T x) { return std::log2(x); });
    case PointwiseOp::erfc:
      return loop<T>([](T x) { return std::erfc(x); });
    case PointwiseOp::copysign:
      return loop<T>([](T a, T b) { return std::copysign(a, b); });
    case PointwiseOp::fmod:
      return loop<T>([](T a, T b) { return std::fmod(a, b); });
    case PointwiseOp::div_trunc:
      return loop<T>([](T a, T b) { return std::trunc(a / b); });
    case PointwiseOp::remainder:
      return loop<T>([](T a, T b) { return floor_mod(a, b); });
    case PointwiseOp::div_floor:
      return loop<T>([](T a, T b) { return floor_div(a, b); });
    default:
      return is_rare(op) ? if_built<kHasRareMath>("rare functions (TAPER_RARE_MATH)",
                                                  [&] { return rare_loop<T>(op); })
                         : nullptr;
  }
}

// The operations that mean the same for integers and complex numbers.
template <class T>
PointwiseFunction arithmetic_loop(PointwiseOp op) {
  switch (op) {
    case PointwiseOp::identity:
      return loop<T>([](T x) { return x; });
    case PointwiseOp::neg:
      return loop<T>([](T x) { return -x; });
    case PointwiseOp::abs:
      return loop<T>([](T x) { return std::abs(x); });
    case PointwiseOp::square:
      return loop<T>([](T x) { return x * x; });
    case PointwiseOp::cube:
      return loop<T>([](T x) { return x * x * x; });
    case PointwiseOp::add:
      return loop<T>([](TypedConstants<T> k, T a, T b) { return a + k.p * b; });
    case PointwiseOp::mul:
      return loop<T>([](T a, T b) { return a * b; });
    case PointwiseOp::eq:
      return loop<T>([](T a, T b) { return a == b; });
    case PointwiseOp::ne:
      return loop<T>([](T a, T b) { return a != b; });
    case PointwiseOp::mul_add:
      return loop<T>([](TypedConstants<T> k, T a, T b, T c) { return a + k.p * b * c; });
    case PointwiseOp::where:
      return loop<T>([](TypedConstants<T>, T a, T b, T c) { return a != T{0} ? b : c; });
    default:
      return nullptr;
  }
}

PointwiseFunction complex_loop(PointwiseOp op) {
  using T = Complex;
  switch (op) {
    case PointwiseOp::reciprocal:
      return loop<T>([](T x) { return 1.0 / x; });
    case PointwiseOp::sqrt:
      return loop<T>([](T x) { return std::sqrt(x); });
    case PointwiseOp::exp:
      return loop<T>([](T x) { return std::exp(x); });
    case PointwiseOp::log:
      return loop<T>([](T x) { return std::log(x); });
    case PointwiseOp::sin:
      return loop<T>([](T x) { return std::sin(x); });
    case PointwiseOp::cos:
      return loop<T>([](T x) { return std::cos(x); });
    case PointwiseOp::div:
      return loop<T>([](T a, T b) { return a / b; });
    case PointwiseOp::rsqrt:
      return loop<T>([](T x) { return 1.0 / std::sqrt(x); });
    case PointwiseOp::expm1:
      return loop<T>([](T x) {
        return std::abs(x) > 1 ? std::exp(x) - 1.0 : 2.0 * std::sinh(x / 2.0) * std::exp(x / 2.0);
      });
    case PointwiseOp::log1p:
      return loop<T>(
          [](T x) { return std::abs(x) > 0.5 ? std::log(x + 1.0) : 2.0 * std::atanh(x / (x + 2.0)); });
    case PointwiseOp::log2:
      return loop<T>([](T x) { return std::log(x) / std::numbers::ln2; });
    case PointwiseOp::tanh:
      return loop<T>([](T x) { return std::tanh(x); });
    case PointwiseOp::sigmoid:
      return loop<T>([](T x) { return 1.0 / (1.0 + std::exp(-x)); });
    case PointwiseOp::pow:
      return loop<T>([](T a, T b) { return b == 0.0 ? 1.0 : std::pow(a, b); });
    default:
      return analytic_loop<T>(op) ? analytic_loop<T>(op) : arithmetic_loop<T>(op);
  }
}

PointwiseFunction double_loop(PointwiseOp op) {
  using T = double;
  switch (op) {
    case PointwiseOp::erf:
      return loop<T>([](T x) { return std::erf(x); });
    case PointwiseOp::pow:
      return loop<T>([](T a, T b) { return std::pow(a, b); });
    case PointwiseOp::gelu:
      return loop<T>([](T x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); });
    case PointwiseOp::gelu_tanh:
      return loop<T>([](T x) {
        return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
      });
    default:
      return library_loop<T>(op);
  }
}

// Dividing the lowest integer by -1 traps, so the loops treat -1 as a special case. This also refuses 0.
bool is_minus_one(int64_t divisor) {
  check(divisor != 0, "integer division by zero");
  return divisor == -1;
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) {  // The result is a fraction, which truncates to 0, unless the base is 1 or -1.
    if (base != 1 && base != -1) return 0;
    return exponent % 2 == 0 ? 1 : base;
  }
  int64_t result = 1;
  for (; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0) result *= base;
    base *= base;
  }
  return result;
}

PointwiseFunction integer_loop(PointwiseOp op) {
  using T = int64_t;
  switch (op) {
    case PointwiseOp::ceil:
    case PointwiseOp::floor:
    case PointwiseOp::round:
    case PointwiseOp::trunc:
      return arithmetic_loop<T>(PointwiseOp::identity);
    case PointwiseOp::signbit:
      return loop<T>([](T x) { return x < 0; });
    case PointwiseOp::bitwise_not:
      return loop<T>([](T x) { return ~x; });
    case PointwiseOp::div_trunc:
      return loop<T>([](T a, T b) { return is_minus_one(b) ? -a : a / b; });
    case PointwiseOp::div_floor:
      return loop<T>([](T a, T b) { return is_minus_one(b) ? -a : floor_div(a, b); });
    case PointwiseOp::fmod:
      return loop<T>([](T a, T b) { return is_minus_one(b) ? 0 : a % b; });
    case PointwiseOp::remainder:
      return loop<T>([](T a, T b) { return is_minus_one(b) ? 0 : floor_mod(a, b); });
    case PointwiseOp::pow:
      return loop<T>([](T a, T b) { return integer_power(a, b); });
    case PointwiseOp::bitwise_and:
      return loop<T>([](T a, T b) { return a & b; });
    case PointwiseOp::bitwise_or:
      return loop<T>([](T a, T b) { return a | b; });
    case PointwiseOp::bitwise_xor:
      return loop<T>([](T a, T b) { return a ^ b; });
    case PointwiseOp::shift_left:
      return loop<T>([](T a, T b) { return b < 0 || b > 63 ? 0 : a << b; });
    case PointwiseOp::shift_right:
      return loop<T>([](T a, T b) { return a >> (b < 0 || b > 63 ? 63 : b); });
    case PointwiseOp::special_of_two:  // For integers there is only the greatest common divisor.
      return loop<T>([](T a, T b) {
        const auto magnitude = [](T x) {
          return x < 0 ? -static_cast<uint64_t>(x) : static_cast<uint64_t>(x);
        };
        return std::gcd(magnitude(a), magnitude(b));
      });
    case PointwiseOp::sign:
      return loop<T>([](T x) { return (x > 0 ? 1 : 0) - (x < 0 ? 1 : 0); });
    case PointwiseOp::clamp:
      return loop<T>([](TypedConstants<T> k, T x) { return std::min(std::max(x, k.p), k.q); });
    case PointwiseOp::maximum:
      return loop<T>([](T a, T b) { return std::max(a, b); });
    case PointwiseOp::minimum:
      return loop<T>([](T a, T b) { return std::min(a, b); });
    case PointwiseOp::lt:
      return loop<T>([](T a, T b) { return a < b; });
    case PointwiseOp::le:
      return loop<T>([](T a, T b) { return a <= b; });
    default:
      return arithmetic_loop<T>(op);
  }
}

}  // namespace

PointwiseFunction pointwise_function(PointwiseOp op, DType compute) {
  switch (compute) {
    case DType::float32: {
      const PointwiseFunction vectorized = kernels().float_pointwise(op);
      return vectorized ? vectorized : library_loop<float>(op);
    }
    case DType::float64: {
      const PointwiseFunction vectorized = kernels().double_pointwise(op);
      return vectorized ? vectorized : double_loop(op);
    }
    case DType::int64:
      return integer_loop(op);
    default:
      return if_built<kHasRareMath>("complex numbers (TAPER_RARE_MATH)", [&] { return complex_loop(op); });
  }
}

}  // namespace taper::detail::cpu
