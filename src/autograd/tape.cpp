#include "autograd/tape.h"

#include <taper/autograd.h>
#include <taper/ops.h>

#include "op_args.h"

namespace taper::detail {
namespace {

AutogradMeta* find_variable(const TensorImpl& t) { return static_cast<AutogradMeta*>(t.tracking.get()); }

// Returns a counted handle to the base of a view.
Tensor base_of(const Tensor& view) {
  view.impl_().base->references.fetch_add(1, std::memory_order_relaxed);
  return Tensor::adopt_(view.impl_().base);
}

// Undoes as_real(): the history of `real`, seen with the type of `like`.
Edge edge_as(const Tensor& real, const Tensor& like) {
  return edge_of(is_complex(like.dtype()) ? view_as_complex(real) : real);
}

// Derives the history of a view again, after its base has been written. The view is taken anew from the base,
// with as_strided().
Edge derive_view_history(const Tensor& view, const Edge& base_edge) {
  const DispatchGuard guard(dispatch_state().with_grad(true));
  const Tensor part = as_real(bare(view));
  const Tensor base = as_real(with_history(base_of(view), base_edge));
  return edge_as(base.as_strided(part.shape(), part.strides(), part.storage_offset()), view);
}

// As in PyTorch, a gradient has its tensor's strides if that is dense, and is otherwise contiguous.
bool has_gradient_layout(const Tensor& grad, const Tensor& like) {
  return is_dense(grad, is_dense(like) ? order_of(like) : row_major_order(like.dim()));
}

// Whether nothing else can see this tensor or its memory.
bool is_sole_owner(const Tensor& tensor) {
  const TensorImpl& t = tensor.impl_();
  return t.references == 1 && t.storage.use_count() == 1 && !t.storage->external && !t.tracking &&
         !t.wrapped_number;
}

}  // namespace

std::string (*describe_caller)() = nullptr;

BackwardNode::BackwardNode() {
  static std::atomic<uint64_t> count{0};
  sequence = count.fetch_add(1, std::memory_order_relaxed);
  if (dispatch_state().sources) sources = *dispatch_state().sources;
  if (ProfilerHooks* hooks = profiler_hooks()) hooks->created_backward_node(static_cast<int64_t>(sequence));
  if (describe_caller && autograd::is_anomaly_enabled()) origin = describe_caller();
}

TensorList AccumulateGrad::apply(TensorList grads, const std::vector<bool>& /*needs*/,
                                 const std::shared_ptr<BackwardNode>& /*self*/) {
  const bool is_new = accumulate(std::move(grads[0]));
  for (size_t i = 0; i < listeners.size(); ++i) {  // A listener may add another.
    if (const std::shared_ptr<Listener> listener = listeners[i].lock()) (*listener)(is_new);
  }
  return {};
}

void AccumulateGrad::listen(const std::shared_ptr<Listener>& listener) {
  std::erase_if(listeners, [](const auto& other) { return other.expired(); });
  listeners.push_back(listener);
}

bool AccumulateGrad::accumulate(Tensor added) {
  const Tensor& like = outputs[0];
  // With create_graph, the sum is itself recorded, so it cannot be made in place.
  const bool is_recording = dispatch_state().grad_enabled;
  const std::lock_guard lock(mutex);
  if (grad.defined()) {
    grad = is_recording ? grad + added : grad.add_(added);
    return false;
  }
  if (!is_recording && is_sole_owner(added) && has_gradient_layout(added, like)) {
    grad = std::move(added);
  } else {
    const Shape strides = is_dense(like) ? like.strides() : dense_strides(like.shape());
    grad = empty_strided(like.shape(), strides, like.dtype(), std::nullopt, added.device()).copy_(added);
  }
  return true;
}

// Deleting a node releases the nodes of its inputs, which calls this function again. Such a nested call only
// adds its node to the outermost call's list.
void dispose(BackwardNode* node) noexcept {
  static constinit thread_local BackwardNode** list = nullptr;
  if (list) {
    node->next_to_dispose = *list;
    *list = node;
    return;
  }
  BackwardNode* head = node;
  const Scoped outermost(list, &head);
  while (head) {
    const BackwardNode* first = head;
    head = first->next_to_dispose;
    delete first;
  }
}

AutogradMeta& variable_of(const Tensor& t) {
  if (!t.impl_().tracking) t.impl_().tracking = std::make_shared<AutogradMeta>();
  return *find_variable(t.impl_());
}

const std::shared_ptr<AccumulateGrad>& leaf_of(const Tensor& t) {
  std::shared_ptr<AccumulateGrad>& leaf = variable_of(t).leaf;
  if (!leaf) {
    leaf = make_backward_node<AccumulateGrad>();
    leaf->outputs = {outline(t)};
  }
  return leaf;
}

Edge edge_of(const Tensor& t) {
  if (!is_tracked(t)) return {};
  AutogradMeta& variable = variable_of(t);
  if (const TensorImpl* base = t.impl_().base; base && is_tracked(*base)) {
    const Edge& base_edge = find_variable(*base)->edge;
    if (variable.base_edge != base_edge) set_history(t, derive_view_history(t, base_edge));
  }
  return variable.edge;
}

Edge watched_edge(const Tensor& t) {
  Edge edge = edge_of(t);
  Edge inner = edge.node ? edge.node->inner_edge(edge.index, edge.node) : Edge();
  if (!inner.node) return edge;
  set_history(t, inner);
  return inner;
}

void set_history(const Tensor& t, Edge edge) {
  AutogradMeta& variable = variable_of(t);
  // retain_grad() follows the tensor to its new node.
  if (const Edge& old = variable.edge; variable.leaf && old.node && edge.node) {
    const auto is_own = [&](const auto& entry) { return entry.second.lock() == variable.leaf; };
    if (std::erase_if(old.node->retained, is_own) > 0) {
      edge.node->retained.emplace_back(edge.index, variable.leaf);
      variable.leaf->outputs = {outline(t)};
    }
  }
  const TensorImpl* base = t.impl_().base;
  variable.base_edge = base && is_tracked(*base) ? find_variable(*base)->edge : Edge();
  variable.requires_grad = edge.node != nullptr;
  variable.edge = std::move(edge);
}

Tensor with_history(const Tensor& t, Edge edge) {
  Tensor result = bare(t);
  if (edge.node) set_history(result, std::move(edge));
  return result;
}

Tensor outline(const Tensor& t) {
  Tensor result = bare(t);
  result.impl_().home = home_of(t);
  result.impl_().storage = nullptr;
  // A wrapper would keep memory alive. That of a graph's value holds none, and knows the sizes that vary.
  if (t.impl_().transformed && t.impl_().dynamic_dims == 0) result.impl_().transformed = nullptr;
  return result;
}

Tensor as_real(const Tensor& t) { return is_complex(t.dtype()) ? view_as_real(t) : t; }

void check_writable(const Tensor& t) {
  const TensorImpl& root = t.impl_().base ? *t.impl_().base : t.impl_();
  check(!is_tracked(root) || !find_variable(root)->edge.node->is_leaf(),
        "{} that requires grad cannot be changed in place. Do it under no_grad, or on a clone",
        t.impl_().base ? "a view of a leaf tensor" : "a leaf tensor");
}

void rebase(const Tensor& t, const Edge& edge) {
  if (!t.impl_().base) return set_history(t, edge);
  // The new base is the old one with the view's new values scattered into it. Only the node is needed, since
  // the write has already changed the data.
  const Tensor base = base_of(t);
  const Tensor whole = as_real(with_history(base, edge_of(base)));
  const Tensor part = as_real(with_history(t, edge));
  const auto node = make_operator_node(
      op_as_strided_scatter::op, Values{whole, part, part.shape(), part.strides(), part.storage_offset()});
  node->outputs = {outline(whole)};
  set_history(base, edge_as(with_history(whole, {node, 0}), base));
}

void set_data(const Tensor& t, const Tensor& data) {
  const EagerScope eagerly;
  if (storage_of(t) == storage_of(data) && !is_meta(t) && view_key(t) == view_key(data)) return;
  check(!is_wrapper(t) && !is_wrapper(data),
        "a tensor's data cannot be replaced inside a function transform, such as vmap. Use copy_()");
  const AutogradMeta* variable = find_variable(t.impl_());
  check(!variable || !variable->anchored,
        "a program's weight cannot be given other memory. Copy into it with .data.copy_()");
  check(!is_tracked(t) || !is_integral(data.dtype()), "a tensor that requires grad cannot hold {}",
        data.dtype());
  const bool keeps_shape_and_type = t.shape() == data.shape() && t.dtype() == data.dtype();
  check(keeps_shape_and_type || t.is_leaf(), "only a leaf can be given data of another shape or dtype");
  edge_of(t);  // Brings a view's history up to date while it still has its base.
  unlink_view(t);
  become(t, data);
  if (!variable || !variable->leaf) return;
  if (keeps_shape_and_type) {
    variable->leaf->outputs = {outline(t)};
    if (Tensor& grad = variable->leaf->grad; grad.defined() && !is_meta(t)) grad = moved(grad, t.device());
    return;
  }
  // Nodes that were recorded earlier keep the old leaf, whose shape they expect.
  const std::shared_ptr<AccumulateGrad> old = std::exchange(variable_of(t).leaf, nullptr);
  leaf_of(t)->hooks = old->hooks;
  leaf_of(t)->listeners = old->listeners;
  if (old->grad.defined() && old->grad.shape() == t.shape())
    leaf_of(t)->grad = old->grad.to(t.device(), t.dtype());
  if (variable->requires_grad) variable_of(t).edge = {leaf_of(t), 0};
}

}  // namespace taper::detail
