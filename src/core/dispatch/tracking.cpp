#include "core/dispatch/tracking.h"

#include <taper/ops.h>

#include "core/dispatch/transform_hooks.h"

namespace taper::detail {

bool is_tracked(const TensorList& tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& t) { return is_tracked(t); });
}

bool is_tracked(std::span<const Value> values) {
  bool found = false;
  for (const Value& value : values)
    for_tensors(value, [&](const Tensor& t) { found = found || is_tracked(t); });
  return found;
}

bool is_transformed(const TensorList& tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& t) { return is_transformed(t); });
}

Tensor bare(const Tensor& t) {
  if (!t.defined()) return t;
  Tensor result = make_view(Geometry(t));
  result.impl_().wrapped_number = is_wrapped(t);
  result.impl_().symbol = t.impl_().symbol;
  result.impl_().dynamic_dims = t.impl_().dynamic_dims;
  if (t.impl_().transformed) result.impl_().transformed = wrapper_link(t);
  return result;
}

Tensor with_elements(const Tensor& t) {
  check(!is_batched(t),
        "under vmap a tensor has a value for each example, so its elements cannot be read. Return the tensor "
        "from "
        "the mapped function, or look at the batch with func.debug_unwrap()");
  return is_wrapper(t) ? transform_hooks()->unwrapped(t) : t;
}

void link_view(const Tensor& view, const Tensor& source) {
  if (is_integral(view.dtype()) || view.impl_().base) return;
  TensorImpl* base = source.impl_().base ? source.impl_().base : &source.impl_();
  base->references.fetch_add(1, std::memory_order_relaxed);
  view.impl_().base = base;
}

// The temporary handle releases the reference to the base.
void unlink_view(const Tensor& view) { Tensor::adopt_(std::exchange(view.impl_().base, nullptr)); }

Tensor sum_to(const Tensor& grad, const Tensor& like) {
  const int64_t added = grad.dim() - like.dim();
  broadcast_strides(like, grad.shape());  // Raises the error if the shapes do not fit.
  const auto varies = [](const Tensor& t, int64_t d) { return (t.impl_().dynamic_dims >> d & 1) != 0; };
  Shape dims = row_major_order(added);  // The leading dimensions that `like` lacks.
  for (int64_t d = 0; d < like.dim(); ++d) {
    const bool is_one = grad.shape()[added + d] == 1;
    if (like.shape()[d] != 1 || (is_one && !varies(grad, added + d))) continue;
    // Both sizes are 1 in the example but may vary, so only a run can tell whether there is a broadcast.
    if (is_one && varies(like, d)) return sum_to_size(grad, sizes_of(like));
    dims.push_back(added + d);
  }
  if (dims.empty()) return grad;
  if (dims.size() == added) return sum(grad, dims);
  const Tensor summed = sum(grad, dims, /*keepdim=*/true);
  return added == 0 ? summed : summed.squeeze(row_major_order(added));
}

}  // namespace taper::detail
