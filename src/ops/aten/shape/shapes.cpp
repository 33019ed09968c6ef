// Views that are spelled in terms of the primitive ones, and splitting.
#include "core/conjugates.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// An expanded or empty tensor can be cut into more pieces than memory can describe.
int64_t piece_count(int64_t count) {
  check_limit(Limit::allocation_bytes, checked_mul(count, sizeof(TensorImpl)),
              "out of memory: a list of so many pieces takes more than {} bytes");
  return count;
}

// Pieces of `length` along `dim`, the last of which may be shorter.
TensorList pieces(const Tensor& t, int64_t dim, int64_t count, Size length) {
  SizeList lengths = SizeList::filled(piece_count(count), length);
  lengths.back() = size_of(t, dim) - length * (count - 1);
  return split_with_sizes(t, lengths, dim);
}

// The gradient of a tensor that was cut into the results.
TensorList gradients_of_pieces(const Back& b) {
  TensorList grads = b.grads;
  for (size_t i = 0; i < grads.size(); ++i)
    grads[i] = grads[i].defined() ? grads[i] : zeros_for(b.results[i]);
  return grads;
}

int64_t split_dim(const Tensor& t, int64_t least_rank, int64_t dim) {
  check_rank(t, least_rank, kMaxRank);
  return std::min(dim, t.dim() - 1);
}

TensorList split_evenly(const Tensor& t, int64_t sections, int64_t dim) {
  check(sections > 0 && t.size(dim) % sections == 0,
        "dimension {} of shape {} cannot be cut into {} equal parts", dim, t.shape(), sections);
  return tensor_split(t, Size(sections), dim);
}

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
TAPER_OP(resolve_conj, "aten::resolve_conj(Tensor(a) self) -> Tensor(a)"){.ref = [](const Args& a) {
  return is_complex(a.self.dtype()) && (is_meta(a.self) || is_tied_conjugate(a.self)) ? a.self.clone()
                                                                                      : a.self;
}};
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
  .tags = Tag::may_alias, .ref = [](const Args& a) { return with_a_dimension(a.self); }};
TAPER_OP(atleast_2d, "aten::atleast_2d(Tensor self) -> Tensor"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return a.self.dim() >= 2 ? a.self : with_a_dimension(a.self).unsqueeze(0); },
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
        if (first == last) return with_a_dimension(a.self);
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
          same_dtype(t, a.tensors[0]);
          sizes.push_back(numel_of(t));
        }
        TensorList grids;
        for (int64_t d = 0; d < rank; ++d) {
          const Tensor grid = along(a.tensors[d], d, rank).expand(sizes);
          grids.push_back(a.indexing == "xy" && rank > 1 ? grid.transpose(0, 1) : grid);
        }
        return grids;
      },
};

TAPER_OP(split_with_sizes,
         "aten::split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        TensorList result;
        Size start = 0;
        for (const Size length : a.split_sizes) {
          result.push_back(a.self.narrow(a.dim, start, length));
          start = start + length;
        }
        check(start.example_() == a.self.size(a.dim),
              "sizes {} do not add up to {}, the size of dimension {}", examples(a.split_sizes),
              a.self.size(a.dim), a.dim);
        return result;
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return cat(gradients_of_pieces(b), a.dim); }},
};

TAPER_OP(split_Tensor,
         "aten::split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        const int64_t size = size_of(a.self, a.dim).value();
        const int64_t length = a.split_size.value();
        check(length > 0 || (length == 0 && size == 0), "the split size must be positive, not {}", length);
        return pieces(a.self, a.dim, size == 0 ? 1 : ceil_div(size, length), std::min(length, size));
      },
};

TAPER_OP(split_sizes,
         "aten::split.sizes(Tensor(a -> *) self, SymInt[] split_size, int dim=0) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return split_with_sizes(a.self, a.split_size, a.dim); }};
TAPER_OP(unsafe_split_Tensor, "aten::unsafe_split.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]")
    {.tags = Tag::may_alias, .ref = [](const Args& a) { return split(a.self, a.split_size, a.dim); }};
TAPER_OP(unsafe_chunk, "aten::unsafe_chunk(Tensor self, int chunks, int dim=0) -> Tensor[]"){
  .tags = Tag::may_alias, .ref = [](const Args& a) { return chunk(a.self, a.chunks, a.dim); }};

TAPER_OP(chunk, "aten::chunk(Tensor(a -> *) self, int chunks, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        check(a.chunks > 0, "the number of chunks must be positive, not {}", a.chunks);
        const int64_t size = size_of(a.self, a.dim).value();
        const int64_t length = ceil_div(size, a.chunks);
        return pieces(a.self, a.dim, size == 0 ? a.chunks : ceil_div(size, length), length);
      },
};

