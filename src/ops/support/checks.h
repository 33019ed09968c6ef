// Checks of operators' arguments. Each throws an Error, to which the dispatcher adds the operator's name.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace taper::detail {

// Checks that the two tensors have the same dtype, and returns that dtype.
DType check_same_dtype(const Tensor& a, const Tensor& b);
void check_floating(const Tensor& t);
void check_floating_or_complex(const Tensor& t);
// Refuses a complex tensor.
void check_real(const Tensor& t);
// Checks that `t` has from `low` to `high` dimensions. Pass kMaxRank for no upper limit.
void check_rank(const Tensor& t, int64_t low, int64_t high, const char* name = "the input");
// Checks that `p` is from 0 to 1, and returns it.
double check_probability(double p);
// Checks that `dtype` can hold `number`, and returns the number.
const Scalar& check_fits(const Scalar& number, DType dtype);

// Expands an argument such as `stride` or `padding`, which has one entry or `count` of them, to `count`
// entries. It checks that no entry is below `lowest`.
Shape expand_int_list(const Shape& list, int64_t count, const char* name, int64_t lowest);

// The dimensions that a `dim` argument lists. Negative ones count from the end, and a repeat is an error.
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

}  // namespace taper::detail
