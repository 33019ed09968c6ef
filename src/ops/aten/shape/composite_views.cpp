// View operators that are refs over the primitive views in views.cpp.
#include "core/conjugates.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// PyTorch's conj() is a lazy view. Here it is a copy, which core/conjugates.h keeps tied to the original.
Tensor tied_conjugate(const Tensor& t) {
  Tensor copy = conjugate(t);
  tie_conjugate(copy, t);
  return copy;
}

}  // namespace

TAPER_OP(detach, "aten::detach(Tensor(a) self) -> Tensor(a)"){
  .tags = Tag::identity | Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const NoGrad no_grad;
        return alias(a.self);
      },
};
TAPER_OP(detach_, "aten::detach_(Tensor(a!) self) -> Tensor(a!)"){
  .tags = Tag::no_gradient,
  .ref = [](const Args& a) { return a.self; },
};

TAPER_OP(lift_fresh, "aten::lift_fresh(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self; }};
TAPER_OP(resolve_conj, "aten::resolve_conj(Tensor(a) self) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        const bool may_be_tied = is_complex(a.self.dtype()) && (is_meta(a.self) || is_tied_conjugate(a.self));
        return may_be_tied ? a.self.clone() : a.self;
      },
};
TAPER_OP(resolve_neg, "aten::resolve_neg(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self; }};
TAPER_OP(_unsafe_view, "aten::_unsafe_view(Tensor self, SymInt[] size) -> Tensor"){
  .tags = Tag::may_alias, .ref = [](const Args& a) { return a.self.view(a.size); }};
TAPER_OP(view_as, "aten::view_as(Tensor(a) self, Tensor other) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self.view(sizes_of(a.other)); }};
TAPER_OP(reshape_as, "aten::reshape_as(Tensor(a) self, Tensor other) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self.reshape(sizes_of(a.other)); }};
TAPER_OP(expand_as, "aten::expand_as(Tensor(a) self, Tensor other) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self.expand(sizes_of(a.other)); }};
TAPER_OP(broadcast_to, "aten::broadcast_to(Tensor(a) self, SymInt[] size) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self.expand(a.size); }};
TAPER_OP(ravel, "aten::ravel(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self.contiguous().view({-1}); }};
TAPER_OP(swapaxes, "aten::swapaxes(Tensor(a) self, int axis0, int axis1) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self.transpose(a.axis0, a.axis1); }};
TAPER_OP(swapdims, "aten::swapdims(Tensor(a) self, int dim0, int dim1) -> Tensor(a)"){
  .ref = [](const Args& a) { return a.self.transpose(a.dim0, a.dim1); }};
TAPER_OP(movedim_int, "aten::movedim.int(Tensor(a) self, int source, int destination) -> Tensor(a)"){
  .ref = [](const Args& a) { return movedim(a.self, Shape{a.source}, Shape{a.destination}); }};
TAPER_OP(moveaxis_int, "aten::moveaxis.int(Tensor(a) self, int source, int destination) -> Tensor(a)"){
  .ref = [](const Args& a) { return movedim(a.self, a.source, a.destination); }};
TAPER_OP(real, "aten::real(Tensor(a) self) -> Tensor(a)"){
  .ref =
      [](const Args& a) { return is_complex(a.self.dtype()) ? view_as_real(a.self).select(-1, 0) : a.self; },
};

TAPER_OP(imag, "aten::imag(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return view_as_real(a.self).select(-1, 1); }};
TAPER_OP(atleast_1d, "aten::atleast_1d(Tensor self) -> Tensor"){
  .tags = Tag::may_alias, .ref = [](const Args& a) { return unsqueeze_if_0d(a.self); }};
TAPER_OP(atleast_2d, "aten::atleast_2d(Tensor self) -> Tensor"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return a.self.dim() >= 2 ? a.self : unsqueeze_if_0d(a.self).unsqueeze(0); },
};

TAPER_OP(t, "aten::t(Tensor(a) self) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 0, 2);
        return a.self.transpose(0, -1);
      },
};

TAPER_OP(mT, "aten::mT(Tensor(a) self) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        check(a.self.dim() != 1, "expected matrices, but the shape is {}", a.self.shape());
        return a.self.dim() == 0 ? alias(a.self) : a.self.transpose(-2, -1);
      },
};

TAPER_OP(numpy_T, "aten::numpy_T(Tensor(a) self) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        Shape order = row_major_order(a.self.dim());
        std::ranges::reverse(order);
        return a.self.permute(order);
      },
};

TAPER_OP(movedim_intlist,
         "aten::movedim.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        const int64_t rank = a.self.dim();
        check(a.source.size() == a.destination.size(), "source {} and destination {} differ in length",
              a.source, a.destination);
        const DimSet moved(a.source, rank);
        const DimSet taken(a.destination, rank);
        Shape order = row_major_order(rank);
        for (int64_t i = 0; rank > 0 && i < a.source.size(); ++i)
          order[wrap_dim(a.destination[i], rank)] = wrap_dim(a.source[i], rank);
        // The dimensions that are not moved fill the remaining positions in their original order.
        for (int64_t d = 0, next = 0; d < rank; ++d) {
          while (next < rank && moved.has(next)) ++next;
          if (!taken.has(d)) order[d] = next++;
        }
        return a.self.permute(order);
      },
};

TAPER_OP(flatten_using_ints,
         "aten::flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        const int64_t first = wrap_dim(a.start_dim, a.self.dim());
        const int64_t last = wrap_dim(a.end_dim, a.self.dim());
        check(first <= last, "start_dim {} comes after end_dim {}", a.start_dim, a.end_dim);
        if (first == last) return unsqueeze_if_0d(a.self);
        const SizeList sizes = sizes_of(a.self);
        return a.self.reshape(sizes.slice(0, first) + SizeList{product(sizes.slice(first, last + 1))} +
                              sizes.slice(last + 1, sizes.size()));
      },
};

TAPER_OP(unflatten_int, "aten::unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        const Size whole = size_of(a.self, a.dim);
        const int64_t dim = wrap_dim(a.dim, a.self.dim());
        SizeList parts = a.sizes;
        // With one size of -1, the product of all the sizes is minus the product of the others.
        for (Size& part : parts) {
          if (part.example_() == -1) part = whole / (product(a.sizes) * -1);
        }
        check(!parts.empty() && product(examples(parts)) == whole.example_(),
              "sizes {} do not multiply to {}, the size of dimension {}", examples(a.sizes), whole.example_(),
              dim);
        const SizeList sizes = sizes_of(a.self);
        return a.self.view(sizes.slice(0, dim) + parts + sizes.slice(dim + 1, sizes.size()));
      },
};

TAPER_OP(narrow, "aten::narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        const int64_t size = a.self.size(a.dim);
        const int64_t start = a.start.example_();
        check_index(start >= -size && start <= size, "start {} is out of range for a dimension of size {}",
                    start, size);
        check(a.length.example_() >= 0 && a.length.example_() <= (start < 0 ? -start : size - start),
              "{} elements from {} do not fit a dimension of size {}", a.length.example_(), start, size);
        return a.self.slice(a.dim, a.start).slice(a.dim, 0, a.length);
      },
};

