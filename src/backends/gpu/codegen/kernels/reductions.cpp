// Kernels for reductions, for argmax and argmin, and for scans such as cumsum.
#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// The comparison for argmax and argmin. A "place" is an index, and a negative one marks a lane that has seen
// no element. NaN beats every number, and of two equal values the one with the lower index wins.
constexpr std::string_view kBeats = R"(FUNCTION bool beats(T a, I a_place, T b, I b_place, bool largest) {
  if (a_place < 0 || b_place < 0) return b_place < 0;
  if (a == b || (a != a && b != b)) return a_place < b_place;
  return a != a || (largest ? a > b : a < b);
}
#define BEATS(a, a_place, b, b_place) beats(a, a_place, b, b_place, largest)
)";

// Returns the schedule that reduces `in` to `out_shape`: the kept dimensions are the rows, and the reduced
// ones the columns. The columns are put in memory order, unless `keeps_order` says that their indices matter.
RowSchedule reduction_schedule(const Tensor& in, const Shape& out_shape, const Shape& out_strides,
                               bool keeps_order) {
  Space rows;
  Space columns;
  rows.with("in", Shape()).with("out", Shape());
  columns.with("in", Shape());
  for (int64_t d = 0; d < in.dim(); ++d) {
    const bool is_kept = out_shape[d] == in.size(d);
    Space& space = is_kept ? rows : columns;
    space.shape.push_back(in.size(d));
    space.operands[0].strides.push_back(in.stride(d));
    if (is_kept) rows.operands[1].strides.push_back(out_strides[d]);
  }
  return {rows.sorted_by(), keeps_order ? columns : columns.sorted_by()};
}

// Splits the rows if that pays, and returns the tensor that the kernel is to write. That is `out` if the rows
// stay whole, and otherwise a temporary with an extra last dimension for the parts, which a second pass
// reduces.
Tensor partial_results(const Tensor& in, const Tensor& out, DType dtype, RowSchedule& rows,
                       bool keeps_order) {
  rows.split_rows(gpu_of(out.device()));
  const int64_t parts = rows.parts;
  if (parts == 1) return out;
  Tensor partial = allocate({out.shape() + Shape{parts}, dtype}, out.device());
  rows = reduction_schedule(in, out.shape(), partial.strides(), keeps_order);
  rows.parts = parts;
  return partial;
}

// Reduces `in` into `out`, after rounding each term to the type `rounding`.
void launch_reduction(PointwiseOp op, const Tensor& in, const Tensor& out, DType rounding) {
  const DType compute = compute_type(out.dtype());
  RowSchedule rows = reduction_schedule(in, out.shape(), out.strides(), false);
  const Tensor partial = partial_results(in, out, compute, rows, false);
  Kernel kernel(text("reduce_", name_of(op)), out.device(), compute, in.numel());
  kernel.reads("in", in).writes("out", partial).define("COMBINE(a, b)", print_op(kernel, op, {"a", "b"}));
  kernel.define("NEUTRAL", identity_element(op, compute)).define("TERM(i)", rounded("in(i)", rounding));
  rows.launch(kernel, R"(
  T total = NEUTRAL;
  FOR_COLUMNS { COLUMN(column) total = COMBINE(total, TERM(in_row + in_column)); }
  FOLD(total, COMBINE)
  if (is_active && lane == 0) set_out(out_row + part, total);)");
  if (rows.parts > 1) launch_reduction(op, partial, out.unsqueeze(-1), compute);
}

// Views `out` in the shape that it has with keepdim=True. An empty `dims` means all dimensions.
Tensor with_kept_dims(const Tensor& out, const Tensor& in, const Shape& dims) {
  Shape shape = dims.empty() ? Shape::filled(in.dim(), 1) : in.shape();
  for (int64_t i = 0; in.dim() > 0 && i < dims.size(); ++i) shape[wrap_dim(dims[i], in.dim())] = 1;
  return out.view(shape);
}

// argmax, or argmin unless `largest`. `out` has the rank of `in`.
void launch_arg_reduction(const Tensor& in, const Tensor& out, bool largest) {
  const DType compute = compute_type(in.dtype());
  RowSchedule rows = reduction_schedule(in, out.shape(), out.strides(), true);
  const Tensor indices = partial_results(in, out, DType::int64, rows, true);
  const Tensor values = rows.parts > 1 ? allocate({indices.shape(), compute}, out.device()) : Tensor();
  Kernel kernel("locate", out.device(), compute, in.numel());
  kernel.reads("in", in).writes("out", indices, DType::int64).size("largest", largest ? 1 : 0).helper(kBeats);
  if (values.defined()) kernel.writes("values", values);
  rows.launch(kernel, R"(
  T best = 0;
  I place = -1;
  FOR_COLUMNS {
    COLUMN(column)
    const T x = in(in_row + in_column);
    if (BEATS(x, column, best, place)) best = x, place = column;
  }
  FOLD_PLACES(best, place, BEATS)
  if (is_active && lane == 0) {
    set_out(out_row + part, place);
#ifdef values
    set_values(out_row + part, best);
#endif
  })");
  if (!values.defined()) return;
  // The rows were split. Find each row's best part, and take the index that was found in it.
  const Tensor best_parts = allocate({out.shape() + Shape{1}, DType::int64}, out.device());
  launch_arg_reduction(values, best_parts, largest);
  copy_elements(out.unsqueeze(-1), indices.gather(-1, best_parts));
}

