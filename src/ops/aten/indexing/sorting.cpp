// Sorting, searching and finding distinct values.
#include <boost/sort/pdqsort/pdqsort.hpp>
#include <numeric>

#include "backends/cpu/kernels/kernels.h"
#include "ops/support/define.h"
#include "ops/support/lines.h"

namespace taper::detail {
namespace {

// As in PyTorch, NaN sorts after every number.
template <class T>
bool sorts_before(T a, T b) {
  return a < b || (a == a && b != b);
}

// Maps a value to an unsigned integer of the same size that sorts in the same order.
template <class T>
auto sort_key(T value) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);
  const auto bits = std::bit_cast<Bits>(value + 0);  // Adding makes -0 the same as 0.
  if constexpr (std::is_integral_v<T>) return bits ^ kSign;
  if (value != value) return ~Bits{0};
  // Flip the sign bit of a positive float, and every bit of a negative one.
  return bits ^ (kSign | -(bits / kSign));
}

// Writes the indices of the first out.size() values in sorted order. An Item is an integer with a value's key
// in its high half and the index in its low half. So one comparison orders two items, and the sort is stable.
template <class Item, class T>
void argsort_line(const T* in, int64_t length, bool descending, std::span<int64_t> out) {
  constexpr int kIndexBits = 4 * sizeof(Item);
  const Scratch<Item> scratch(length);
  Item* items = scratch.data();
  for (int64_t i = 0; i < length; ++i)
    items[i] = Item{descending ? ~sort_key(in[i]) : sort_key(in[i])} << kIndexBits | i;
  const int64_t count = std::ssize(out);
  // A heap is faster when only a few of the values are wanted.
  if (count * 32 < length) {
    std::partial_sort(items, items + count, items + length);
  } else {
    std::nth_element(items, items + count, items + length);
    boost::sort::pdqsort_branchless(items, items + count);
  }
  std::transform(items, items + count, out.begin(),
                 [](Item item) { return item << kIndexBits >> kIndexBits; });
}

// Writes the indices of the first values of each sorted line, as many as `out` has room for.
void argsort_into(const Context& c, const Tensor& t, int64_t dim, bool descending, const Tensor& out) {
  const int64_t count = line_length(out, dim);
  for_each_line<int64_t>(c, t, dim, out, 16, [&]<class T>(const T* in, int64_t length, int64_t* first) {
    const std::span indices(first, count);
    if (sizeof(T) == 4 && length <= UINT32_MAX)
      argsort_line<uint64_t>(in, length, descending, indices);
    else
      argsort_line<__uint128_t>(in, length, descending, indices);
  });
}

Spec arg_extremum_spec(const Tensor& t, std::optional<int64_t> dim, bool keepdim) {
  check_comparable(t);
  check_index((dim ? line_length(t, *dim) : t.numel()) > 0, "cannot reduce an empty dimension of shape {}",
              t.shape());
  Shape shape = dim ? t.shape() : Shape::filled(keepdim ? t.dim() : 0, 1);
  if (dim && t.dim() > 0) {
    shape[wrap_dim(*dim, t.dim())] = 1;
    if (!keepdim) shape.erase(wrap_dim(*dim, t.dim()));
  }
  return {shape, DType::int64};
}

// The index of the largest or smallest value. The first NaN wins, and otherwise the first of equal values.
template <class T>
int64_t arg_extremum(const T* x, int64_t length, bool largest) {
  if constexpr (std::is_same_v<T, float>) {
    // Find the value with SIMD, and then search for it. The search fails for a NaN, which the loop below
    // handles.
    const float extreme =
        cpu::kernels().reduce(largest ? PointwiseOp::maximum : PointwiseOp::minimum, x, length);
    if (const int64_t index = std::find(x, x + length, extreme) - x; index < length) return index;
  }
  int64_t best = 0;
  for (int64_t i = 1; i < length && x[best] == x[best]; ++i) {
    if (!(largest ? x[i] <= x[best] : x[i] >= x[best])) best = i;
  }
  return best;
}