TAPER_OP(broadcast_tensors, "aten::broadcast_tensors(Tensor[] tensors) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        if (a.tensors.empty()) return TensorList();
        // Let a pointwise operator find the common shape, so that sizes which vary stay symbolic.
        Tensor whole = scalar_tensor(false, DType::bool_);
        for (const Tensor& t : a.tensors) whole = whole | scalar_tensor(false, DType::bool_).expand_as(t);
        TensorList result;
        for (const Tensor& t : a.tensors) result.push_back(t.expand_as(whole));
        return result;
      },
};

TAPER_OP(meshgrid, "aten::meshgrid(Tensor[] tensors) -> Tensor[]"){
  .tags = Tag::may_alias, .ref = [](const Args& a) { return meshgrid(a.tensors, "ij"); }};

TAPER_OP(meshgrid_indexing, "aten::meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        check(a.indexing == "ij" || a.indexing == "xy", "indexing must be 'ij' or 'xy', not '{}'",
              a.indexing);
        const auto rank = static_cast<int64_t>(a.tensors.size());
        SizeList sizes;
        for (const Tensor& t : a.tensors) {
          check_rank(t, 0, 1);
          check_same_dtype(t, a.tensors[0]);
          sizes.push_back(numel_of(t));
        }
        TensorList grids;
        for (int64_t d = 0; d < rank; ++d) {
          const Tensor grid = broadcast_along(a.tensors[d], d, rank).expand(sizes);
          grids.push_back(a.indexing == "xy" && rank > 1 ? grid.transpose(0, 1) : grid);
        }
        return grids;
      },
};

TAPER_OP(narrow_Tensor,
         "aten::narrow.Tensor(Tensor(a) self, int dim, Tensor start, SymInt length) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        check(a.start.dim() == 0 && is_integral(a.start.dtype()) && a.start.dtype() != DType::bool_,
              "the start must be an integer with no dimensions");
        return a.self.narrow(a.dim, as_size(a.start.item()), a.length);
      },
};

TAPER_OP(cartesian_prod, "aten::cartesian_prod(Tensor[] tensors) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        for (const Tensor& t : a.tensors) check_rank(t, 1, 1);
        return a.tensors.size() == 1 ? a.tensors[0] : stack(meshgrid(a.tensors), -1).flatten(0, -2);
      },
};

TAPER_OP(conj, "aten::conj(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return tied_conjugate(a.self); }};
TAPER_OP(_conj, "aten::_conj(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return tied_conjugate(a.self); }};
TAPER_OP(mH, "aten::mH(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return tied_conjugate(a.self).mT(); }};

TAPER_OP(matrix_H, "aten::matrix_H(Tensor(a) self) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        check(a.self.dim() == 2 || a.self.dim() == 0, "expected a matrix, but the shape is {}",
              a.self.shape());
        return mH(a.self);
      },
};

TAPER_OP(atleast_3d, "aten::atleast_3d(Tensor self) -> Tensor"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return a.self.dim() >= 3 ? a.self : atleast_2d(a.self).unsqueeze(-1); },
};
TAPER_OP(atleast_1d_Sequence, "aten::atleast_1d.Sequence(Tensor[] tensors) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return map_tensors(a.tensors, unsqueeze_if_0d); },
};
TAPER_OP(atleast_2d_Sequence, "aten::atleast_2d.Sequence(Tensor[] tensors) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return map_tensors(a.tensors, [](const Tensor& t) { return atleast_2d(t); }); },
};
TAPER_OP(atleast_3d_Sequence, "aten::atleast_3d.Sequence(Tensor[] tensors) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return map_tensors(a.tensors, [](const Tensor& t) { return atleast_3d(t); }); },
};

}  // namespace taper::detail
