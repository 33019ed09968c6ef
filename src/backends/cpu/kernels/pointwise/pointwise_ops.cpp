// Steps one element at a time: all of int64 and complex128, and the floating-point ones without SIMD.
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
struct With {
  T p, q;
};

// F takes one to three elements, or the constants and then the elements.
template <class T, class F>
void run(const PointwiseArgs& args) {
  const PointwiseArgs s = args;  // A copy, which no store can change.
  With<T> k{};
  if constexpr (std::is_integral_v<T>) {
    k = {s.constants.whole[0], s.constants.whole[1]};
  } else if constexpr (std::is_same_v<T, Complex>) {
    k.p = {s.constants.real[0], s.constants.real[1]};
  } else {
    k = {static_cast<T>(s.constants.real[0]), static_cast<T>(s.constants.real[1])};
  }
  for (int64_t row = 0; row < s.rows; ++row) {
    T* out = static_cast<T*>(s.out) + row * s.stride;
    for (int64_t i = 0; i < s.count; ++i) {
      const auto in = [&](int j) {
        return static_cast<const T*>(s.in[j].data)[row * s.in[j].stride + (s.in[j].wide ? i : 0)];
      };
      if constexpr (std::is_invocable_v<F, T>)
        out[i] = static_cast<T>(F{}(in(0)));
      else if constexpr (std::is_invocable_v<F, T, T>)
        out[i] = static_cast<T>(F{}(in(0), in(1)));
      else if constexpr (std::is_invocable_v<F, With<T>, T>)
        out[i] = F{}(k, in(0));
      else if constexpr (std::is_invocable_v<F, With<T>, T, T>)
        out[i] = F{}(k, in(0), in(1));
      else
        out[i] = F{}(k, in(0), in(1), in(2));
    }
  }
}

template <class T, class F>
PointwiseFunction loop(F /*unused*/) {
  return &run<T, F>;
}