// arg_extremum() for a line whose dtype is smaller than T. The line is converted one block at a time, so no
// copy of the whole tensor is made. Slot 0 of the block holds the best value so far.
template <class T>
int64_t arg_extremum_converting(const cpu::Run& line, int64_t length, bool largest) {
  constexpr int64_t kBlock = 4096;
  const Scratch<T> block(std::min(kBlock, length) + 1);
  int64_t best = 0;
  for (int64_t first = 0; first < length; first += kBlock) {
    const int64_t count = std::min(kBlock, length - first);
    cpu::convert({reinterpret_cast<std::byte*>(&block[1]), dtype_of<T>()},
                 {line.data + first * line.stride * itemsize(line.dtype), line.dtype, line.stride}, count);
    if (first == 0) block[0] = block[1];
    const int64_t index = arg_extremum(block.data(), count + 1, largest);
    if (index > 0) best = first + index - 1;
    block[0] = block[index];
  }
  return best;
}

void arg_extremum_into(const Context& c, const Tensor& t, std::optional<int64_t> given_dim, bool largest,
                       const Tensor& out) {
  const Tensor in = given_dim ? unsqueeze_if_0d(t) : t.flatten();
  const int64_t dim = given_dim.value_or(0);
  const Tensor indices = out.view(arg_extremum_spec(in, dim, true).shape);
  if (in.dtype() == compute_type(in.dtype())) {
    return for_each_line<int64_t>(c, in, dim, indices, 2, [&](const auto* x, int64_t length, int64_t* index) {
      *index = arg_extremum(x, length, largest);
    });
  }
  const std::array operands{operand(indices), operand(in)};
  const cpu::Loop lines(indices.shape(), operands);
  const cpu::Loop::Offsets step = lines.strides[0];
  const int64_t length = in.size(dim);
  const int64_t stride = in.stride(dim);
  const auto find =
      is_integral(in.dtype()) ? arg_extremum_converting<int64_t> : arg_extremum_converting<float>;
  c.parallel_for(lines.count, 2 * length, [&](int64_t begin, int64_t end) {
    lines.for_runs(begin, end, [&](const cpu::Loop::Offsets& at, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        pointer<int64_t>(indices)[at[0] + i * step[0]] =
            find({operands[1].at(at[1] + i * step[1]), in.dtype(), stride}, length, largest);
      }
    });
  });
}

// A matrix with one flattened row for each slice of `t` along `dim`.
Tensor slices_as_rows(const Tensor& t, int64_t dim) {
  check_rank(t, 1, kMaxRank);
  return t.movedim(dim, 0).unsqueeze(-1).flatten(1);
}

}  // namespace

TAPER_OP(argmax, "aten::argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return arg_extremum_spec(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { arg_extremum_into(c, a.self, a.dim, true, out); },
};

TAPER_OP(argmin, "aten::argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return arg_extremum_spec(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { arg_extremum_into(c, a.self, a.dim, false, out); },
};

TAPER_OP(max_dim,
         "aten::max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"){
  .ref =
      [](const Args& a) { return values_and_indices(a.self, a.dim, argmax(a.self, a.dim, true), a.keepdim); },
};

TAPER_OP(min_dim,
         "aten::min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"){
  .ref =
      [](const Args& a) { return values_and_indices(a.self, a.dim, argmin(a.self, a.dim, true), a.keepdim); },
};

// The indices of the first `count` values of each line in stable sorted order. sort, topk and kthvalue are
// built on it.
TAPER_OP(rank, "taper::rank(Tensor self, SymInt count, int dim, bool descending) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_comparable(a.self);
        const int64_t length = line_length(a.self, a.dim);
        check(a.count.value() >= 0 && a.count.value() <= length,
              "cannot take {} of the {} values along dimension {}", a.count.value(), length, a.dim);
        Shape shape = a.self.shape();
        if (a.self.dim() > 0) shape[wrap_dim(a.dim, a.self.dim())] = a.count.value();
        return Spec{shape, DType::int64};
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { argsort_into(c, a.self, a.dim, a.descending, out); },
};

