// What dispatch and autograd know of the function transforms, which are in src/transforms. They reach them
// through hooks, so that a program which uses no transform does not link them.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "base/function_ref.h"
#include "core/value.h"

namespace taper::autograd {
struct Function;
struct Options;
}  // namespace taper::autograd

namespace taper::detail {

struct Op;

// One link of the list that a tensor's `transformed` starts. A link for each of the tensor's tangents comes
// first. If the tensor is a wrapper, which stands for another tensor inside a transform, the last link says
// so.
struct Transformed {
  std::shared_ptr<Transformed> next;
  Tensor inner;  // What a wrapper of vmap or of grad stands for.
  bool is_wrapper = false;
  bool is_batched = false;  // This wrapper, or one inside it, is an example of vmap's batch.
};

// The link that makes `t` a wrapper, or null.
inline const std::shared_ptr<Transformed>& wrapper_link(const Tensor& t) {
  const std::shared_ptr<Transformed>* link = &t.impl_().transformed;
  while (*link && !(*link)->is_wrapper) link = &(*link)->next;
  return *link;
}
inline bool is_wrapper(const Tensor& t) { return t.defined() && wrapper_link(t) != nullptr; }
inline bool is_batched(const Tensor& t) { return is_wrapper(t) && wrapper_link(t)->is_batched; }

inline bool has_wrapper(std::span<const Value> values) {
  bool found = false;
  for (const Value& value : values)
    for_tensors(value, [&](const Tensor& t) { found = found || is_wrapper(t); });
  return found;
}

class TransformHooks {
 public:
  // Takes a call that is made inside a transform, or that has a wrapper among its arguments.
  virtual void call(const Op& op, std::span<const Value> arguments, Values& results) const = 0;
  // Runs a call that the tape of the innermost transform is recording.
  virtual void call_below_tape(const Op& op, std::span<const Value> arguments, Values& results) const = 0;
  // `t` without the wrappers of transforms that have ended.
  virtual Tensor settled(const Tensor& t) const = 0;
  // The tensor inside all wrappers. For an example of vmap, that is the whole batch.
  virtual Tensor unwrapped(const Tensor& t) const = 0;
  // A copy of a wrapper, with its dimensions in this order in memory.
  virtual Tensor copy_in_order(const Tensor& t, const Shape& order) const = 0;
  virtual TensorList apply(const autograd::Function& function, const TensorList& inputs) const = 0;
  // See pull_back() in tracking.h.
  virtual TensorList pull_back(FunctionRef<Tensor(const TensorList&)> forward, const TensorList& inputs,
                               const Tensor& grad) const = 0;
  // Runs a user's backward pass, whose outputs may have tangents or be wrappers.
  virtual TensorList run_backward(const TensorList& outputs, const TensorList& inputs,
                                  const autograd::Options& options, bool accumulates) const = 0;
  // Raises an Error unless `t`, which is a wrapper, can be made to require grad.
  virtual void check_can_track(const Tensor& t) const = 0;

 protected:
  ~TransformHooks() = default;
};

// Null until the process has begun its first transform.
extern std::atomic<const TransformHooks*> active_transform_hooks;
inline const TransformHooks* transform_hooks() {
  return active_transform_hooks.load(std::memory_order_acquire);
}

// The tensor whose memory holds the elements of `t`. It refuses an example of vmap, which has no one value.
Tensor with_elements(const Tensor& t);

}  // namespace taper::detail
