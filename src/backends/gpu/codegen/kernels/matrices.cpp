// Kernels for batched Cholesky and LU factorizations and for triangular solves. They use a RowSchedule in
// which a "row" is one whole matrix, or one right-hand side, which its lanes update in place.
#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/vendor.h"

namespace taper::detail::gpu {
namespace {

// Returns a dense column-major copy of shape [count, rows, columns], in the compute type.
Tensor working_copy(const Tensor& t) {
  const Tensor work = allocate({t.mT().shape(), compute_type(t.dtype())}, dispatch_state().device).mT();
  copy_elements(work, t);
  return work.mT().view({product(t.shape().slice(0, t.dim() - 2)), t.size(-1), t.size(-2)}).mT();
}

// Returns a schedule for `count` matrices, with up to one lane for each of a matrix's `order` rows. The
// strides only make adjacent threads share a matrix.
RowSchedule matrix_schedule(int64_t count, int64_t order) {
  return {Space{{count}}.with("item", Shape{order + 1}), Space{{order}}.with("item", Shape{1}), 1};
}

void factorize_cholesky(const op_linalg_cholesky_ex::Args& a, const TensorList& out) {
  const Tensor work = working_copy(a.upper ? a.self.mT() : a.self);
  const Tensor info = out[1].view({-1});
  const int64_t order = work.size(1);
  if (!by_vendor("cholesky", {&work},
                 [&](Vendor& vendor) { return vendor.factorize_cholesky(work, info); })) {
    Kernel kernel("cholesky", work.device(), work.dtype(), 0);
    kernel.writes("work", work).writes("info", info, DType::int64);
    // For each column j, subtract the contributions of the earlier columns, and then divide by the square
    // root of the pivot. `failed` is LAPACK's info: the order of the first minor that is not positive
    // definite.
    matrix_schedule(work.size(0), order).launch(kernel, R"(
  const I n = column_count;
  GLOBAL T* const m = work_data + (is_active ? row : 0) * n * n;
  I failed = 0;
  for (I j = 0; j < n; ++j) {
    for (I i = j + lane; i < end_column && !failed; i += lanes) {
      T sum = m[j * n + i];
      for (I k = 0; k < j; ++k) sum = MULTIPLY_ADD(-m[k * n + i], m[k * n + j], sum);
      m[j * n + i] = sum;
    }
    BARRIER;
    const T pivot = is_active ? m[j * n + j] : 1;
    BARRIER;
    if (!failed && !(pivot > 0)) failed = j + 1;
    for (I i = j + lane; i < end_column && !failed; i += lanes) m[j * n + i] = i == j ? sqrt(pivot) : m[j * n + i] / sqrt(pivot);
    BARRIER;
  }
  if (is_active && lane == 0) set_info(row, failed);)");
  }
  if (a.check_errors) _linalg_check_errors(out[1], "linalg.cholesky_ex", a.self.dim() == 2);
  const Tensor factor = tril(work).view(a.self.shape());
  copy_elements(out[0], a.upper ? factor.mT() : factor);
}

// Forward or back substitution, with a row of the schedule for each column of the right-hand side. Each step
// solves for one unknown, and the lanes then subtract its contribution from the remaining ones.
void launch_triangular_solve(const op_linalg_solve_triangular::Args& a, const Tensor& out) {
  const int64_t batch_dims = out.dim() - 2;
  const int64_t order = out.size(-2);
  const Tensor work = working_copy(a.B.expand(out.shape()));
  const Shape strides = broadcast_strides(a.self, out.shape().slice(0, batch_dims) + Shape{order, order});
  RowSchedule rows = matrix_schedule(out.numel() / order, order);
  rows.rows =
      Space{without_dim(out.shape(), batch_dims)}.with("triangle", strides.slice(0, batch_dims) + Shape{0});
  Kernel kernel("solve_triangular", out.device(), work.dtype(), 0);
  kernel.writes("work", work)
      .reads("triangle", a.self)
      .size("down", strides[batch_dims])
      .size("along", strides[batch_dims + 1]);
  kernel.size("is_upper", a.upper ? 1 : 0).size("is_unit", a.unitriangular ? 1 : 0);
  rows.launch(kernel, R"(
  const I n = column_count;
  GLOBAL T* const x = work_data + (is_active ? row : 0) * n;
  for (I done = 0; done < n; ++done) {
    const I j = is_upper ? n - 1 - done : done;
    const T known = !is_active ? 0 : is_unit ? x[j] : x[j] / triangle(triangle_row + j * (down + along));
    BARRIER;
    FOR_COLUMNS {
      if (column == j) x[j] = known;
      if (is_upper ? column < j : column > j) x[column] = MULTIPLY_ADD(triangle(triangle_row + column * down + j * along), -known, x[column]);
    }
    BARRIER;
  })");
  copy_elements(out, work.mT().view(out.mT().shape()).mT());
}

// Gaussian elimination with partial pivoting. For each column, the lanes find the largest pivot, swap its row
// into place, and eliminate the rows below. As in LAPACK, pivots count from 1.
void factorize_lu(const op_linalg_lu_factor_ex::Args& a, const TensorList& out) {
  const Tensor work = working_copy(a.A);
  Kernel kernel("lu", work.device(), work.dtype(), 0);
  kernel.writes("work", work)
      .writes("pivots", out[1], DType::int64)
      .writes("info", out[2], DType::int64)
      .size("n", work.size(2));
  kernel.define("BEATS(a, a_place, b, b_place)", "(a > b || (a == b && a_place < b_place))");
  matrix_schedule(work.size(0), work.size(1)).launch(kernel, R"(
  const I height = column_count, steps = height < n ? height : n;
  GLOBAL T* const m = work_data + (is_active ? row : 0) * height * n;
  I failed = 0;
  for (I j = 0; j < steps; ++j) {
    T largest = -1;
    I place = j;
    for (I i = j + lane; i < end_column; i += lanes) {
      if (fabs(m[j * height + i]) > largest) largest = fabs(m[j * height + i]), place = i;
    }
    FOLD_PLACES(largest, place, BEATS)
    for (I k = lane; k < n && is_active; k += lanes) {
      const T held = m[k * height + j];
      m[k * height + j] = m[k * height + place], m[k * height + place] = held;
    }
    if (is_active && lane == 0) set_pivots(row * steps + j, place + 1);
    if (!failed && largest == 0) failed = j + 1;
    BARRIER;
    for (I i = j + 1 + lane; i < end_column && largest != 0; i += lanes) {
      const T factor = m[j * height + i] /= m[j * height + j];
      for (I k = j + 1; k < n; ++k) m[k * height + i] = MULTIPLY_ADD(-factor, m[k * height + j], m[k * height + i]);
    }
    BARRIER;
  }
  if (is_active && lane == 0) set_info(row, failed);)");
  copy_elements(out[0], work.mT().view(out[0].mT().shape()).mT());
  if (a.check_errors) _linalg_check_errors(out[2], "linalg.lu_factor_ex", a.A.dim() == 2);
}

// Turns LAPACK's pivots, which are a sequence of row swaps, into a permutation. One thread does each matrix.
void pivots_to_permutation(const op_row_order::Args& a, const Tensor& out) {
  const int64_t last = out.dim() - 1;
  Kernel("row_order", out.device(), DType::int64, 0)
      .reads("pivots", a.pivots)
      .writes("out", out)
      .size("rows", out.size(last))
      .size("steps", a.pivots.size(last))
      .size("by", a.pivots.stride(last))
      .may_fail("BAD_PIVOT", Error::Kind::runtime, "pivots must be from 1 to {}, but one is {}")
      .for_each(Space{without_dim(out.shape(), last)}.with("pivots", without_dim(a.pivots.strides(), last)),
                R"(
  GLOBAL long* const order = out_data + index * rows;
  for (I i = 0; i < rows; ++i) order[i] = i;
  for (I i = 0; i < steps; ++i) {
    const long other = pivots(pivots_at + i * by) - 1, held = order[i];
    if (other < 0 || other >= rows) BAD_PIVOT(rows, other + 1, 0); else order[i] = order[other], order[other] = held;
  })");
}

}  // namespace

void add_matrices(KernelTable& table) {
  table.add<op_linalg_cholesky_ex>([](const auto& a, const TensorList& out) { factorize_cholesky(a, out); });
  table.add<op_linalg_solve_triangular>(
      [](const auto& a, const Tensor& out) { launch_triangular_solve(a, out); });
  table.add<op_linalg_lu_factor_ex>([](const auto& a, const TensorList& out) { factorize_lu(a, out); });
  table.add<op_row_order>([](const auto& a, const Tensor& out) { pivots_to_permutation(a, out); });
}

}  // namespace taper::detail::gpu
