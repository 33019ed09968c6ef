// A mapping says how one of Taper's operators is computed in ONNX. It may add nodes, call Taper's other
// operators, or both. An operator with no mapping is exported through its ref. This header has the helpers
// that mappings are written with.
#pragma once

#include <taper/ops.h>

#include "core/promotion.h"
#include "formats/onnx/export/builder.h"
#include "op_args.h"

namespace taper::detail::onnx {

struct Mapping {
  const Op* op;
  // `out` is an example of the first result, if that is a tensor. The results are cast to their dtypes
  // afterwards. For an operator that writes `self`, the result is the new value of `self`.
  OnnxValues (*lower)(const AnyArgs& args, const Tensor& out);
};

// Makes the mapping of operator `O` from a lambda that takes the arguments, and may also take `out`. The
// lambda returns an ONNX value, a tensor, or a list of ONNX values.
template <class O, class F>
constexpr Mapping rule(F /*unused*/) {
  return {&O::op, [](const AnyArgs& args, [[maybe_unused]] const Tensor& out) {
            const auto& a = static_cast<const typename O::Args&>(args);
            if constexpr (std::is_invocable_v<F, decltype(a)>)
              return OnnxValues{F{}(a)};
            else
              return OnnxValues{F{}(a, out)};
          }};
}

std::span<const Mapping> pointwise_mappings();
std::span<const Mapping> shape_mappings();
std::span<const Mapping> indexing_mappings();
std::span<const Mapping> layer_mappings();
std::span<const Mapping> image_mappings();
std::span<const Mapping> resampling_mappings();
std::span<const Mapping> quantization_mappings();

// If the condition fails, the mapping declines this call, and the ref is tried. Reading a dynamic size as a
// constant has the same effect.
inline void require(bool condition) {
  if (!condition) throw_undecided();
}

Builder& builder();
// Adds a node with one result. The result has the first input's dtype, unless `dtype` is given.
OnnxValue emit(const std::string& type, const OnnxValues& inputs, const Attributes& attributes = {},
               std::optional<DType> dtype = {});

// Returns the dtype in which the ONNX model holds a tensor. Few runtimes have kernels for bfloat16.
constexpr DType held_type(DType t) { return t == DType::bfloat16 ? DType::float32 : t; }
// Returns the dtype in which the model computes. Few runtimes do arithmetic on bools or short integers.
constexpr DType working_type(DType t) {
  if (!is_integral(t)) return held_type(t);
  if (t == DType::uint64) return t;
  return t < DType::int64 ? DType::int32 : DType::int64;
}
OnnxValue cast(const OnnxValue& value, DType dtype);
inline OnnxValue to_working_type(const OnnxValue& value) { return cast(value, working_type(value.dtype)); }

// Returns a number as a constant of the dtype of `x`.
inline OnnxValue constant_like(const OnnxValue& x, const Scalar& number) { return cast(number, x.dtype); }
inline OnnxValue compare(const char* type, const OnnxValue& x, const OnnxValue& y) {
  return emit(type, {x, y}, {}, DType::bool_);
}
inline OnnxValue is_nan(const OnnxValue& x) { return emit("IsNaN", {x}, {}, DType::bool_); }
// Adds a Where node. ONNX Runtime keeps the sign of a zero only if the zero comes from `y`.
inline OnnxValue emit_where(const OnnxValue& condition, const OnnxValue& x, const OnnxValue& y) {
  return emit("Where", {condition, x, y}, {}, x.dtype);
}

// ONNX does not say how NaN is ordered. This turns NaN into infinity, and infinity into the largest finite
// value.
Tensor with_nan_largest(const Tensor& t);
// Returns matmul(x, weights), except that a weight of 0 hides even a value that is not finite.
Tensor weighted_sums(const Tensor& x, const Tensor& weights);

// Whether the size of this dimension is the same in every run.
inline bool is_fixed(const Tensor& t, int64_t dim) {
  return (t.impl_().dynamic_dims >> wrap_dim(dim, t.dim()) & 1) == 0;
}
OnnxValue shape_of(const Tensor& t);
OnnxValue reshaped(const OnnxValue& value, const OnnxValue& shape);
OnnxValue permuted(const OnnxValue& value, const Shape& order);
// Whether the tensor is not a view, and covers all of its storage in some order.
bool is_base(const Tensor& t);

// Expands an argument that gives either one number for all dimensions, or one for each.
inline Shape per_dimension_of(int64_t dims, const Shape& list) {
  return list.size() == 1 ? Shape::filled(dims, list[0]) : list;
}

}  // namespace taper::detail::onnx
