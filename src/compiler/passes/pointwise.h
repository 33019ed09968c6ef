// A pointwise node as its step sees it, whichever operator spells it.
#pragma once

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "graph/graph.h"

namespace taper::detail {

struct Pointwise {
  PointwiseOp step;
  TensorList operands;
  double p = 0, q = 0;
};

// Only of nodes that compute in that type. A cast to it is PointwiseOp::identity.
std::optional<Pointwise> as_pointwise(const Node& node, DType compute = DType::float32);

// Of a sum, maximum or minimum over one dimension of that type.
struct Reduction {
  PointwiseOp step;
  Tensor input;
  int64_t dim;
  bool keepdim;
};
std::optional<Reduction> as_reduction(const Node& node, DType compute = DType::float32);

// The value of a constant of one element.
std::optional<double> as_number(const Tensor& t);
// Whether it is a constant with no element larger in magnitude than `limit`.
bool is_within(const Tensor& t, double limit);

}  // namespace taper::detail
