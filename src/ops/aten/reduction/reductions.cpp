// Reductions over a set of dimensions.
#include "backends/cpu/kernels/axis.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// An empty list of dimensions means all of them.
Shape dims_or_empty(const std::optional<Shape>& dims) { return dims.value_or(Shape()); }

Spec reduction_spec(const Tensor& t, const Shape& dims, bool keepdim, DType dtype) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  Shape shape;
  for (int64_t d = 0; d < t.dim(); ++d) {
    if (!set.has(d))
      shape.push_back(t.shape()[d]);
    else if (keepdim)
      shape.push_back(1);
  }
  return {shape, dtype};
}

// For reductions such as amax, which have no identity element and so cannot reduce an empty dimension.
Spec extremum_spec(const Tensor& t, const Shape& dims, bool keepdim) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  for (int64_t d = 0; d < t.dim(); ++d)
    check_index(!set.has(d) || t.shape()[d] > 0, "cannot reduce dimension {} of shape {}, which is empty", d,
                t.shape());
  check(t.dtype() != DType::uint64 && !is_complex(t.dtype()), "{} tensors are not supported", t.dtype());
  return reduction_spec(t, dims, keepdim, t.dtype());
}

// As in PyTorch, sums and products of integers and bools are int64 unless a dtype is given.
DType accumulation_dtype(const Tensor& t, std::optional<DType> dtype) {
  return dtype.value_or(is_integral(t.dtype()) ? DType::int64 : t.dtype());
}

// Views a tensor that is dense in `order` as [outer, length, inner], where `length` covers the reduced
// dimensions. That is possible only if the reduced dimensions are adjacent in memory.
std::optional<cpu::Axis> reduction_axis(const Shape& shape, const Shape& order, const DimSet& reduced) {
  cpu::Axis axis{1, 1, 1};
  for (const int64_t d : order) {
    if (reduced.has(d)) {
      if (shape[d] != 1 && axis.inner != 1) return kNone;
      axis.length *= shape[d];
    } else if (axis.length > 1) {
      axis.inner *= shape[d];
    } else {
      axis.outer *= shape[d];
    }
  }
  return axis;
}

// The CPU kernel of every reduction here. `op` combines two elements.
void reduce_into(const Context& c, PointwiseOp op, const Tensor& t, const Shape& dims, const Tensor& out) {
  if (t.numel() == 0) return copy_into(c, out, wrap(op == PointwiseOp::mul ? 1 : 0));
  if (t.numel() == out.numel() && t.dtype() == out.dtype() && t.is_contiguous() && out.is_contiguous())
    return cpu::convert({pointer(out), t.dtype()}, {pointer(t), t.dtype()}, t.numel());
  const DimSet set = DimSet::or_all(dims, t.dim());
  // The reduced dimensions must lie side by side in memory. If they do not, a copy moves them innermost.
  Shape order = order_of(t);
  std::optional<cpu::Axis> found = reduction_axis(t.shape(), order, set);
  if (!found) {
    std::stable_partition(order.begin(), order.end(), [&](int64_t d) { return !set.has(d); });
    found = reduction_axis(t.shape(), order, set);
  }
  const cpu::Axis axis = found.value_or(cpu::Axis{});
  const DType compute = compute_type(out.dtype());
  const bool counts_bools =
      t.dtype() == DType::bool_ && op == PointwiseOp::add && compute == DType::int64 && axis.inner == 1;
  // The kernel converts as it reads. The input is converted first only if the result's dtype would round it.
  const DType stored = can_cast(t.dtype(), out.dtype()) && !is_half(out.dtype()) ? t.dtype() : out.dtype();
  const Tensor in = as_dense(t, stored, order);
  fill_as_dense(c, out.view(reduction_spec(t, dims, true, compute).shape), compute, order,
                [&](const Tensor& result) {
                  if (!counts_bools)
                    return cpu::reduce(c, op, compute, axis, pointer(result), pointer(in), stored);
                  c.parallel_for(axis.outer, ceil_div(axis.length, 8), [&](int64_t begin, int64_t end) {
                    for (int64_t i = begin; i < end; ++i)
                      pointer<int64_t>(result)[i] =
                          cpu::count_flags(pointer<uint8_t>(in) + i * axis.length, axis.length);
                  });
                });
}