TAPER_OP(tensor_split_indices,
         "aten::tensor_split.indices(Tensor(a -> *) self, SymInt[] indices, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        TensorList result;
        Size start = 0;
        for (const Size end : a.indices)
          result.push_back(a.self.slice(a.dim, std::exchange(start, end), end));
        result.push_back(a.self.slice(a.dim, start));
        return result;
      },
};

TAPER_OP(tensor_split_sections,
         "aten::tensor_split.sections(Tensor(a -> *) self, SymInt sections, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        const int64_t count = piece_count(a.sections.value());
        check(count > 0, "the number of sections must be positive, not {}", count);
        const Size size = size_of(a.self, a.dim);
        SizeList cuts;
        for (int64_t i = 1; i < count; ++i) cuts.push_back(size / count * i + min_size(size % count, i));
        return tensor_split(a.self, cuts, a.dim);
      },
};

TAPER_OP(unbind_int, "aten::unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        TensorList result;
        for (int64_t i = 0, size = piece_count(size_of(a.self, a.dim).value()); i < size; ++i)
          result.push_back(a.self.select(a.dim, i));
        return result;
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return stack(gradients_of_pieces(b), a.dim); }},
};

TAPER_OP(narrow_Tensor, "aten::narrow.Tensor(Tensor(a) self, int dim, Tensor start, SymInt length) -> Tensor(a)")
    {.ref = [](const Args& a) {
      check(a.start.dim() == 0 && is_integral(a.start.dtype()) && a.start.dtype() != DType::bool_,
            "the start must be an integer with no dimensions");
      return a.self.narrow(a.dim, as_size(a.start.item()), a.length);
    }};
TAPER_OP(unsafe_split_with_sizes,
         "aten::unsafe_split_with_sizes(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return split_with_sizes(a.self, a.split_sizes, a.dim); },
};

TAPER_OP(cartesian_prod, "aten::cartesian_prod(Tensor[] tensors) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        for (const Tensor& t : a.tensors) check_rank(t, 1, 1);
        return a.tensors.size() == 1 ? a.tensors[0] : stack(meshgrid(a.tensors), -1).flatten(0, -2);
      },
};

// Of a complex tensor these are copies, which core/conjugates.h ties to it.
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
  .ref = [](const Args& a) { return each(a.tensors, with_a_dimension); },
};
TAPER_OP(atleast_2d_Sequence, "aten::atleast_2d.Sequence(Tensor[] tensors) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return each(a.tensors, [](const Tensor& t) { return atleast_2d(t); }); },
};
TAPER_OP(atleast_3d_Sequence, "aten::atleast_3d.Sequence(Tensor[] tensors) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return each(a.tensors, [](const Tensor& t) { return atleast_3d(t); }); },
};

TAPER_OP(tensor_split_tensor_indices_or_sections,
         "aten::tensor_split.tensor_indices_or_sections(Tensor(a -> *) self, Tensor "
         "tensor_indices_or_sections, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        const Tensor& cuts = a.tensor_indices_or_sections;
        check(cuts.dtype() == DType::int64 && cuts.dim() <= 1,
              "expected one int64 or a list of them, not {} of shape {}", cuts.dtype(), cuts.shape());
        if (cuts.dim() == 0) return tensor_split(a.self, as_size(cuts.item()), a.dim);
        SizeList indices;
        for (const Tensor& cut : cuts.unbind(0)) indices.push_back(as_size(cut.item()));
        return tensor_split(a.self, indices, a.dim);
      },
};

TAPER_OP(hsplit_int, "aten::hsplit.int(Tensor(a -> *) self, int sections) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return split_evenly(a.self, a.sections, split_dim(a.self, 1, 1)); }};
TAPER_OP(vsplit_int, "aten::vsplit.int(Tensor(a -> *) self, int sections) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return split_evenly(a.self, a.sections, split_dim(a.self, 2, 0)); }};
TAPER_OP(dsplit_int, "aten::dsplit.int(Tensor(a -> *) self, int sections) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return split_evenly(a.self, a.sections, split_dim(a.self, 3, 2)); }};
TAPER_OP(hsplit_array, "aten::hsplit.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return tensor_split(a.self, SizeList(a.indices), split_dim(a.self, 1, 1)); }};
TAPER_OP(vsplit_array, "aten::vsplit.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return tensor_split(a.self, SizeList(a.indices), split_dim(a.self, 2, 0)); }};
TAPER_OP(dsplit_array, "aten::dsplit.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return tensor_split(a.self, SizeList(a.indices), split_dim(a.self, 3, 2)); }};

}  // namespace taper::detail
