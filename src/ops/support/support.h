// What the operators' blocks share.
#pragma once

#include <taper/ops.h>

#include <cmath>
#include <limits>

#include "backends/cpu/kernels/pointwise/pointwise.h"
#include "core/dispatch/op.h"
#include "core/promotion.h"

namespace taper::detail {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr std::nullopt_t kNone = std::nullopt;
inline constexpr MemoryFormat kContiguous = MemoryFormat::contiguous_format;

// For kernels.

Tensor run_map(const Map& map, bool meta);
void fill_map(const Context& context, const Map& map, const Tensor& out);
// The order in memory of a pointwise result of that shape.
Shape result_order(const Shape& shape, std::span<const Tensor* const> inputs);

inline cpu::Operand operand(const Tensor& t) { return {pointer(t), t.dtype(), t.strides()}; }
inline cpu::Operand operand(const Tensor& t, const Shape& shape) {
  return {pointer(t), t.dtype(), broadcast_strides(t, shape)};
}

// Converts and broadcasts. The two must not overlap.
void copy_into(const Context& context, const Tensor& to, const Tensor& from);
// `t` itself if it has that type and is dense in that order, or else such a copy. Undefined stays so.
Tensor dense(const Tensor& t, DType dtype, const Shape& order);
Tensor dense(const Tensor& t, DType dtype);
// Row-major, in the compute type.
Tensor computable(const Tensor& t);
// Has `fill` write a tensor of that type and order: `out` itself where it can be, or one copied to it.
void write_as(const Context& context, const Tensor& out, DType dtype, const Shape& order,
              FunctionRef<void(const Tensor&)> fill);
// The row-major order with `dim` moved innermost.
Shape order_with_last(int64_t rank, int64_t dim);

// For shape functions.

bool is_channels_last(const Tensor& t);
MemoryFormat format_of(const Tensor& t);
// Channels-last if `like` is, and otherwise row-major.
Spec image_spec(const Shape& shape, const Tensor& like);
// The shape of `t`, in the given format or else in its own order.
Spec like_spec(const Tensor& t, DType dtype, std::optional<MemoryFormat> format = kNone);

// For checks and refs.

// The result of change(tensor) for each.
template <class Change>
TensorList each(const TensorList& tensors, Change change) {
  TensorList result;
  for (const Tensor& t : tensors) result.push_back(change(t));
  return result;
}

DType same_dtype(const Tensor& a, const Tensor& b);
void check_floating(const Tensor& t);
// Floating-point or complex.
void check_inexact(const Tensor& t);
double check_probability(double p);
void check_real(const Tensor& t);
void check_rank(const Tensor& t, int64_t low, int64_t high, const char* name = "the input");
// Refuses a number that `dtype` cannot hold.
const Scalar& check_fits(const Scalar& number, DType dtype);
// One entry for each of `count` dimensions, from a list of that many or of one. None is below `lowest`.
Shape per_dimension(const Shape& list, int64_t count, const char* name, int64_t lowest);

// The dimensions in a list, wrapped, each at most once.
class DimSet {
 public:
  DimSet(const Shape& dims, int64_t rank);
  // For reductions, where an empty list means every dimension.
  static DimSet or_all(const Shape& dims, int64_t rank) {
    return {dims.empty() ? row_major_order(rank) : dims, rank};
  }
  bool has(int64_t dim) const { return (bits_ >> dim & 1) != 0; }

 private:
  uint64_t bits_ = 0;
};

// How many elements a reduction over `dims` takes in.
Size count_of(const Tensor& t, const Shape& dims);

inline Tensor widened(const Tensor& t) { return t.defined() ? t.to(wide_type(t.dtype())) : t; }
// A 0-d tensor as one of one element, so that it has a dimension to work along.
inline Tensor with_a_dimension(const Tensor& t) { return t.dim() == 0 ? t.unsqueeze(0) : t; }
// A vector along dimension `dim` of `rank`, for broadcasting.
Tensor along(const Tensor& vector, int64_t dim, int64_t rank);
inline Tensor conjugate(const Tensor& t) { return is_complex(t.dtype()) ? conj_physical(t) : t; }
inline Scalar conjugate(const Scalar& z) { return z.is_complex() ? Scalar(std::conj(z.to<Complex>())) : z; }
// The gap between 1 and the next larger number.
double epsilon_of(DType dtype);
// Zeros like a tensor that may have no data.
Tensor zeros_for(const Tensor& like);
// Whether a number is that constant in every run.
inline bool is_constant(const Scalar& number, double value) {
  return number.id_() == kNoSymbol && number.to<Complex>() == value;
}
inline Tensor times(const Tensor& t, const Scalar& factor) { return is_constant(factor, 1) ? t : t * factor; }
// x * weight + bias, where either may be undefined.
Tensor scale_and_shift(const Tensor& x, const Tensor& weight, const Tensor& bias);
Scalar lowest_value(DType dtype);
Scalar highest_value(DType dtype);
// Python's arithmetic on numbers, which is recorded if they come from a graph's inputs.
Scalar calculate(Arithmetic function, const Scalar& a, const Scalar& b = 0, const Scalar& c = 0);

}  // namespace taper::detail
