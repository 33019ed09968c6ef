// Recognizes kinds of node that several operators spell, so that a pass need handle only one description of
// each: pointwise operations, reductions and reshapes.
#pragma once

#include <optional>

#include "core/fused/pointwise_op.h"
#include "graph/graph.h"

namespace taper::detail {

// A node as the primitive operation that it runs. For example, `x - y` is `add` with p = -1.
struct PointwiseCall {
  PointwiseOp op;
  TensorList operands;
  double p = 1;
  double q = 0;
};

// Matches a pointwise node that computes in the dtype `compute`. A cast to that dtype is `identity`.
std::optional<PointwiseCall> match_pointwise(const Node& node, DType compute = DType::float32);

// A call of sum, amax or amin. `op` is row_sum, row_max or row_min, whichever dimensions it reduces.
struct Reduction {
  PointwiseOp op;
  Tensor input;
  SizeList dims;  // Empty if it reduces all dimensions.
  Value keepdim;
};

std::optional<Reduction> match_reduction(const Node& node);

// A reduction over one dimension, whose arguments are constants.
struct DimReduction {
  PointwiseOp op;
  Tensor input;
  int64_t dim;  // Not negative.
  bool keepdim;
};

// Matches such a reduction if its input and its result both have the dtype `compute`.
std::optional<DimReduction> match_dim_reduction(const Node& node, DType compute = DType::float32);

// A call of view or reshape.
struct Reshape {
  Tensor input;
  SizeList sizes;
};

std::optional<Reshape> match_reshape(const Node* node);

// Returns the value of a constant tensor that has one real element.
std::optional<double> as_number(const Tensor& t);

// Whether `t` is a constant with no element larger in magnitude than `limit`.
bool is_within(const Tensor& t, double limit);

}  // namespace taper::detail