// The ref of any() and all(). As in PyTorch, uint8 gives uint8, and an empty list of dimensions reduces none.
Tensor any_or_all(const Tensor& t, const std::optional<Shape>& dims, bool keepdim, bool for_all) {
  const DType dtype = t.dtype() == DType::uint8 ? DType::uint8 : DType::bool_;
  if (dims && dims->empty()) return (t != 0).to(dtype);
  const Shape over = dims_or_empty(dims);
  // bool and uint8 tensors are reduced directly, which saves a mask of the same size.
  const bool is_unsigned = t.dtype() == dtype;
  if (!for_all) return (sum(is_unsigned ? t : t != 0, over, keepdim) != 0).to(dtype);
  if (t.dtype() == DType::bool_) return sum(t, over, keepdim) == reduced_numel(t, over);
  // amin refuses an empty tensor, so it is safe only if no size can vary between runs.
  if (is_unsigned && t.numel() > 0 && t.impl_().dynamic_dims == 0)
    return (amin(t, over, keepdim) != 0).to(dtype);
  return (sum(t == 0, over, keepdim) == 0).to(dtype);
}

// Gives a result of reducing `t`, or its gradient, the dimensions that the reduction dropped, so that it
// broadcasts.
Tensor unsqueeze_reduced(Tensor result, const Tensor& t, const Shape& dims, bool keepdim) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  for (int64_t d = 0; d < t.dim(); ++d) {
    if (!keepdim && set.has(d)) result = result.unsqueeze(d);
  }
  return result;
}

// As in PyTorch, the elements that tie for the maximum or minimum share the gradient equally.
template <class Args>
Tensor amax_amin_backward(const Args& a, const Back& b) {
  const Tensor hits = (a.self == unsqueeze_reduced(b.result, a.self, a.dim, a.keepdim)).to(b.grad.dtype());
  return unsqueeze_reduced(b.grad, a.self, a.dim, a.keepdim) / sum(hits, a.dim, true) * hits;
}

// For each element, the product of the elements before it.
Tensor exclusive_cumprod(const Tensor& t, int64_t dim) {
  return cumprod(cat({ones_like(t.slice(dim, 0, 1)), t.slice(dim, 0, -1)}, dim), dim);
}

}  // namespace

TAPER_OP(sum_dim_IntList,
         "aten::sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> "
         "Tensor"){
  .tags = Tag::target_sets_dtype,
  .meta =
      [](const Args& a) {
        return reduction_spec(a.self, dims_or_empty(a.dim), a.keepdim, accumulation_dtype(a.self, a.dtype));
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, PointwiseOp::add, a.self, dims_or_empty(a.dim), out); },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return unsqueeze_reduced(b.grad, a.self, dims_or_empty(a.dim), a.keepdim)
                .expand(sizes_of(a.self));
          }},
};

TAPER_OP(prod_dim_int,
         "aten::prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"){
  .tags = Tag::target_sets_dtype | Tag::autocast_float,
  .meta =
      [](const Args& a) {
        return reduction_spec(a.self, {a.dim}, a.keepdim, accumulation_dtype(a.self, a.dtype));
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, PointwiseOp::mul, a.self, {a.dim}, out); },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            if (a.self.dim() == 0) return b.grad;
            const Tensor x = conjugate(a.self.to(b.grad.dtype()));
            // The derivative is the product of all the other elements. Computing it without a division
            // handles zeros.
            return unsqueeze_reduced(b.grad, x, {a.dim}, a.keepdim) * exclusive_cumprod(x, a.dim) *
                   exclusive_cumprod(x.flip(a.dim), a.dim).flip(a.dim);
          }},
};

TAPER_OP(amax, "aten::amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return extremum_spec(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, PointwiseOp::maximum, a.self, a.dim, out); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return amax_amin_backward(a, b); }},
};

TAPER_OP(amin, "aten::amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return extremum_spec(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, PointwiseOp::minimum, a.self, a.dim, out); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return amax_amin_backward(a, b); }},
};

TAPER_OP(sum, "aten::sum(Tensor self, *, ScalarType? dtype=None) -> Tensor"){
  .ref = [](const Args& a) { return sum(a.self, Shape(), false, a.dtype); }};