// A scan in three steps. Each lane reduces one contiguous stretch of the row. It then combines the totals of
// the lanes before it. Finally it goes through its stretch again, starting from that prefix, and writes the
// results. The state is `total` and an index, `place`, which is negative until an element has been seen. The
// caller defines TAKE(x, index), which adds an element to the state, and RESULT, the value to write.
constexpr std::string_view kScan = R"(
  const I stretch = (end_column + lanes - 1) / lanes, start = lane * stretch;
  const I end = start + stretch < end_column ? start + stretch : end_column;
  T total = 0;
  I place = -1;
  for (I column = start; column < end && lanes > 1; ++column) { COLUMN(column) TAKE(in(in_row + in_column), column) }
  shared[THREAD] = total, shared_places[THREAD] = place;
  BARRIER;
  place = -1;
  for (int before = 0; before < lane && start < end; ++before) TAKE(shared[shared_of(before)], shared_places[shared_of(before)])
  for (I column = start; column < end; ++column) {
    COLUMN(column)
    TAKE(in(in_row + in_column), column)
    set_out(out_row + out_column, RESULT);
  })";

// A scan such as cumsum. `combined` is an expression of the running total a and the next element b.
void launch_scan(std::string_view name, const Tensor& in, int64_t dim, const Tensor& out,
                 std::string_view combined) {
  Kernel kernel(name, out.device(), compute_type(out.dtype()), in.numel());
  const Tensor terms = in.to(out.dtype());
  kernel.reads("in", terms).writes("out", out).define("RESULT", "total");
  kernel.define("TAKE(x, at)",
                text("{ const T a = total, b = x; total = place < 0 ? b : ", combined, "; place = at; }"));
  rows_along({{"in", terms}, {"out", out}}, dim, 32).launch(kernel, kScan);
}

// The indices of cummax and cummin. Of equal values the last one wins.
void launch_running_extreme(const op_running_extreme::Args& a, const Tensor& out) {
  Kernel kernel("running_extreme", out.device(), compute_type(a.self.dtype()), out.numel());
  kernel.reads("in", a.self)
      .writes("out", out, DType::int64)
      .size("largest", a.largest ? 1 : 0)
      .define("RESULT", "place");
  kernel.define("TAKE(x, at)",
                "{ const T b = x; if (place < 0 || b != b || (largest ? b >= total : b <= total)) total = b, "
                "place = at; }");
  rows_along({{"in", a.self}, {"out", out}}, a.dim, 32).launch(kernel, kScan);
}

template <class Args>
void arg_reduce(const Args& a, const Tensor& out, bool largest) {
  launch_arg_reduction(a.self, with_kept_dims(out, a.self, a.dim ? Shape{*a.dim} : Shape()), largest);
}

}  // namespace

void reduce_into(PointwiseOp op, const Tensor& in, const Tensor& out) {
  const bool is_exact =
      in.dtype() == out.dtype() || (can_cast(in.dtype(), out.dtype()) && !is_half(out.dtype()));
  const Tensor terms = out.dtype() == DType::bool_ ? in.to(DType::bool_) : in;
  launch_reduction(op, terms, out, is_exact ? compute_type(out.dtype()) : out.dtype());
}

void add_reductions(KernelTable& table) {
  table.add<op_sum_dim_IntList>([](const auto& a, const Tensor& out) {
    reduce_into(PointwiseOp::add, a.self, with_kept_dims(out, a.self, a.dim.value_or(Shape())));
  });
  table.add<op_prod_dim_int>([](const auto& a, const Tensor& out) {
    reduce_into(PointwiseOp::mul, a.self, with_kept_dims(out, a.self, {a.dim}));
  });
  table.add<op_amax>([](const auto& a, const Tensor& out) {
    reduce_into(PointwiseOp::maximum, a.self, with_kept_dims(out, a.self, a.dim));
  });
  table.add<op_amin>([](const auto& a, const Tensor& out) {
    reduce_into(PointwiseOp::minimum, a.self, with_kept_dims(out, a.self, a.dim));
  });
  table.add<op_argmax>([](const auto& a, const Tensor& out) { arg_reduce(a, out, true); });
  table.add<op_argmin>([](const auto& a, const Tensor& out) { arg_reduce(a, out, false); });
  table.add<op_cumsum>(
      [](const auto& a, const Tensor& out) { launch_scan("cumsum", a.self, a.dim, out, "a + b"); });
  table.add<op_cumprod>(
      [](const auto& a, const Tensor& out) { launch_scan("cumprod", a.self, a.dim, out, "a * b"); });
  table.add<op_logcumsumexp>([](const auto& a, const Tensor& out) {
    launch_scan("logcumsumexp", a.self, a.dim, out,
                "a == b && fabs(a) == INF ? a : a < b ? b + log1p(exp(a - b)) : a + log1p(exp(b - a))");
  });
  table.add<op_running_extreme>([](const auto& a, const Tensor& out) { launch_running_extreme(a, out); });
}

}  // namespace taper::detail::gpu
