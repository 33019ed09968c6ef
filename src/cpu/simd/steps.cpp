// The float32 steps, and the table of one instruction set.
#include "cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

struct With {
  V p, q;
};

// F takes the constants and then one to three vectors.
template <class F>
HWY_FLATTEN void run(const StepArgs& s) {
  const With k{splat(static_cast<float>(s.constants.real[0])),
               splat(static_cast<float>(s.constants.real[1]))};
  auto* out = static_cast<float*>(s.out);
  const auto* a = static_cast<const float*>(s.in[0].data);
  const auto* b = static_cast<const float*>(s.in[1].data);
  const auto* c = static_cast<const float*>(s.in[2].data);
  const int64_t count = s.count;
  const std::array<int64_t, 3> mask{-int64_t{s.in[0].wide}, -int64_t{s.in[1].wide}, -int64_t{s.in[2].wide}};
  for (int64_t rows = s.rows; rows > 0; --rows) {
    store_all(out, count, [&](int64_t i, int64_t n) {
      const V x = load(a + (i & mask[0]), n);
      if constexpr (std::is_invocable_v<F, const With&, V>)
        return F{}(k, x);
      else if constexpr (std::is_invocable_v<F, const With&, V, V>)
        return F{}(k, x, load(b + (i & mask[1]), n));
      else
        return F{}(k, x, load(b + (i & mask[1]), n), load(c + (i & mask[2]), n));
    });
    out += s.stride;
    a += s.in[0].stride;
    b += s.in[1].stride;
    c += s.in[2].stride;
  }
}

// A lambda that captures nothing also converts to a function pointer, through a thunk that the
// compiler builds without the target's instructions. A generic lambda has no such thunk until asked.
template <class F>
StepFunction loop(F /*unused*/) {
  return &run<F>;
}

HWY_INLINE V truth(hn::Mask<Floats> mask) { return hn::IfThenElseZero(mask, splat(1)); }
HWY_INLINE V hardsigmoid(V x) { return clamp(x + splat(3), splat(0), splat(6)) * splat(1.0F / 6); }

StepFunction find_step(Step step) {
  switch (step) {
    case Step::identity:
      return loop([](auto&, V x) { return x; });
    case Step::abs:
      return loop([](auto&, V x) { return hn::Abs(x); });
    case Step::neg:
      return loop([](auto&, V x) { return hn::Neg(x); });
    case Step::sign:
      return loop([](auto&, V x) { return truth(x > splat(0)) - truth(x < splat(0)); });
    case Step::ceil:
      return loop([](auto&, V x) { return hn::Ceil(x); });
    case Step::floor:
      return loop([](auto&, V x) { return hn::Floor(x); });
    case Step::round:
      return loop([](auto&, V x) { return hn::Round(x); });
    case Step::trunc:
      return loop([](auto&, V x) { return hn::Trunc(x); });
    case Step::reciprocal:
      return loop([](auto&, V x) { return splat(1) / x; });
    case Step::sqrt:
      return loop([](auto&, V x) { return hn::Sqrt(x); });
    case Step::rsqrt:
      return loop([](auto&, V x) { return splat(1) / hn::Sqrt(x); });
    case Step::square:
      return loop([](auto&, V x) { return x * x; });
    case Step::cube:
      return loop([](auto&, V x) { return x * x * x; });
    case Step::exp:
      return loop([](auto&, V x) { return exp(x); });
    case Step::log:
      return loop([](auto&, V x) { return log(x); });
    case Step::sin:
      return loop([](auto&, V x) { return sine<0>(x); });
    case Step::cos:
      return loop([](auto&, V x) { return sine<1>(x); });
    case Step::tanh:
      return loop([](auto&, V x) { return tanh(x); });
    case Step::erf:
      return loop([](auto&, V x) { return erf(x); });
    case Step::sigmoid:
      return loop([](auto&, V x) { return sigmoid(x); });
    case Step::silu:
      return loop([](auto&, V x) { return x * sigmoid(x); });
    case Step::gelu:
      return loop([](auto&, V x) { return gelu(x); });
    case Step::gelu_tanh:
      return loop([](auto&, V x) { return gelu_tanh(x); });
    case Step::hardsigmoid:
      return loop([](auto&, V x) { return hardsigmoid(x); });
    case Step::hardswish:
      return loop([](auto&, V x) { return x * hardsigmoid(x); });
    case Step::clamp:
      return loop([](auto& k, V x) { return clamp(x, k.p, k.q); });
    case Step::leaky_relu:
      return loop([](auto& k, V x) { return hn::IfThenElse(x > splat(0), x, x * k.p); });
    case Step::add:
      return loop([](auto& k, V a, V b) { return hn::MulAdd(k.p, b, a); });
    case Step::mul:
      return loop([](auto&, V a, V b) { return a * b; });
    case Step::div:
      return loop([](auto&, V a, V b) { return a / b; });
    case Step::maximum:
      return loop([](auto&, V a, V b) { return maximum(a, b); });
    case Step::minimum:
      return loop([](auto&, V a, V b) { return minimum(a, b); });
    case Step::eq:
      return loop([](auto&, V a, V b) { return truth(a == b); });
    case Step::ne:
      return loop([](auto&, V a, V b) { return truth(hn::Not(a == b)); });
    case Step::lt:
      return loop([](auto&, V a, V b) { return truth(a < b); });
    case Step::le:
      return loop([](auto&, V a, V b) { return truth(a <= b); });
    case Step::threshold_backward:
      return loop([](auto& k, V grad, V x) { return hn::IfThenZeroElse(x <= k.p, grad); });
    case Step::sigmoid_backward:
      return loop([](auto&, V grad, V y) { return grad * (y * (splat(1) - y)); });
    case Step::tanh_backward:
      return loop([](auto&, V grad, V y) { return grad * hn::NegMulAdd(y, y, splat(1)); });
    case Step::silu_backward:
      return loop([](auto&, V grad, V x) { return grad * gated_slope(sigmoid(x), x); });
    case Step::gelu_backward:
      return loop([](auto&, V grad, V x) { return grad * gelu_slope(x); });
    case Step::gelu_tanh_backward:
      return loop([](auto&, V grad, V x) { return grad * gelu_tanh_slope(x); });
    case Step::mul_add:
      return loop([](auto& k, V a, V b, V c) { return hn::MulAdd(k.p * b, c, a); });
    case Step::where:
      return loop([](auto&, V a, V b, V c) { return hn::IfThenElse(a == splat(0), c, b); });
    default:
      return nullptr;
  }
}

}  // namespace

Kernels make_kernels() {
  Kernels table{};
  table.lanes = kLanes;
  table.step = find_step;
  add_tiles(table);
  add_rows(table);
  add_filters(table);
  add_training(table);
  return table;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
