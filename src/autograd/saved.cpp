#include "autograd/saved.h"

namespace taper::detail {

SavedTensor::SavedTensor(const Tensor& t, Edge edge) : data_(bare(t)), edge_(std::move(edge)) {
  if (!t.defined() || is_meta(t)) return;
  version_ = storage_of(t)->writes;
  if (const SavedTensorPacker* pack = dispatch_state().packer; pack && !is_wrapped(t)) {
    // The packer may save tensors of its own, which must not come back to it.
    const DispatchGuard guard(dispatch_state().with_packer(nullptr));
    fetch_ = (*pack)(std::exchange(data_, {}));
  }
}

SavedTensor SavedTensor::output(const Tensor& t, size_t index) {
  SavedTensor saved(t, {nullptr, index});
  saved.is_output_ = t.defined() && !is_integral(t.dtype());
  return saved;
}

Tensor SavedTensor::unpack(const std::shared_ptr<BackwardNode>& node) const {
  if (data_.defined() && !is_meta(data_) && storage_of(data_)->writes != version_) {
    fail(
        "a {} tensor of shape {} that the gradient of {} needs was modified by an in-place operation after "
        "it was saved. Change a clone of it, or call backward first",
        data_.dtype(), data_.shape(), node->name());
  }
  Tensor t = fetch_ ? fetch_() : data_;
  if (is_wrapper(t)) {  // If its transform has ended, only the outer tapes record the backward pass.
    if (Tensor inner = transform_hooks()->settled(t); !is_same(inner, t)) return inner;
  }
  if (!dispatch_state().grad_enabled || !t.defined()) return t;
  return with_history(t, is_output_ ? Edge{node, edge_.index} : edge_);
}

void check_not_released(bool released, const BackwardNode& node) {
  if (released) {
    fail(
        "cannot go backward through {} a second time, as its saved tensors were freed by the first. Pass "
        "retain_graph=True to that one",
        node.name());
  }
}

}  // namespace taper::detail
