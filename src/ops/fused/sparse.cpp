// The arithmetic of sparse matrices, on the dense tensors that make them up.
//
// A "grouping" lists a matrix's entries row by row, as int64 vectors: the offset of each row's first entry
// followed by the number of entries; each entry's column; and, unless the values are in this order already,
// the position of each entry's value. `by_row` is the grouping of the matrix, and `by_column` that of its
// transpose. Only gradients read `by_column`. If it is empty, they work it out each time.
#include "backends/cpu/kernels/sparse.h"

#include "ops/support/define.h"

namespace taper::detail {
namespace {

void check_grouping(const TensorList& grouping) {
  check(grouping.size() == 2 || grouping.size() == 3,
        "a grouping has offsets, columns and perhaps an order, not {} tensors", grouping.size());
  for (const Tensor& part : grouping) {
    check(part.dim() == 1 && part.dtype() == DType::int64, "a grouping has int64 vectors, not {} of shape {}",
          part.dtype(), part.shape());
  }
  check(grouping[0].numel() > 0, "a grouping has at least one offset");
  check(grouping.back().numel() == grouping[1].numel(), "a grouping has {} columns, but {} positions",
        grouping[1].numel(), grouping.back().numel());
}

Spec sparse_mm_spec(const op_sparse_mm::Args& a) {
  check_grouping(a.by_row);
  check_rank(a.dense, 2, 2, "the dense matrix");
  check(a.values.shape() == a.by_row[1].shape(), "there are {} entries, but the values have shape {}",
        a.by_row[1].numel(), a.values.shape());
  return {{a.by_row[0].numel() - 1, a.dense.size(1)}, check_same_dtype(a.values, a.dense)};
}

Spec sampled_mm_spec(const op_sparse_sampled_mm::Args& a) {
  check_grouping(a.by_row);
  check_rank(a.left, 2, 2, "the left matrix");
  check_rank(a.right, 2, 2, "the right matrix");
  check(a.left.size(0) == a.by_row[0].numel() - 1 && a.left.size(1) == a.right.size(1),
        "matrices of shapes {} and {} do not fit a sparse matrix of {} rows", a.left.shape(), a.right.shape(),
        a.by_row[0].numel() - 1);
  return {a.by_row[1].shape(), check_same_dtype(a.left, a.right)};
}

// The row of each entry of a grouping.
Tensor rows_of_entries(const TensorList& grouping) {
  return bucketize(arange(size_of(grouping[1], 0)), grouping[0], false, true) - 1;
}

// The grouping of the transpose of a matrix with that many columns.
template <class Args>
TensorList transposed_grouping(const Args& a, Size columns) {
  if (!a.by_column.empty()) return a.by_column;
  const auto [offsets, order] = group_by_key(a.by_row[1], columns);
  return {offsets, rows_of_entries(a.by_row).index_select(0, order),
          a.by_row.size() > 2 ? a.by_row[2].index_select(0, order) : order};
}

// Calls kernel(product) in float32 or float64.
template <class Kernel>
void run_sparse_product(const Context& c, const TensorList& grouping, const Tensor& left, const Tensor& right,
                        const Tensor& out, Kernel kernel) {
  const DType dtype = wide_type(out.dtype());
  const TensorList parts = map_tensors(grouping, [](const Tensor& t) { return as_dense(t, DType::int64); });
  const cpu::SparseRows pattern{parts[0].numel() - 1, parts[1].numel(), pointer<int64_t>(parts[0]),
                                pointer<int64_t>(parts[1]),
                                parts.size() > 2 ? pointer<int64_t>(parts[2]) : nullptr};
  const Tensor a = as_dense(left, dtype);
  const Tensor b = as_dense(right, dtype);
  fill_as_dense(c, out, dtype, row_major_order(out.dim()), [&](const Tensor& result) {
    const auto run = [&]<class T>(T /*type*/) {
      kernel(c, cpu::SparseProduct<T>{pattern, b.size(1), pointer<T>(a), pointer<T>(b), b.size(0),
                                      pointer<T>(result)});
    };
    if (dtype == DType::float32)
      run(float{});
    else
      run(double{});
  });
}

}  // namespace

// A stable sort of integers from 0 up to `groups`. Returns where each group starts in the sorted list,
// followed by the list's length, and the positions of the keys in sorted order.
TAPER_OP(group_by_key, "taper::group_by_key(Tensor keys, SymInt groups) -> (Tensor, Tensor)"){
  .meta =
      [](const Args& a) {
        check(a.keys.dim() == 1 && a.keys.dtype() == DType::int64,
              "the keys must be an int64 vector, not {} of shape {}", a.keys.dtype(), a.keys.shape());
        check(a.groups.value() >= 0, "the number of groups is negative: {}", a.groups.value());
        return std::array{Spec{{checked_add(a.groups.value(), 1)}, DType::int64},
                          Spec{a.keys.shape(), DType::int64}};
      },
  .cpu =
      [](const Context& c, const Args& a, const std::array<Tensor, 2>& out) {
        const Tensor keys = as_dense(a.keys, DType::int64);
        cpu::group_by_key(c, std::span(pointer<int64_t>(keys), keys.numel()),
                          std::span(pointer<int64_t>(out[0]), out[0].numel()), pointer<int64_t>(out[1]));
      },
  .ref =
      [](const Args& a) {
        const auto [sorted, order] = sort(a.keys, std::optional(true), 0, false);
        return std::array{bucketize(arange(a.groups + 1), sorted), order};
      },
};

// A sparse matrix times a dense one. Entries in the same place add up.
TAPER_OP(sparse_mm,
         "taper::sparse_mm(Tensor values, Tensor dense, Tensor[] by_row, Tensor[] by_column) -> Tensor"){
  .accepts = [](const Args& a) { return is_floating_point(a.dense.dtype()); },
  .meta = [](const Args& a) { return sparse_mm_spec(a); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_sparse_product(
            c, a.by_row, a.values, a.dense, out,
            [](const Context& context, const auto& product) { cpu::multiply_sparse(context, product); });
      },
  .ref =
      [](const Args& a) {
        const DType dtype = sparse_mm_spec(a).dtype;
        const Tensor values = a.by_row.size() > 2 ? a.values.index_select(0, a.by_row[2]) : a.values;
        const Tensor terms =
            upcast_half(a.dense).index_select(0, a.by_row[1]) * upcast_half(values).unsqueeze(1);
        const Tensor sums = terms.new_zeros({size_of(a.by_row[0], 0) - 1, size_of(a.dense, 1)});
        return sums.index_add(0, rows_of_entries(a.by_row), terms).to(dtype);
      },
  .vjp = {{Arg::values, Arg::dense | Arg::by_row | Arg::by_column,
           [](const Args& a, const Back& b) {
             return sparse_sampled_mm(b.grad, conjugate(a.dense), a.by_row, a.by_column);
           }},
          {Arg::dense, Arg::values | Arg::by_row | Arg::by_column,
           [](const Args& a, const Back& b) {
             return sparse_mm(conjugate(a.values), b.grad, transposed_grouping(a, size_of(a.dense, 0)),
                              a.by_row);
           }}},
  .flops = [](const Args& a) { return 2 * a.values.numel() * a.dense.size(1); },
};

// The values of `left @ right.T` at the entries of a sparse matrix.
TAPER_OP(
        sparse_sampled_mm,
        "taper::sparse_sampled_mm(Tensor left, Tensor right, Tensor[] by_row, Tensor[] by_column) -> Tensor"){
  .accepts = [](const Args& a) { return is_floating_point(a.left.dtype()); },
  .meta = [](const Args& a) { return sampled_mm_spec(a); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_sparse_product(
            c, a.by_row, a.left, a.right, out,
            [](const Context& context, const auto& product) { cpu::multiply_sampled(context, product); });
      },
  .ref =
      [](const Args& a) {
        const DType dtype = sampled_mm_spec(a).dtype;
        const Tensor terms = upcast_half(a.left).index_select(0, rows_of_entries(a.by_row)) *
                             upcast_half(a.right).index_select(0, a.by_row[1]);
        const Tensor dots = sum(terms, Shape{1}).to(dtype);
        return a.by_row.size() > 2 ? zeros_like(dots).index_add(0, a.by_row[2], dots) : dots;
      },
  .vjp = {{Arg::left, Arg::right | Arg::by_row | Arg::by_column,
           [](const Args& a, const Back& b) {
             return sparse_mm(b.grad, conjugate(a.right), a.by_row, a.by_column);
           }},
          {Arg::right, Arg::left | Arg::by_row | Arg::by_column,
           [](const Args& a, const Back& b) {
             return sparse_mm(b.grad, conjugate(a.left), transposed_grouping(a, size_of(a.right, 0)),
                              a.by_row);
           }}},
  .flops = [](const Args& a) { return 2 * a.by_row[1].numel() * a.left.size(1); },
};

}  // namespace taper::detail
