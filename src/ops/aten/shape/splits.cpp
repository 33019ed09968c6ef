// Operators that split a tensor into a list of views.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// An expanded or empty tensor can have a huge dimension at no cost, but a list of that many views would not
// fit in memory.
int64_t checked_piece_count(int64_t count) {
  check_limit(Limit::allocation_bytes, checked_mul(count, sizeof(TensorImpl)),
              "out of memory: a list of so many pieces takes more than {} bytes");
  return count;
}

// Splits `t` into `count` pieces of `length` along `dim`. The last piece may be shorter.
TensorList split_by_length(const Tensor& t, int64_t dim, int64_t count, Size length) {
  SizeList lengths = SizeList::filled(checked_piece_count(count), length);
  lengths.back() = size_of(t, dim) - length * (count - 1);
  return split_with_sizes(t, lengths, dim);
}

// The gradient of each result of a split, with zeros for a piece that was not used.
TensorList gradients_of_pieces(const Back& b) {
  TensorList grads = b.grads;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) grads[i] = zeros_shaped_like(b.results[i]);
  }
  return grads;
}

// Checks the input of hsplit, vsplit or dsplit, and returns the dimension to split. hsplit splits a vector
// along its only dimension.
int64_t split_dim(const Tensor& t, int64_t min_rank, int64_t dim) {
  check_rank(t, min_rank, kMaxRank);
  return std::min(dim, t.dim() - 1);
}

TensorList split_evenly(const Tensor& t, int64_t sections, int64_t dim) {
  check(sections > 0 && t.size(dim) % sections == 0,
        "dimension {} of shape {} cannot be cut into {} equal parts", dim, t.shape(), sections);
  return tensor_split(t, Size(sections), dim);
}

}  // namespace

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
        return split_by_length(a.self, a.dim, size == 0 ? 1 : ceil_div(size, length), std::min(length, size));
      },
};

TAPER_OP(split_sizes,
         "aten::split.sizes(Tensor(a -> *) self, SymInt[] split_size, int dim=0) -> Tensor(a)[]"){
  .ref = [](const Args& a) { return split_with_sizes(a.self, a.split_size, a.dim); }};
TAPER_OP(unsafe_split_Tensor,
         "aten::unsafe_split.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return split(a.self, a.split_size, a.dim); },
};
TAPER_OP(unsafe_chunk, "aten::unsafe_chunk(Tensor self, int chunks, int dim=0) -> Tensor[]"){
  .tags = Tag::may_alias, .ref = [](const Args& a) { return chunk(a.self, a.chunks, a.dim); }};

TAPER_OP(chunk, "aten::chunk(Tensor(a -> *) self, int chunks, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        check(a.chunks > 0, "the number of chunks must be positive, not {}", a.chunks);
        const int64_t size = size_of(a.self, a.dim).value();
        const int64_t length = ceil_div(size, a.chunks);
        return split_by_length(a.self, a.dim, size == 0 ? a.chunks : ceil_div(size, length), length);
      },
};

TAPER_OP(tensor_split_indices,
         "aten::tensor_split.indices(Tensor(a -> *) self, SymInt[] indices, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        TensorList result;
        Size start = 0;
        for (const Size end : a.indices) {
          result.push_back(a.self.slice(a.dim, start, end));
          start = end;
        }
        result.push_back(a.self.slice(a.dim, start));
        return result;
      },
};

TAPER_OP(tensor_split_sections,
         "aten::tensor_split.sections(Tensor(a -> *) self, SymInt sections, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        const int64_t count = checked_piece_count(a.sections.value());
        check(count > 0, "the number of sections must be positive, not {}", count);
        const Size size = size_of(a.self, a.dim);
        // The first size % count pieces get one element more than the others.
        SizeList cuts;
        for (int64_t i = 1; i < count; ++i) cuts.push_back(size / count * i + min_size(size % count, i));
        return tensor_split(a.self, cuts, a.dim);
      },
};

TAPER_OP(unbind_int, "aten::unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]"){
  .ref =
      [](const Args& a) {
        TensorList result;
        const int64_t count = checked_piece_count(size_of(a.self, a.dim).value());
        for (int64_t i = 0; i < count; ++i) result.push_back(a.self.select(a.dim, i));
        return result;
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return stack(gradients_of_pieces(b), a.dim); }},
};
TAPER_OP(unsafe_split_with_sizes,
         "aten::unsafe_split_with_sizes(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return split_with_sizes(a.self, a.split_sizes, a.dim); },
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