// What the standard library has for real and complex numbers alike.
template <class T>
PointwiseFunction analytic_step(PointwiseOp step) {
  switch (step) {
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

// With their tables these take half a megabyte of a static executable.
template <class T>
PointwiseFunction rare_step(PointwiseOp step) {
  switch (step) {
    case PointwiseOp::special:
      return loop<T>([](With<T> k, T x) {
        return static_cast<T>(special(static_cast<Special>(static_cast<int>(k.p)), x));
      });
    case PointwiseOp::special_of_two:
      return loop<T>([](With<T> k, T a, T b) {
        return static_cast<T>(special(static_cast<Special>(static_cast<int>(k.p)), a, b));
      });
    case PointwiseOp::atan2:
      return loop<T>([](T a, T b) { return std::atan2(a, b); });
    default:
      return analytic_step<T>(step);
  }
}

bool is_rare(PointwiseOp step) {
  return step == PointwiseOp::log10 ||
         (step >= PointwiseOp::tan && step <= PointwiseOp::atanh && step != PointwiseOp::tanh) ||
         step == PointwiseOp::special || step == PointwiseOp::special_of_two || step == PointwiseOp::atan2;
}

// What neither float32 nor float64 has a SIMD step for.
template <class T>
PointwiseFunction library_step(PointwiseOp step) {
  switch (step) {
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
      return loop<T>([](T a, T b) {
        const T rest = std::fmod(a, b);
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
      });
    case PointwiseOp::div_floor:
      // Through the exact remainder, as floor(a / b) is one too high where the quotient rounds up.
      return loop<T>([](T a, T b) {
        if (b == 0) return a / b;
        const T rest = std::fmod(a, b);
        const T whole = std::round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
        return whole == 0 ? std::copysign(T{0}, a / b) : whole;
      });
    default:
      return is_rare(step) ? if_built<kHasRareMath>("rare functions (TAPER_RARE_MATH)",
                                                    [&] { return rare_step<T>(step); })
                           : nullptr;
  }
}

template <class T>
PointwiseFunction ring_step(PointwiseOp step) {
  switch (step) {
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
      return loop<T>([](With<T> k, T a, T b) { return a + k.p * b; });
    case PointwiseOp::mul:
      return loop<T>([](T a, T b) { return a * b; });
    case PointwiseOp::eq:
      return loop<T>([](T a, T b) { return a == b; });
    case PointwiseOp::ne:
      return loop<T>([](T a, T b) { return a != b; });
    case PointwiseOp::mul_add:
      return loop<T>([](With<T> k, T a, T b, T c) { return a + k.p * b * c; });
    case PointwiseOp::where:
      return loop<T>([](With<T>, T a, T b, T c) { return a != T{0} ? b : c; });
    default:
      return nullptr;
  }
}

PointwiseFunction complex_step(PointwiseOp step) {
  using T = Complex;
  switch (step) {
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
      return analytic_step<T>(step) ? analytic_step<T>(step) : ring_step<T>(step);
  }
}

PointwiseFunction double_step(PointwiseOp step) {
  using T = double;
  switch (step) {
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
      return library_step<T>(step);
  }
}

// Dividing the lowest integer by -1 traps, so the steps treat -1 apart.
bool is_minus_one(int64_t divisor) {
  check(divisor != 0, "integer division by zero");
  return divisor == -1;
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
  int64_t result = 1;
  for (; exponent != 0; exponent /= 2, base *= base) result *= exponent % 2 == 0 ? 1 : base;
  return result;
}

PointwiseFunction integer_step(PointwiseOp step) {
  using T = int64_t;
  switch (step) {
    case PointwiseOp::ceil:
    case PointwiseOp::floor:
    case PointwiseOp::round:
    case PointwiseOp::trunc:
      return ring_step<T>(PointwiseOp::identity);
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
        const auto size = [](T x) { return x < 0 ? -static_cast<uint64_t>(x) : static_cast<uint64_t>(x); };
        return std::gcd(size(a), size(b));
      });
    case PointwiseOp::sign:
      return loop<T>([](T x) { return (x > 0 ? 1 : 0) - (x < 0 ? 1 : 0); });
    case PointwiseOp::clamp:
      return loop<T>([](With<T> k, T x) { return std::min(std::max(x, k.p), k.q); });
    case PointwiseOp::maximum:
      return loop<T>([](T a, T b) { return std::max(a, b); });
    case PointwiseOp::minimum:
      return loop<T>([](T a, T b) { return std::min(a, b); });
    case PointwiseOp::lt:
      return loop<T>([](T a, T b) { return a < b; });
    case PointwiseOp::le:
      return loop<T>([](T a, T b) { return a <= b; });
    default:
      return ring_step<T>(step);
  }
}

}  // namespace

PointwiseFunction pointwise_function(PointwiseOp step, DType compute) {
  switch (compute) {
    case DType::float32: {
      const PointwiseFunction vectorized = kernels().step(step);
      return vectorized ? vectorized : library_step<float>(step);
    }
    case DType::float64: {
      const PointwiseFunction vectorized = kernels().double_step(step);
      return vectorized ? vectorized : double_step(step);
    }
    case DType::int64:
      return integer_step(step);
    default:
      return if_built<kHasRareMath>("complex numbers (TAPER_RARE_MATH)", [&] { return complex_step(step); });
  }
}

}  // namespace taper::detail::cpu

std::string_view taper::detail::name_of(PointwiseOp step) {
  std::string_view names =
      "identity abs neg sign signbit ceil floor round trunc bitwise_not reciprocal sqrt rsqrt square cube "
      "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc "
      "sigmoid silu gelu gelu_tanh hardsigmoid hardswish clamp leaky_relu softplus special add mul div "
      "div_trunc div_floor fmod remainder pow atan2 copysign maximum minimum eq ne lt le bitwise_and "
      "bitwise_or bitwise_xor shift_left shift_right special_of_two threshold_backward sigmoid_backward "
      "tanh_backward silu_backward gelu_backward gelu_tanh_backward mul_add where constant row_sum row_max "
      "row_min ";
  for (int i = 0; i < static_cast<int>(step); ++i) names.remove_prefix(names.find(' ') + 1);
  return names.substr(0, names.find(' '));
}
