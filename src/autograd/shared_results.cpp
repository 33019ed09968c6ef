#include "autograd/shared_results.h"

#include <taper/ops.h>

#include <map>

namespace taper::detail {
namespace {

// The history of a base that was never returned itself, but only through some views. Each element's gradient
// is divided evenly among the view elements that show it, since they all lead back to the same value.
class SpreadOverViews : public BackwardNode {
 public:
  explicit SpreadOverViews(const TensorList& views) {
    for (const Tensor& view : views) {
      const Tensor real = as_real(view);
      inputs.push_back(edge_of(real));
      views_.push_back(outline(real));
    }
  }

  TensorList apply(TensorList grads, const std::vector<bool>& /*needs*/,
                   const std::shared_ptr<BackwardNode>& /*self*/) override {
    const Tensor& grad = grads[0];
    const Tensor offsets = arange(grad.numel(), DType::int64, std::nullopt, grad.device());
    TensorList shown = views_of(offsets);
    for (Tensor& part : shown) part = part.flatten();
    return views_of(grad / bincount(cat(shown), Tensor(), grad.numel()).clamp_min(1));
  }

  std::string name() const override { return "results that share memory"; }

 private:
  TensorList views_of(const Tensor& whole) const {
    TensorList parts;
    for (const Tensor& view : views_)
      parts.push_back(whole.as_strided(view.shape(), view.strides(), view.storage_offset()));
    return parts;
  }

  TensorList views_;  // Without data.
};

// Creates a base for the views: their whole storage, as a vector of real numbers.
Tensor base_under(const TensorList& views) {
  const DispatchGuard recording(dispatch_state().with_grad(true));
  const std::shared_ptr<Storage>& storage = views[0].impl_().storage;
  const DType dtype = as_real(bare(views[0])).dtype();
  const Tensor base = make_tensor(storage, {{storage->size / itemsize(dtype)}, dtype});
  const auto node = make_backward_node<SpreadOverViews>(views);
  node->outputs = {outline(base)};
  return with_history(base, {node, 0});
}

// The tracked inputs, by storage. An entry is undefined if two inputs share the storage, because it is then
// unknown which of them a result is a view of.
std::map<const Storage*, Tensor> tracked_inputs(std::span<const Value> inputs) {
  std::map<const Storage*, Tensor> found;
  for (const Value& input : inputs) {
    for_tensors(input, [&](const Tensor& t) {
      if (!is_tracked(t)) return;
      const auto [entry, is_first] = found.try_emplace(storage_of(t), t);
      if (!is_first) entry->second = Tensor();
    });
  }
  return found;
}

}  // namespace

void link_shared_results(std::span<const Value> inputs, const TensorList& results) {
  std::map<const Storage*, TensorList> sharing;
  for (const Tensor& t : results) {
    if (t.numel() > 0 && t.impl_().storage.use_count() > 1) sharing[storage_of(t)].push_back(t);
  }
  if (sharing.empty()) return;
  const std::map<const Storage*, Tensor> given = tracked_inputs(inputs);
  const auto fills_storage = [](const Tensor& t) { return is_dense(t) && nbytes(t) == storage_of(t)->size; };
  for (const auto& [storage, views] : sharing) {
    // The base is the input that owns the storage, or a result that spans it, or else a new tensor.
    Tensor base;
    if (const auto input = given.find(storage); input != given.end())
      base = input->second;
    else if (const auto whole = std::ranges::find_if(views, fills_storage); whole != views.end())
      base = *whole;
    else if (views.size() > 1)
      base = base_under(views);
    if (!base.defined()) continue;
    for (const Tensor& view : views) {
      if (is_same(view, base)) continue;
      const Edge history = edge_of(view);
      link_view(view, base);
      set_history(view, history);
    }
  }
}

}  // namespace taper::detail