TAPER_OP(prod, "aten::prod(Tensor self, *, ScalarType? dtype=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return prod(a.self.flatten(), 0, false, a.dtype); },
};

TAPER_OP(max, "aten::max(Tensor self) -> Tensor"){.ref = [](const Args& a) { return amax(a.self); }};
TAPER_OP(min, "aten::min(Tensor self) -> Tensor"){.ref = [](const Args& a) { return amin(a.self); }};
TAPER_OP(mean, "aten::mean(Tensor self, *, ScalarType? dtype=None) -> Tensor"){
  .ref = [](const Args& a) { return mean(a.self, Shape(), false, a.dtype); }};

TAPER_OP(mean_dim,
         "aten::mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"){
  .tags = Tag::target_sets_dtype,
  .ref =
      [](const Args& a) {
        const DType dtype = a.dtype.value_or(a.self.dtype());
        check(!is_integral(dtype), "expected a floating-point dtype, not {}", dtype);
        return (sum(a.self, a.dim, a.keepdim, wide_type(dtype)) / reduced_numel(a.self, dims_or_empty(a.dim)))
            .to(dtype);
      },
};

TAPER_OP(any, "aten::any(Tensor self) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return any_or_all(a.self, kNone, false, false); },
};
TAPER_OP(any_dim, "aten::any.dim(Tensor self, int dim, bool keepdim=False) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return any_or_all(a.self, Shape{a.dim}, a.keepdim, false); },
};
TAPER_OP(any_dims, "aten::any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return any_or_all(a.self, a.dim, a.keepdim, false); },
};
TAPER_OP(all, "aten::all(Tensor self) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return any_or_all(a.self, kNone, false, true); },
};
TAPER_OP(all_dim, "aten::all.dim(Tensor self, int dim, bool keepdim=False) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return any_or_all(a.self, Shape{a.dim}, a.keepdim, true); },
};
TAPER_OP(all_dims, "aten::all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return any_or_all(a.self, a.dim, a.keepdim, true); },
};
TAPER_OP(count_nonzero_dim_IntList, "aten::count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor"){
  .ref = [](const Args& a) { return sum(a.self.dtype() == DType::bool_ ? a.self : a.self != 0, a.dim); }};
TAPER_OP(count_nonzero, "aten::count_nonzero(Tensor self, int? dim=None) -> Tensor"){
  .ref = [](const Args& a) { return count_nonzero(a.self, a.dim ? Shape{*a.dim} : Shape()); }};

TAPER_OP(logsumexp, "aten::logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor x = a.self.to(float_type(a.self.dtype()));
        if (x.numel() == 0) return log(sum(x, a.dim, a.keepdim));
        // Subtracting the maximum keeps exp from overflowing. An infinite maximum would give NaN, so it is
        // left in.
        const Tensor largest = amax(real(x.detach()), a.dim, true);
        const Tensor shift = masked_fill(largest, isinf(largest), 0);
        const Tensor total = sum(exp(x - shift), a.dim, a.keepdim);
        return log(total) + shift.view_as(total);
      },
};

TAPER_OP(aminmax,
         "aten::aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)"){
  .tags = Tag::writes_exact,
  .ref =
      [](const Args& a) {
        const Shape dims = a.dim ? Shape{*a.dim} : Shape();
        return std::array{amin(a.self, dims, a.keepdim), amax(a.self, dims, a.keepdim)};
      },
};

// The exclusive or of the elements' bits, after converting them to int64 or float64.
TAPER_OP(hash_tensor,
         "aten::hash_tensor(Tensor self, int[1] dim=[], *, bool keepdim=False, int mode=0) -> Tensor"){
  .tags = Tag::writes_exact | Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(a.mode == 0, "the mode must be 0, not {}", a.mode);
        return Spec{extremum_spec(a.self, a.dim, a.keepdim).shape, DType::uint64};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor bits = is_integral(a.self.dtype()) ? a.self.to(DType::int64)
                                                        : a.self.to(DType::float64).view(DType::int64);
        reduce_into(c, PointwiseOp::bitwise_xor, bits, a.dim, out.view(DType::int64));
      },
};

}  // namespace taper::detail
