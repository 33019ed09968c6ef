#include "distributed/collectives/reduction.h"

#include "base/numbers.h"

std::string taper::distributed::to_string(ReduceOp op) {
  return std::array{"sum", "product", "min", "max", "band", "bor", "bxor", "avg"}.at(static_cast<size_t>(op));
}

namespace taper::detail::cluster {
namespace {

// As in PyTorch, the sum of two bools is their `or`, and min and max propagate NaN. The 16-bit floats are
// combined in float32.
template <ReduceOp kOp, class T>
T combined(T a, T b) {
  if constexpr (requires { T::from(0.0F); })
    return T::from(combined<kOp>(static_cast<float>(a), static_cast<float>(b)));
  else if constexpr (kOp == ReduceOp::sum)
    return static_cast<T>(a + b);
  else if constexpr (kOp == ReduceOp::band || (kOp == ReduceOp::product && std::is_same_v<T, bool>))
    return static_cast<T>(a & b);
  else if constexpr (kOp == ReduceOp::product)
    return static_cast<T>(a * b);
  else if constexpr (kOp == ReduceOp::min)
    return a < b || a != a ? a : b;
  else if constexpr (kOp == ReduceOp::max)
    return a > b || a != a ? a : b;
  else
    return static_cast<T>(kOp == ReduceOp::bor ? a | b : a ^ b);
}

template <ReduceOp kOp, class T>
void combine(void* result, const void* a, const void* b, size_t count) {
  for (size_t i = 0; i < count; ++i)
    static_cast<T*>(result)[i] = combined<kOp>(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]);
}

// Returns null if T does not support the operation.
template <class T>
Reduction::Combine combine_for(ReduceOp op) {
  using enum ReduceOp;
  if (op == sum) return combine<sum, T>;
  if (op == product) return combine<product, T>;
  if constexpr (!requires(T value) { value.imag(); }) {
    if (op == min) return combine<min, T>;
    if (op == max) return combine<max, T>;
  }
  if constexpr (std::is_integral_v<T>) {
    if (op == band) return combine<band, T>;
    return op == bor ? combine<bor, T> : combine<bxor, T>;
  }
  return nullptr;
}

}  // namespace

Reduction reduction_for(DType dtype, ReduceOp op) {
  static constexpr std::array<Reduction::Combine (*)(ReduceOp), kDTypeCount> kByDType = {
    combine_for<bool>,     combine_for<uint8_t>,
    combine_for<int8_t>,   combine_for<int16_t>,
    combine_for<int32_t>,  combine_for<int64_t>,
    combine_for<uint16_t>, combine_for<uint32_t>,
    combine_for<uint64_t>, combine_for<Float16>,
    combine_for<BFloat16>, combine_for<float>,
    combine_for<double>,   combine_for<std::complex<float>>,
    combine_for<Complex>};
  const ReduceOp elementwise_op = op == ReduceOp::avg ? ReduceOp::sum : op;
  const Reduction::Combine found = kByDType[static_cast<size_t>(dtype)](elementwise_op);
  check(found && !(op == ReduceOp::avg && is_integral(dtype)), "{} tensors cannot be reduced by {}", dtype,
        op);
  return {dtype, elementwise_op, found};
}

}  // namespace taper::detail::cluster