TAPER_OP(argsort, "aten::argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        return rank(a.self, size_of(unsqueeze_if_0d(a.self), a.dim), a.dim, a.descending);
      },
};

TAPER_OP(argsort_stable,
         "aten::argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor"){
  .ref = [](const Args& a) { return argsort(a.self, a.dim, a.descending); }};
TAPER_OP(sort,
         "aten::sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)"){
  .ref =
      [](const Args& a) { return values_and_indices(a.self, a.dim, argsort(a.self, a.dim, a.descending)); },
};

TAPER_OP(sort_stable,
         "aten::sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor "
         "values, Tensor indices)"){.ref = [](const Args& a) { return sort(a.self, a.dim, a.descending); }};
TAPER_OP(topk,
         "aten::topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor "
         "values, Tensor indices)"){
  .ref = [](const Args& a) { return values_and_indices(a.self, a.dim, rank(a.self, a.k, a.dim, a.largest)); },
};

TAPER_OP(searchsorted_Tensor,
         "aten::searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False, bool "
         "right=False, str? side=None, Tensor? sorter=None) -> Tensor"){
  .tags = Tag::writes_exact,
  .meta =
      [](const Args& a) {
        const Tensor& sorted = a.sorted_sequence;
        check_rank(sorted, 1, kMaxRank, "the sorted sequence");
        check(sorted.dim() == 1 ||
                  (a.self.dim() == sorted.dim() &&
                   a.self.shape().slice(0, a.self.dim() - 1) == sorted.shape().slice(0, sorted.dim() - 1)),
              "shapes {} and {} must differ only in the last dimension", sorted.shape(), a.self.shape());
        check(a.side.value_or("right") == "right" || (a.side == "left" && !a.right),
              "side must be 'left' or 'right', and agree with `right`");
        return Spec{a.self.shape(), a.out_int32 ? DType::int32 : DType::int64};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const DType common = result_type(a.sorted_sequence, a.self);
        const DType compute = compute_type(common);
        const auto comparable = [&](const Tensor& t) {
          return as_dense(is_half(common) ? as_dense(t, common) : t, compute);
        };
        const Tensor sorted =
            comparable(a.sorter.defined() ? a.sorted_sequence.gather(-1, a.sorter) : a.sorted_sequence);
        const Tensor wanted = comparable(a.self);
        const int64_t length = sorted.size(-1);
        const int64_t per_line = sorted.dim() == 1 ? out.numel() : out.size(-1);
        const bool right = a.right || a.side == "right";
        fill_as_dense(c, out, DType::int64, row_major_order(out.dim()), [&](const Tensor& result) {
          with_real_type(compute, [&]<class T>(T) {
            for (int64_t i = 0; i < out.numel(); ++i) {
              const T* line = pointer<T>(sorted) + i / per_line * length;
              const T value = pointer<T>(wanted)[i];
              const auto is_before = [&](T x) { return !(right ? x > value : x >= value); };
              pointer<int64_t>(result)[i] = std::partition_point(line, line + length, is_before) - line;
            }
          });
        });
      },
};

TAPER_OP(bucketize_Tensor,
         "aten::bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False) "
         "-> Tensor"){
  .tags = Tag::writes_exact,
  .ref =
      [](const Args& a) {
        check_rank(a.boundaries, 1, 1, "the boundaries");
        return searchsorted(a.boundaries, a.self, a.out_int32, a.right);
      },
};

TAPER_OP(_unique2,
         "aten::_unique2(Tensor self, bool sorted=True, bool return_inverse=False, bool return_counts=False) "
         "-> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const auto [sorted, indices] = sort(a.self.flatten());
        std::array result = unique_consecutive(sorted, a.return_inverse, a.return_counts);
        if (a.return_inverse) result[1] = result[1].scatter(0, indices, result[1]).view_as(a.self);
        return result;
      },
};

