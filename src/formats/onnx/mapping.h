// What a mapping is, and what it is written with. It gives an operator's results as ONNX values, from
// statements, from calls of Taper's other operators, or both. An operator with no mapping gives way to its
// ref.
#pragma once

#include <taper/ops.h>

#include "core/promotion.h"
#include "formats/onnx/builder.h"
#include "op_args.h"

namespace taper::detail::onnx {

struct Mapping {
  const Op* op;
  // `out` is an example of the first result, if that is a tensor. The results are cast to their types
  // afterwards. Of an operator that writes `self`, the result is its new value.
  Names (*lower)(const AnyArgs& args, const Tensor& out);
};

// `F` takes the arguments, and may take `out`. It returns a name, a tensor, or a list of names.
template <class O, class F>
constexpr Mapping rule(F /*unused*/) {
  return {&O::op, [](const AnyArgs& args, [[maybe_unused]] const Tensor& out) {
            const auto& a = static_cast<const typename O::Args&>(args);
            if constexpr (std::is_invocable_v<F, decltype(a)>)
              return Names{F{}(a)};
            else
              return Names{F{}(a, out)};
          }};
}

std::span<const Mapping> pointwise_mappings();
std::span<const Mapping> shape_mappings();
std::span<const Mapping> indexing_mappings();
std::span<const Mapping> layer_mappings();
std::span<const Mapping> image_mappings();
std::span<const Mapping> resampling_mappings();
std::span<const Mapping> quantization_mappings();

// Otherwise the mapping does not take this call. Reading a size that varies as a constant has the same
// effect.
inline void require(bool condition) {
  if (!condition) throw_undecided();
}

Builder& builder();
// One statement with one result. That has the first input's type, unless it is given.
Name node(const std::string& type, const Names& inputs, const Attributes& attributes = {},
          std::optional<DType> dtype = {});

// Few runtimes have kernels for bfloat16, so such a tensor is held as float32.
constexpr DType held_type(DType t) { return t == DType::bfloat16 ? DType::float32 : t; }
// Nor do they compute on bools and short integers.
constexpr DType working_type(DType t) {
  if (!is_integral(t)) return held_type(t);
  return t < DType::int64 ? DType::int32 : t == DType::uint64 ? t : DType::int64;
}
Name cast(const Name& value, DType dtype);
inline Name working(const Name& value) { return cast(value, working_type(value.dtype)); }

inline Name like(const Name& x, const Scalar& number) { return cast(number, x.dtype); }
inline Name test(const char* type, const Name& x, const Name& y) {
  return node(type, {x, y}, {}, DType::bool_);
}
inline Name is_nan(const Name& x) { return node("IsNaN", {x}, {}, DType::bool_); }
// ONNX Runtime keeps the sign of a zero only in `y`.
inline Name choose(const Name& condition, const Name& x, const Name& y) {
  return node("Where", {condition, x, y}, {}, x.dtype);
}

// ONNX leaves open how a NaN is ordered. This makes it infinity, and infinity the largest finite value.
Tensor with_nan_largest(const Tensor& t);
// matmul(x, weights), in which a weight of 0 hides even a value that is not finite.
Tensor weighted_sums(const Tensor& x, const Tensor& weights);

// Whether that size is the same in every run.
inline bool is_fixed(const Tensor& t, int64_t dim) {
  return (t.impl_().dynamic_dims >> wrap_dim(dim, t.dim()) & 1) == 0;
}
Name shape_of(const Tensor& t);
Name reshaped(const Name& value, const Name& shape);
Name permuted(const Name& value, const Shape& order);
// Whether it is all of its storage, in some order.
bool is_base(const Tensor& t);

// An argument that gives one number for all dimensions, or one for each.
inline Shape for_each_of(int64_t dims, const Shape& list) {
  return list.size() == 1 ? Shape::filled(dims, list[0]) : list;
}

}  // namespace taper::detail::onnx
