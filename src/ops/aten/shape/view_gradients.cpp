// The backward operators of views. Each puts the gradient back among zeros, and sums where the view repeated
// elements.
#include "ops/aten/shape/as_strided_gradient.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Whether every element has an address of its own. The test is conservative: it also says no for a few
// layouts whose dimensions interleave without colliding.
bool has_no_self_overlap(const Shape& shape, const Shape& strides) {
  const Shape order = order_of(shape, strides);
  int64_t reach = 1;  // The extent of the dimensions inside this one.
  for (int64_t i = order.size() - 1; i >= 0; --i) {
    const int64_t d = order[i];
    if (shape[d] > 1 && strides[d] < reach) return false;
    reach += (shape[d] - 1) * strides[d];
  }
  return true;
}

}  // namespace

Tensor AsStridedGradient::add_to_storage(const Tensor& values, const StridedLayout& layout) const {
  const Tensor storage = values.new_zeros({length_});
  if (has_no_self_overlap(layout.shape, layout.strides))
    return as_strided_scatter(storage, values, layout.shape, layout.strides, layout.offset - first_);
  return storage.index_add(0, read_from_storage(arange(length_), layout).flatten(), values.flatten());
}

Tensor AsStridedGradient::read_from_storage(const Tensor& storage, const StridedLayout& layout) const {
  return storage.as_strided(layout.shape, layout.strides, layout.offset - first_);
}

Tensor AsStridedGradient::view_gradient(const Tensor& grad) const {
  Tensor storage = add_to_storage(grad, view_);
  // Input elements that share an address share its gradient equally.
  if (!has_no_self_overlap(input_.shape, input_.strides))
    storage = storage / clamp_min(add_to_storage(grad.new_ones(input_.shape), input_), 1);
  return read_from_storage(storage, input_);
}

std::array<Tensor, 2> AsStridedGradient::scatter_gradients(const Tensor& grad) const {
  const Tensor storage = add_to_storage(grad, input_);
  const Tensor rest =
      as_strided_scatter(storage, grad.new_zeros({}), view_.shape, view_.strides, view_.offset - first_);
  return {read_from_storage(rest, input_), read_from_storage(storage, view_)};
}

TAPER_OP(slice_backward,
         "aten::slice_backward(Tensor grad_output, SymInt[] input_sizes, int dim, SymInt start, SymInt end, "
         "SymInt step) -> Tensor"){
  .ref =
      [](const Args& a) {
        return slice_scatter(a.grad_output.new_zeros(a.input_sizes), a.grad_output, a.dim, a.start, a.end,
                             a.step);
      },
};

TAPER_OP(select_backward,
         "aten::select_backward(Tensor grad_output, SymInt[] input_sizes, int dim, SymInt index) -> Tensor"){
  .ref =
      [](const Args& a) {
        return select_scatter(a.grad_output.new_zeros(a.input_sizes), a.grad_output, a.dim, a.index);
      },
};

TAPER_OP(diagonal_backward,
         "aten::diagonal_backward(Tensor grad_output, SymInt[] input_sizes, int offset, int dim1, int dim2) "
         "-> Tensor"){
  .ref =
      [](const Args& a) {
        return diagonal_scatter(a.grad_output.new_zeros(a.input_sizes), a.grad_output, a.offset, a.dim1,
                                a.dim2);
      },
};

TAPER_OP(trace_backward, "aten::trace_backward(Tensor grad, SymInt[] sizes) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.sizes.size() == 2, "expected the sizes of a matrix, not {}", examples(a.sizes));
        return diagonal_backward(a.grad.expand({min_size(a.sizes[0], a.sizes[1])}), a.sizes, 0, 0, 1);
      },
};

TAPER_OP(
        unfold_backward,
        "aten::unfold_backward(Tensor grad_in, SymInt[] input_sizes, int dim, int size, int step) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (a.input_sizes.empty()) return sum(a.grad_in);
        const int64_t dim = wrap_dim(a.dim, a.input_sizes.size());
        const Tensor indices = arange(a.input_sizes[dim]).unfold(0, a.size, a.step).flatten();
        return index_select_backward(a.grad_in.movedim(-1, dim + 1).flatten(dim, dim + 1), a.input_sizes, dim,
                                     indices);
      },
};

TAPER_OP(index_select_backward,
         "aten::index_select_backward(Tensor grad, SymInt[] self_sizes, int dim, Tensor index) -> Tensor"){
  .ref = [](const Args& a) { return a.grad.new_zeros(a.self_sizes).index_add(a.dim, a.index, a.grad); },
};

TAPER_OP(masked_scatter_backward,
         "aten::masked_scatter_backward(Tensor grad_output, Tensor mask, SymInt[] sizes) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor taken = masked_select(a.grad_output, a.mask);
        return pad_to(taken, {product(a.sizes)}).view(a.sizes);
      },
};

TAPER_OP(sum_to_size, "aten::sum_to_size(Tensor self, SymInt[] size) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        values(sizes_of(a.self));  // Under capture this refuses sizes that vary, as any of them might be 1.
        if (a.size.empty()) return sum(a.self);
        return sum_to(a.self, allocate({values(a.size), a.self.dtype()}, true));
      },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.expand(sizes_of(a.self)); }},
};

// Pads the end of each dimension with zeros, up to the given size.
TAPER_OP(pad_to, "taper::pad_to(Tensor self, SymInt[] size) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        check_rank(a.self, a.size.size(), a.size.size());
        if (sizes_of(a.self) == a.size) return a.self;
        SizeList pad;
        for (int64_t d = a.size.size() - 1; d >= 0; --d)
          pad = pad + SizeList{0, a.size[d] - size_of(a.self, d)};
        return constant_pad_nd(a.self, pad);
      },
};

}  // namespace taper::detail
