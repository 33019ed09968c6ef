// The gradients of views, which put a part back among zeros or sum what was repeated.
#include "ops/aten/shape/strided_pair.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// False may also be said of a few layouts that interleave without meeting.
bool is_distinct(const Shape& shape, const Shape& strides) {
  const Shape order = order_of(shape, strides);
  for (int64_t i = order.size() - 1, reach = 1; i >= 0; --i) {
    const int64_t d = order[i];
    if (shape[d] > 1 && strides[d] < reach) return false;
    reach += (shape[d] - 1) * strides[d];
  }
  return true;
}

}  // namespace

Tensor StridedPair::spread(const Tensor& values, const Placed& place) const {
  const Tensor line = values.new_zeros({length_});
  if (is_distinct(place.shape, place.strides))
    return as_strided_scatter(line, values, place.shape, place.strides, place.offset - first_);
  return line.index_add(0, read(arange(length_), place).flatten(), values.flatten());
}

Tensor StridedPair::read(const Tensor& line, const Placed& place) const {
  return line.as_strided(place.shape, place.strides, place.offset - first_);
}

Tensor StridedPair::gradient_of_whole(const Tensor& grad) const {
  Tensor line = spread(grad, part_);
  // Elements that share a place share its gradient.
  if (!is_distinct(whole_.shape, whole_.strides))
    line = line / clamp_min(spread(grad.new_ones(whole_.shape), whole_), 1);
  return read(line, whole_);
}

std::array<Tensor, 2> StridedPair::gradients_of_scatter(const Tensor& grad) const {
  const Tensor line = spread(grad, whole_);
  const Tensor rest =
      as_strided_scatter(line, grad.new_zeros({}), part_.shape, part_.strides, part_.offset - first_);
  return {read(rest, whole_), read(line, part_)};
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
        const Tensor places = arange(a.input_sizes[dim]).unfold(0, a.size, a.step).flatten();
        return index_select_backward(a.grad_in.movedim(-1, dim + 1).flatten(dim, dim + 1), a.input_sizes, dim,
                                     places);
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
        values(sizes_of(a.self));  // Which sizes are 1 must be known.
        if (a.size.empty()) return sum(a.self);
        return sum_to(a.self, allocate({values(a.size), a.self.dtype()}, true));
      },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.expand(sizes_of(a.self)); }},
};

// Adds zeros at the end of each dimension.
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
