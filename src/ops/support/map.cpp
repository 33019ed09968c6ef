// The shape function and the kernel that all operators with a `map` share.
#include "ops/support/support.h"

namespace taper::detail {
namespace {

using Tensors = std::span<const Tensor* const>;

// Checks the inputs' dtypes, and returns the dtype that they are promoted to.
DType operand_type(const Map& map, Tensors inputs) {
  const DType common = result_type(inputs.subspan(map.promotion == Promotion::condition ? 1 : 0));
  check(map.promotion != Promotion::floats || is_floating_point(common),
        "expected floating-point tensors, not {}", common);
  check(map.promotion != Promotion::integers || is_integral(common),
        "expected integer or bool tensors, not {}", common);
  check(!map.p.is_complex() || is_complex(common), "the number {} is complex, but the tensors are not",
        map.p);
  return map.promotion == Promotion::to_float ? float_type(common) : common;
}

// uint64 is computed as int64, which is right only where the sign plays no part.
bool ignores_sign(PointwiseOp op) {
  return op == PointwiseOp::eq || op == PointwiseOp::ne || op == PointwiseOp::add || op == PointwiseOp::mul ||
         op == PointwiseOp::where || (op >= PointwiseOp::bitwise_and && op <= PointwiseOp::bitwise_xor);
}

Tensors inputs_of(const Map& map) {
  size_t count = 1;
  while (count < map.operands.size() && map.operands[count]) ++count;
  return {map.operands.data(), count};
}

// The op's two scalar parameters, as floats and as integers. A complex first parameter fills both floats.
PointwiseConstants constants_of(const Map& map) {
  if (map.p.is_complex()) return {{map.p.to<Complex>().real(), map.p.to<Complex>().imag()}};
  const auto as_integer = [](const Scalar& s) { return s.is_floating_point() ? 0 : s.to<int64_t>(); };
  return {{map.p.to<double>(), map.q.to<double>()}, {as_integer(map.p), as_integer(map.q)}};
}

}  // namespace

// This is an insertion sort of the dimensions by stride. Two dimensions are compared by the first input that
// broadcasts along neither. If there is no such input, they are left as they are.
Shape result_order(const Shape& shape, Tensors inputs) {
  Shape order = row_major_order(shape.size());
  if (std::ranges::all_of(inputs, [](const Tensor* t) { return t->is_contiguous(); })) return order;
  const auto stride = [&](const Tensor& t, int64_t d) {
    d -= shape.size() - t.dim();
    return d < 0 || t.shape()[d] == 1 ? 0 : t.strides()[d];
  };
  const auto compare = [&](int64_t a, int64_t b) -> int64_t {
    for (const Tensor* t : inputs) {
      if (stride(*t, a) != 0 && stride(*t, b) != 0 && stride(*t, a) != stride(*t, b))
        return stride(*t, a) - stride(*t, b);
    }
    return 0;
  };
  for (int64_t i = order.size() - 2; i >= 0; --i) {
    int64_t current = i;
    for (int64_t j = i + 1; j < order.size(); ++j) {
      const int64_t difference = compare(order[current], order[j]);
      if (difference > 0) break;
      if (difference < 0) {
        std::swap(order[current], order[j]);
        current = j;
      }
    }
  }
  return order;
}

Tensor run_map(const Map& map, bool meta) {
  const Tensors inputs = inputs_of(map);
  const Tensor& first = *inputs[0];
  const DType common = operand_type(map, inputs);
  const DType compute = compute_type(common);
  const cpu::PointwiseFunction function = cpu::pointwise_function(map.step, compute);
  check(function && (common != DType::uint64 || ignores_sign(map.step)), "{} tensors are not supported",
        common);
  DType result = common;
  if (map.promotion == Promotion::to_bool) result = DType::bool_;
  if (map.promotion == Promotion::to_real) result = real_type(common);

  // Small inputs that need no conversion or broadcasting go straight to the inner loop, to keep eager calls
  // cheap.
  const auto is_plain = [&](const Tensor* t) {
    return t->dtype() == compute && t->shape() == first.shape() && t->is_contiguous();
  };
  if (!meta && result == compute && first.numel() < Context::kGrain &&
      std::ranges::all_of(inputs, is_plain)) {
    Tensor out = allocate({first.shape(), result});
    cpu::PointwiseArgs args{pointer(out), {}, out.numel(), constants_of(map)};
    for (size_t i = 0; i < inputs.size(); ++i) args.in[i] = pointer(*inputs[i]);
    function(args);
    return out;
  }

  Shape shape = first.shape();
  for (const Tensor* t : inputs.subspan(1)) shape = broadcast_shapes(shape, t->shape());
  Tensor out = allocate({shape, result, dense_strides(shape, result_order(shape, inputs))}, meta);
  if (!meta && out.numel() > 0) fill_map(Context(), map, out);
  return out;
}

void fill_map(const Context& context, const Map& map, const Tensor& out) {
  const Tensors inputs = inputs_of(map);
  const DType common = operand_type(map, inputs);
  const DType compute = compute_type(common);
  const Shape& shape = out.shape();
  std::array<Tensor, 3> converted;  // Keeps the operands' memory alive.
  std::array<cpu::Operand, 4> operands{operand(out)};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& t = *inputs[i];
    // As in PyTorch, each input is rounded to the common dtype before the kernel widens it to the compute
    // type. The exception is a Python number in arithmetic on 16-bit floats, which keeps its precision.
    const bool skip_rounding = common == compute || t.dtype() == DType::bool_ ||
                               (is_wrapped(t) && is_half(common) && out.dtype() == common);
    converted[i] = skip_rounding || t.dtype() == common ? t : as_dense(t, common);
    operands[i + 1] = operand(converted[i], shape);
  }
  cpu::map(context, map.step, constants_of(map), compute, shape,
           std::span(operands).first(inputs.size() + 1));
}

}  // namespace taper::detail
