// A value that follows a tensor through views and writes, though no value is ever changed in place. Forward
// mode keeps a tangent in one, and functionalize the tensor's own elements.
#pragma once

#include <memory>

#include "core/dispatch/op.h"

namespace taper::detail {

// The operators that get() and set() call go to the thread's present transforms.
class ViewedValue {
 public:
  // The value for `tensor`, which is no view. An undefined value stands for zeros.
  ViewedValue(const Tensor& tensor, Tensor value);
  // The value for `view`, which the call made from its first argument. `source` belongs to that argument.
  ViewedValue(const Tensor& view, std::shared_ptr<ViewedValue> source, const Op& op,
              std::span<const Value> arguments);

  // A view's value is taken from its source again whenever a write may have changed it.
  const Tensor& get();
  // Replaces the value. That of a view's source is replaced by a copy in which the viewed part is new.
  void set(Tensor value);
  // Whether set() has been called for any value that has the same base.
  bool is_written() const { return *writes_ > 0; }

 private:
  Tensor take_view(const Tensor& whole) const;
  Tensor put_back(const Tensor& whole, const Tensor& part) const;
  Tensor zeros() const;

  Tensor like_;  // The tensor, without its memory.
  Tensor value_;
  std::shared_ptr<uint64_t> writes_;  // A base and all its views share the count.
  // The rest is for a view.
  std::shared_ptr<ViewedValue> source_;
  const Op* op_ = nullptr;
  Values arguments_;
  std::optional<uint64_t> writes_at_value_;
  bool records_gradients_ = dispatch_state().grad_enabled;
};

}  // namespace taper::detail
