// The members of Tensor that belong to autograd.
#include <taper/autograd.h>

#include "autograd/tape.h"

namespace taper {

using namespace detail;

bool is_grad_enabled() { return dispatch_state().grad_enabled; }
void set_grad_enabled(bool enabled) { dispatch_state().grad_enabled = enabled; }

bool Tensor::requires_grad() const {
  if (impl_().symbol != kNoSymbol) {
    const EagerScope flush;  // The result of a postponed call has no history until the call has run.
  }
  return is_tracked(*this);
}

bool Tensor::is_leaf() const { return !requires_grad() || edge_of(*this).node->is_leaf(); }

const Tensor& Tensor::requires_grad_(bool requires_grad) const {
  const EagerScope eagerly;
  if (requires_grad == is_tracked(*this)) return *this;
  if (is_wrapper(*this)) transform_hooks()->check_can_track(*this);
  check(is_leaf(), "requires_grad can be turned off only for a leaf. Use detach() for this tensor");
  check(!is_integral(dtype()), "only floating-point and complex tensors can require grad, not {}", dtype());
  unlink_view(*this);
  if (requires_grad) leaf_of(*this)->outputs = {outline(*this)};
  set_history(*this, requires_grad ? Edge{leaf_of(*this), 0} : Edge());
  return *this;
}

Tensor Tensor::grad() const {
  AccumulateGrad* leaf = impl_().tracking ? variable_of(*this).leaf.get() : nullptr;
  if (!leaf) return {};
  const std::lock_guard lock(leaf->mutex);
  return leaf->grad;
}

void Tensor::set_grad(const Tensor& grad) const {
  if (!grad.defined() && !this->grad().defined()) return;
  const EagerScope eagerly;
  if (grad.defined()) {
    check(grad.shape() == shape() && grad.dtype() == dtype() && !is_same(grad, *this),
          "the gradient must be another {} tensor of shape {}, but is {} of shape {}", dtype(), shape(),
          grad.dtype(), grad.shape());
  }
  AccumulateGrad& leaf = *leaf_of(*this);
  Tensor old;  // Declared before the lock, so that it is freed after the lock is released.
  const std::lock_guard lock(leaf.mutex);
  old = std::exchange(leaf.grad, grad);
}

void Tensor::retain_grad() const {
  check(requires_grad(), "a tensor that does not require grad has no gradient to retain");
  const Edge edge = watched_edge(*this);
  const auto is_own = [&](const auto& entry) { return entry.second.lock() == leaf_of(*this); };
  if (!edge.node->is_leaf() && std::ranges::none_of(edge.node->retained, is_own))
    edge.node->retained.emplace_back(edge.index, leaf_of(*this));
}

HookHandle Tensor::register_hook(std::function<Tensor(const Tensor&)> hook) const {
  check(requires_grad(), "a tensor that does not require grad cannot have a hook");
  const Edge edge = watched_edge(*this);
  std::erase_if(edge.node->hooks, [](const auto& other) { return !other->function; });
  return HookHandle(edge.node->hooks.emplace_back(std::make_shared<Hook>(Hook{edge.index, std::move(hook)})));
}

void HookHandle::remove() const {
  if (const std::shared_ptr<Hook> hook = hook_.lock()) hook->function = nullptr;
}

void Tensor::backward(const Tensor& gradient, std::optional<bool> retain_graph, bool create_graph) const {
  autograd::backward({*this}, {{gradient}, retain_graph, create_graph});
}

}  // namespace taper
