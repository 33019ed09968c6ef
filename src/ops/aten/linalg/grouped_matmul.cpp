// Grouped matmuls, in which each run of rows has its own weight matrix, as in a mixture of experts. `offs`
// holds the row at which each group ends.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

void check_group_offsets(const Tensor& ends) {
  check(ends.dim() == 1 && (ends.dtype() == DType::int32 || ends.dtype() == DType::int64),
        "the offsets must be a vector of int32 or int64, not {} of shape {}", ends.dtype(), ends.shape());
}

// Calls body(group, start, end) for each group that has rows. Rows after the last offset belong to no group.
void for_each_group(const Tensor& ends, int64_t rows, FunctionRef<void(int64_t, int64_t, int64_t)> body) {
  const Tensor list = as_dense(ends, DType::int64);
  for (int64_t group = 0, start = 0; group < list.numel(); ++group) {
    const int64_t end = pointer<int64_t>(list)[group];
    check(end >= start && end <= rows, "offset {} is {}, but must lie between {} and {}", group, end, start,
          rows);
    if (end > start) body(group, start, end);
    start = end;
  }
}

}  // namespace

// The transformers library defines this operator, and exports it wherever the weights are not bfloat16.
TAPER_OP(grouped_mm_fallback,
         "transformers::grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_group_offsets(a.offs);
        check(a.input.dim() == 2 && a.weight.dim() == 3 && a.weight.size(0) == a.offs.numel() &&
                  a.weight.size(1) == a.input.size(1),
              "shapes {} and {} cannot be multiplied in {} groups", a.input.shape(), a.weight.shape(),
              a.offs.numel());
        return Spec{{a.input.size(0), a.weight.size(2)}, check_same_dtype(a.input, a.weight)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        copy_into(c, out, wrap(0));
        for_each_group(a.offs, out.size(0), [&](int64_t group, int64_t start, int64_t end) {
          copy_into(c, out.slice(0, start, end), mm(a.input.slice(0, start, end), a.weight.select(0, group)));
        });
      },
  .vjp = {{Arg::input, Arg::weight | Arg::offs,
           [](const Args& a, const Back& b) { return grouped_mm_fallback(b.grad, mH(a.weight), a.offs); }},
          {Arg::weight, Arg::input | Arg::offs,
           [](const Args& a, const Back& b) { return grouped_outer(conjugate(a.input), b.grad, a.offs); }}},
  .flops = [](const Args& a) { return 2 * a.input.numel() * a.weight.size(2); },
};

// left^T right over each group's rows. This is the gradient of a grouped matmul's weights.
TAPER_OP(grouped_outer, "taper::grouped_outer(Tensor left, Tensor right, Tensor offs) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_group_offsets(a.offs);
        check(a.left.dim() == 2 && a.right.dim() == 2 && a.left.size(0) == a.right.size(0),
              "expected matrices with the same rows, not shapes {} and {}", a.left.shape(), a.right.shape());
        return Spec{{a.offs.numel(), a.left.size(1), a.right.size(1)}, check_same_dtype(a.left, a.right)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        copy_into(c, out, wrap(0));
        for_each_group(a.offs, a.left.size(0), [&](int64_t group, int64_t start, int64_t end) {
          copy_into(c, out.select(0, group),
                    mm(a.left.slice(0, start, end).t(), a.right.slice(0, start, end)));
        });
      },
  .vjp = {{Arg::left, Arg::right | Arg::offs,
           [](const Args& a, const Back& b) {
             return grouped_mm_fallback(conjugate(a.right), b.grad.mT(), a.offs);
           }},
          {Arg::right, Arg::left | Arg::offs,
           [](const Args& a, const Back& b) {
             return grouped_mm_fallback(conjugate(a.left), b.grad, a.offs);
           }}},
  .flops = [](const Args& a) { return 2 * a.left.numel() * a.right.size(1); },
};

// The offsets divide the rows for 2-d times 3-d, the inner dimension for 2-d times 2-d, and the columns for
// 3-d times 2-d. The case of 3-d times 3-d is an ordinary batched matmul.
TAPER_OP(_grouped_mm,
         "aten::_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? "
         "out_dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, 3);
        check_rank(a.mat2, 2, 3, "mat2");
        check(!a.bias.defined() && a.out_dtype.value_or(a.self.dtype()) == a.self.dtype(),
              "as in PyTorch, there can be no bias and no other dtype");
        check(a.offs.defined() == (a.self.dim() == 2 || a.mat2.dim() == 2),
              "offsets are needed with a matrix, and only then");
        if (!a.offs.defined()) return bmm(a.self, a.mat2);
        if (a.mat2.dim() == 3) return grouped_mm_fallback(a.self, a.mat2, a.offs);
        return a.self.dim() == 2 ? grouped_outer(a.self.t(), a.mat2, a.offs)
                                 : grouped_mm_fallback(a.mat2.t(), a.self.mT(), a.offs).t().contiguous();
      },
};

}  // namespace taper::detail
