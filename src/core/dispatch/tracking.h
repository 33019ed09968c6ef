// What dispatch and the operators know of autograd, which src/autograd implements.
#pragma once

#include <span>

#include "base/function_ref.h"
#include "core/dispatch/dispatch_state.h"
#include "core/value.h"

namespace taper::detail {

struct Op;

// The base of autograd's record of a tensor.
struct Tracking {
  bool requires_grad = false;
};

inline bool is_tracked(const TensorImpl& t) { return t.tracking && t.tracking->requires_grad; }
// A view follows its base, which a write may have given a history since.
inline bool is_tracked(const Tensor& t) {
  return t.defined() && (is_tracked(t.impl_()) || (t.impl_().base && is_tracked(*t.impl_().base)));
}
bool is_tracked(const TensorList& tensors);
bool is_tracked(std::span<const Value> values);

// Another handle to the same elements, or to the same value of a graph, with no history.
Tensor bare(const Tensor& t);
// Notes that `view` shows the elements of `source`, so that a write to either reaches the other's history.
void link_view(const Tensor& view, const Tensor& source);
void unlink_view(const Tensor& view);

// Sums a gradient over the dimensions that `like` was broadcast along.
Tensor sum_to(const Tensor& grad, const Tensor& like);

// Runs an operator, some of whose arguments are tracked, and records it.
void call_tracked(const Op& op, std::span<const Value> arguments, Values& results);
// The gradients of `inputs`, given that of what `forward` makes of them. An undefined input stays so.
TensorList pull_back(FunctionRef<Tensor(const TensorList&)> forward, const TensorList& inputs,
                     const Tensor& grad);

}  // namespace taper::detail
