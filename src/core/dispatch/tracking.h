// The part of autograd that dispatch and the operators need. A tensor is "tracked" if it requires grad.
#pragma once

#include <span>

#include "base/function_ref.h"
#include "core/dispatch/dispatch_state.h"
#include "core/value.h"

namespace taper::detail {

struct Op;

// The base class of what autograd keeps for a tensor.
struct Tracking {
  bool requires_grad = false;
};

inline bool is_tracked(const TensorImpl& t) { return t.tracking && t.tracking->requires_grad; }
// A view is also tracked if its base is: an in-place write may have given the base a history since the view
// was taken.
inline bool is_tracked(const Tensor& t) {
  return t.defined() && (is_tracked(t.impl_()) || (t.impl_().base && is_tracked(*t.impl_().base)));
}
bool is_tracked(const TensorList& tensors);
bool is_tracked(std::span<const Value> values);

// Whether a function transform, such as vmap, has wrapped the tensor or given it a tangent.
inline bool is_transformed(const Tensor& t) { return t.defined() && t.impl_().transformed != nullptr; }
bool is_transformed(const TensorList& tensors);

// Returns a new tensor over the same elements, or for the same graph value, without history. It is detach()
// without the operator call.
Tensor bare(const Tensor& t);
// Records that `view` shares the elements of `source`, so that a write to either updates the other's history.
void link_view(const Tensor& view, const Tensor& source);
void unlink_view(const Tensor& view);

// Sums a gradient over the dimensions that `like` was broadcast along.
Tensor sum_to(const Tensor& grad, const Tensor& like);

// These two are defined in src/autograd.

// Runs an operator that has a tracked argument, and records the call on the tape.
void call_tracked(const Op& op, std::span<const Value> arguments, Values& results);
// The vector-Jacobian product of `forward`: given the gradient of forward(inputs), returns the gradients of
// `inputs`. An undefined input gets an undefined gradient.
TensorList pull_back(FunctionRef<Tensor(const TensorList&)> forward, const TensorList& inputs,
                     const Tensor& grad);

}  // namespace taper::detail
