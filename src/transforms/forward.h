// Forward mode: each tensor may have a tangent, and each operator computes its results' tangents from those
// of its arguments. A tangent is attached to the tensor itself, which stays an ordinary tensor in all else.
#pragma once

#include <taper/autograd.h>

#include <unordered_map>

#include "transforms/transform.h"

namespace taper::detail {

class ForwardMode final : public Transform {
 public:
  // With `is_block` the transform is a dual_level block, in which any code may run. Otherwise it is a call of
  // jvp(), whose function must not leave gradients in `grad`.
  explicit ForwardMode(bool is_block) : is_block_(is_block) {}

  void end() override;
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;
  TensorList apply(const CustomFunction& function, const TensorList& inputs) override;

  // A view of `primal` that has this tangent.
  Tensor make_dual(const Tensor& primal, const Tensor& tangent);
  // The tangent, which is undefined if it is zero.
  Tensor tangent_of(const Tensor& t);
  // A view of `t` without the tangent, or `t` itself if it has none.
  Tensor primal_of(const Tensor& t);
  // A user's backward pass from outputs that have tangents. The gradients that it returns have tangents too.
  TensorList run_backward(const TensorList& outputs, const TensorList& inputs,
                          const autograd::Options& options, bool accumulates);

 private:
  std::shared_ptr<ViewedValue> find(const Tensor& t) const;
  std::shared_ptr<ViewedValue> find_or_add(const Tensor& t);
  // For a tensor that a call has just made.
  void attach(const Tensor& t, std::shared_ptr<ViewedValue> value);
  void attach_tangent(const Tensor& t, const Tensor& tangent);
  // For any tensor.
  void replace(const Tensor& t, std::shared_ptr<ViewedValue> value);
  // The arguments' tangents, in their places. Returns nothing if there is none.
  std::optional<Values> tangents_of(std::span<const Value> arguments);

  void take_view(const Op& op, std::span<const Value> arguments, Values& results);
  void write(const Op& op, std::span<const Value> arguments, Values& results);

  bool is_block_;
  bool is_updating_statistics_ = false;  // A norm is running, whose running statistics have no derivative.
  // The tangents of tensors that had none when they were first viewed or written. Other threads may be using
  // such a tensor, as they may a weight, so nothing is attached to it.
  struct Foreign {
    Tensor tensor;
    std::shared_ptr<ViewedValue> tangent;
  };
  std::unordered_map<const TensorImpl*, Foreign> foreign_;
  size_t foreign_to_sweep_ = 16;  // At this size, the entries of tensors that nothing else holds are dropped.
};

// Makes the call, appends its results, and returns their tangents. `tangents` has the arguments' tangents in
// their places, with None or an undefined tensor for zero. The transform must be switched off.
TensorList call_with_tangents(const Op& op, std::span<const Value> arguments, const Values& tangents,
                              Values& results);
// Applies the transpose of a gradient function, which takes a gradient for each of `outputs`, to the inputs'
// tangents. That gives the outputs' tangents. A user's gradient function may be one that cannot be
// transposed.
TensorList transposed(FunctionRef<TensorList(const TensorList&)> gradient, const TensorList& outputs,
                      const TensorList& tangents, bool is_users);
// Whether the tangents should come from the calls in the operator's ref.
bool has_tangents_from_ref(const Op& op, const Values& tangents);

}  // namespace taper::detail
