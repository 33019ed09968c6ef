// Reverse mode as a transform. It has a tape of its own, which records the calls on its wrappers. The
// backward pass runs once the transform has ended, so outer transforms see plain operator calls.
#pragma once

#include "transforms/transform.h"

namespace taper::detail {

class ReverseMode final : public Transform {
 public:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;
  TensorList apply(const CustomFunction& function, const TensorList& inputs) override;

  // A wrapper for `t` that requires grad.
  Tensor make_leaf(const Tensor& t);
  Tensor inner_of(const Tensor& t) const;
  // Runs the call on what the wrappers stand for, and wraps the results.
  void call_unrecorded(const Op& op, std::span<const Value> arguments, Values& results);

 private:
  // A wrapper for `t`, if it is none of this transform's yet.
  Tensor captured(const Tensor& t);
  void check_not_captured(const Tensor& target) const;
  DispatchState state_outside() const;
  void change_shape(const Op& op, std::span<const Value> arguments, Values& results);

  // The transform works under no_grad too, but outer transforms and autograd then record nothing.
  bool outer_grad_enabled_ = dispatch_state().grad_enabled;
};

// A call of a function, and its vector-Jacobian product.
class Pullback {
 public:
  // An undefined primal is passed on as it is, and gets an undefined gradient.
  Pullback(FunctionRef<TensorList(const TensorList&)> function, const TensorList& primals);

  // Takes a gradient for each output, or an undefined one for zeros. Returns one for each primal.
  TensorList operator()(const TensorList& cotangents, bool retain_graph) const;
  // Whether any output depends on the primals.
  bool has_history() const { return is_tracked(roots_); }

  TensorList outputs;

 private:
  // The outputs and the primals, with their places on the tape but without their memory.
  TensorList roots_;
  TensorList leaves_;
};

}  // namespace taper::detail