TAPER_OP(msort,
         "aten::msort(Tensor self) -> Tensor"){.ref = [](const Args& a) { return sort(a.self, 0)[0]; }};
TAPER_OP(searchsorted_Scalar,
         "aten::searchsorted.Scalar(Tensor sorted_sequence, Scalar self, *, bool out_int32=False, bool "
         "right=False, str? side=None, Tensor? sorter=None) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref =
      [](const Args& a) {
        return searchsorted(a.sorted_sequence, wrap(a.self), a.out_int32, a.right, a.side, a.sorter);
      },
};
TAPER_OP(bucketize_Scalar,
         "aten::bucketize.Scalar(Scalar self, Tensor boundaries, *, bool out_int32=False, bool right=False) "
         "-> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return bucketize(wrap(a.self), a.boundaries, a.out_int32, a.right); },
};

TAPER_OP(unique_consecutive,
         "aten::unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, int? "
         "dim=None) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        if (a.dim && (*a.dim != 0 || a.self.dim() != 1))
          return unique_dim_consecutive(a.self, *a.dim, a.return_inverse, a.return_counts);
        const auto [found, inverse, counts] = unique_dim_consecutive(a.self.flatten(), 0);
        return std::array{found, a.return_inverse ? inverse.view_as(a.self) : counts.new_empty({0}),
                          a.return_counts ? counts : counts.new_empty({0})};
      },
};

// As in PyTorch, the inverse and the counts are returned even if they were not asked for.
TAPER_OP(unique_dim_consecutive,
         "aten::unique_dim_consecutive(Tensor self, int dim, bool return_inverse=False, bool "
         "return_counts=False) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const Tensor rows = slices_as_rows(a.self, a.dim);
        // A row starts a run if it is the first row, or differs from the row before it.
        const Tensor is_first = cat({rows.new_ones({min_size(size_of(rows, 0), 1)}, DType::bool_),
                                     any(rows.slice(0, 1) != rows.slice(0, 0, -1), 1)});
        const Tensor starts = nonzero(is_first).flatten();
        return std::array{a.self.index_select(a.dim, starts), cumsum(is_first, 0) - 1,
                          diff(starts, 1, 0, Tensor(), starts.new_full({1}, size_of(rows, 0)))};
      },
};

TAPER_OP(unique_dim,
         "aten::unique_dim(Tensor self, int dim, bool sorted=True, bool return_inverse=False, bool "
         "return_counts=False) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const Tensor indices = rank_rows(slices_as_rows(a.self, a.dim));
        const auto [found, inverse, counts] =
            unique_dim_consecutive(a.self.index_select(a.dim, indices), a.dim);
        return std::array{found, inverse.scatter(0, indices, inverse), counts};
      },
};

TAPER_OP(_unique,
         "aten::_unique(Tensor self, bool sorted=True, bool return_inverse=False) -> (Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const auto [found, inverse, counts] = _unique2(a.self, a.sorted, a.return_inverse);
        return std::array{found, inverse};
      },
};

// The indices that sort a matrix's rows lexicographically.
TAPER_OP(rank_rows, "taper::rank_rows(Tensor self) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_rank(a.self, 2, 2);
        check_comparable(a.self);
        return Spec{{a.self.size(0)}, DType::int64};
      },
  .cpu =
      [](const Context&, const Args& a, const Tensor& out) {
        const Tensor rows = as_compute_type(a.self);
        const std::span indices(pointer<int64_t>(out), out.numel());
        std::iota(indices.begin(), indices.end(), 0);
        with_real_type(rows.dtype(), [&]<class T>(T) {
          const auto row = [x = pointer<T>(rows), width = rows.size(1)](int64_t i) {
            return std::span(x + i * width, width);
          };
          std::ranges::stable_sort(indices, [&](int64_t i, int64_t j) {
            return std::ranges::lexicographical_compare(row(i), row(j), sorts_before<T>);
          });
        });
      },
};

}  // namespace taper::detail
