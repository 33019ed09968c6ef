#include "formats/onnx/export/mapping.h"

#include "base/scoped.h"
#include "formats/onnx/export/lowering.h"

namespace taper::detail::onnx {

OnnxValue::OnnxValue(const Tensor& tensor)
    : OnnxValue(tensor.defined() ? Lowering::active().onnx_value(tensor) : OnnxValue()) {}

OnnxValue::OnnxValue(const Scalar& number) : OnnxValue(Lowering::active().onnx_value(number)) {}

// Each run of constant sizes is one initializer, and the runs are concatenated with the dynamic sizes.
OnnxValue::OnnxValue(const SizeList& sizes) {
  OnnxValues parts;
  Shape run;
  const auto end_run = [&] {
    const Tensor t = allocate({{run.size()}, DType::int64});
    std::ranges::copy(std::exchange(run, {}), pointer<int64_t>(t));
    parts.push_back(builder().constant(t));
  };
  for (const Size size : sizes) {
    if (size.id_() == kNoSymbol) {
      run.push_back(size.value());
      continue;
    }
    if (!run.empty()) end_run();
    parts.push_back(emit("Unsqueeze", {cast(Scalar(size), DType::int64), Shape{0}}));
  }
  if (!run.empty() || parts.empty()) end_run();
  *this = parts.size() == 1 ? parts[0] : emit("Concat", parts, {{"axis", 0}});
}

Builder& builder() { return Lowering::active().builder; }

OnnxValue emit(const std::string& type, const OnnxValues& inputs, const Attributes& attributes,
               std::optional<DType> dtype) {
  return builder().add(type, inputs, {dtype.value_or(inputs.at(0).dtype)}, attributes)[0];
}

OnnxValue cast(const OnnxValue& value, DType dtype) {
  if (value.dtype == dtype || value.text.empty()) return value;
  // Only small constants are converted here, so that weights keep their own dtype in the file.
  constexpr int64_t kMaxCastElements = 1024;
  if (const Tensor known = builder().value_of(value); known.defined() && known.numel() <= kMaxCastElements) {
    const DispatchGuard guard(dispatch_state().with_mode(nullptr).without_autocast());
    return builder().constant(known.to(dtype));
  }
  require(!is_complex(value.dtype) && !is_complex(dtype));
  return emit("Cast", {value}, {{"to", code_of(dtype)}}, dtype);
}

Tensor with_nan_largest(const Tensor& t) {
  if (is_integral(t.dtype())) return t;
  return nan_to_num(t.to(wide_type(t.dtype())), INFINITY, std::nullopt, -INFINITY);
}

Tensor weighted_sums(const Tensor& x, const Tensor& weights) {
  // The finite values are summed by one matmul, and the infinities are counted by others. A NaN counts as
  // both infinities, whose sum it is.
  const Tensor high = ~(x < INFINITY);
  const Tensor low = ~(x > -INFINITY);
  const auto infinity_where = [&](const Tensor& positive, const Tensor& negative) {
    const Tensor count = matmul(positive.to(x.dtype()), (weights > 0).to(x.dtype())) +
                         matmul(negative.to(x.dtype()), (weights < 0).to(x.dtype()));
    return masked_fill(count, count > 0, INFINITY);
  };
  return matmul(masked_fill(x, high | low, 0), weights) + infinity_where(high, low) -
         infinity_where(low, high);
}

OnnxValue shape_of(const Tensor& t) {
  return t.impl_().dynamic_dims == 0 ? OnnxValue(t.shape()) : emit("Shape", {t}, {}, DType::int64);
}

OnnxValue reshaped(const OnnxValue& value, const OnnxValue& shape) {
  return emit("Reshape", {value, shape}, {{"allowzero", 1}});
}

OnnxValue permuted(const OnnxValue& value, const Shape& order) {
  return std::ranges::is_sorted(order) ? value : emit("Transpose", {value}, {{"perm", order}});
}

bool is_base(const Tensor& t) { return Lowering::active().is_base(t); }

}  // namespace taper::detail::onnx
