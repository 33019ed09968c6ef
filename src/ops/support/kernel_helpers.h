// Helpers for the `meta` and `cpu` fields of a block: they choose a result's layout, and convert tensors to
// and from the layout that a CPU kernel wants. They bypass the dispatcher, so a ref must not use them on
// data.
//
// An "order" lists a tensor's dimensions from the outermost in memory to the innermost. A tensor is "dense"
// in an order if its elements lie in that order without gaps.
#pragma once

#include <optional>
#include <span>

#include "backends/cpu/kernels/pointwise/pointwise.h"
#include "core/dispatch/op.h"

namespace taper::detail {

// Runs a block's `map`: allocates the result and, unless `meta` is set, computes it.
Tensor run_map(const Map& map, bool meta);
// Computes a block's `map` into a result that is already allocated.
void fill_map(const Context& context, const Map& map, const Tensor& out);
// The order of a pointwise result. As in PyTorch, it follows the strides of the inputs.
Shape result_order(const Shape& shape, std::span<const Tensor* const> inputs);

// A tensor as the CPU kernels take it: a pointer, a dtype and strides.
inline cpu::Operand operand(const Tensor& t) { return {pointer(t), t.dtype(), t.strides()}; }
// Also broadcasts the tensor to `shape`.
inline cpu::Operand operand(const Tensor& t, const Shape& shape) {
  return {pointer(t), t.dtype(), broadcast_strides(t, shape)};
}

// Copies `from` into `to`, converting the dtype and broadcasting. The two must not overlap.
void copy_into(const Context& context, const Tensor& to, const Tensor& from);
// Returns `t` with the given dtype and dense in `order`, copying only if needed. An undefined `t` stays
// undefined.
Tensor as_dense(const Tensor& t, DType dtype, const Shape& order);
// Uses the contiguous order.
Tensor as_dense(const Tensor& t, DType dtype);
// Returns `t` contiguous and in its compute type: float32, float64, int64 or complex128.
Tensor as_compute_type(const Tensor& t);
// Lets a kernel that writes only one dtype and order fill any `out`. It calls `fill` on `out` itself if `out`
// has that dtype and order, and otherwise on a temporary that it then copies to `out`.
void fill_as_dense(const Context& context, const Tensor& out, DType dtype, const Shape& order,
                   FunctionRef<void(const Tensor&)> fill);
// The contiguous order, but with `dim` innermost.
Shape order_with_last(int64_t rank, int64_t dim);

// Whether the strides of a 4-d or 5-d tensor are ordered as channels-last. Gaps are allowed. A tensor that is
// contiguous as well, as one with a single channel is, does not count.
bool is_channels_last(const Tensor& t);
// The memory format that the strides of `t` suggest.
MemoryFormat memory_format_of(const Tensor& t);
// Describes a result with the dtype of `like`. It is channels-last if `like` is, and otherwise contiguous.
Spec image_spec(const Shape& shape, const Tensor& like);
// Describes a result with the shape of `t`, in the given memory format or else in the order of `t`.
Spec like_spec(const Tensor& t, DType dtype, std::optional<MemoryFormat> format = std::nullopt);

}  // namespace taper::detail
