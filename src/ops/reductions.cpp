// Reductions over a set of dimensions.
#include "cpu/axis.h"
#include "ops/define.h"

namespace taper::detail {
namespace {

Shape dims_or_none(const std::optional<Shape>& dims) { return dims.value_or(Shape()); }

Spec reduced(const Tensor& t, const Shape& dims, bool keepdim, DType dtype) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  Shape shape;
  for (int64_t d = 0; d < t.dim(); ++d) {
    if (!set.has(d) || keepdim) shape.push_back(set.has(d) ? 1 : t.shape()[d]);
  }
  return {shape, dtype};
}

// For the reductions that have no value on nothing.
Spec reduced_nonempty(const Tensor& t, const Shape& dims, bool keepdim) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  for (int64_t d = 0; d < t.dim(); ++d)
    check_index(!set.has(d) || t.shape()[d] > 0, "cannot reduce dimension {} of shape {}, which is empty", d,
                t.shape());
  check(t.dtype() != DType::uint64 && !is_complex(t.dtype()), "{} tensors are not supported", t.dtype());
  return reduced(t, dims, keepdim, t.dtype());
}

DType total_type(const Tensor& t, std::optional<DType> dtype) {
  return dtype.value_or(is_integral(t.dtype()) ? DType::int64 : t.dtype());
}

void reduce_into(const Context& c, Step step, const Tensor& t, const Shape& dims, const Tensor& out) {
  if (t.numel() == 0) return copy_into(c, out, wrap(step == Step::mul ? 1 : 0));
  if (t.numel() == out.numel() && t.dtype() == out.dtype() && t.is_contiguous() && out.is_contiguous())
    return cpu::convert({pointer(out), t.dtype()}, {pointer(t), t.dtype()}, t.numel());
  const DimSet set = DimSet::or_all(dims, t.dim());
  // The reduced dimensions must lie side by side in memory. If they do not, a copy moves them innermost.
  Shape order = order_of(t);
  cpu::Axis axis{1, 1, 1};
  const auto split = [&] {
    axis = {1, 1, 1};
    return std::ranges::all_of(order, [&](int64_t d) {
      (set.has(d) ? axis.length : axis.length > 1 ? axis.inner : axis.outer) *= t.shape()[d];
      return !set.has(d) || t.shape()[d] == 1 || axis.inner == 1;
    });
  };
  if (!split()) {
    std::stable_partition(order.begin(), order.end(), [&](int64_t d) { return !set.has(d); });
    split();
  }
  const DType compute = compute_type(out.dtype());
  const Tensor in = dense(can_cast(t.dtype(), out.dtype()) && !is_half(out.dtype()) ? t : t.to(out.dtype()),
                          compute, order);
  write_as(c, out.view(reduced(t, dims, true, compute).shape), compute, order,
           [&](const Tensor& result) { cpu::reduce(c, step, compute, axis, pointer(result), pointer(in)); });
}

Size count_of(const Tensor& t, const Shape& dims) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  SizeList sizes;
  for (int64_t d = 0; d < t.dim(); ++d) {
    if (set.has(d)) sizes.push_back(size_of(t, d));
  }
  return product(sizes);
}

// As in PyTorch, uint8 stays uint8, and an empty list of dimensions reduces none.
Tensor holds(const Tensor& t, const std::optional<Shape>& dims, bool keepdim, bool for_all) {
  const Tensor hits = for_all ? t == 0 : t != 0;
  const Tensor count = dims && dims->empty() ? hits : sum(hits, dims_or_none(dims), keepdim);
  return (for_all ? count == 0 : count != 0).to(t.dtype() == DType::uint8 ? DType::uint8 : DType::bool_);
}

Scalar correction_of(bool unbiased) { return unbiased ? 1 : 0; }

// A result of reducing `t`, with the dimensions that were dropped.
Tensor unreduced(Tensor result, const Tensor& t, const Shape& dims, bool keepdim) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  for (int64_t d = 0; !keepdim && d < t.dim(); ++d) result = set.has(d) ? result.unsqueeze(d) : result;
  return result;
}

// Equal extremes share the gradient.
template <class Args>
Tensor extreme_gradient(const Args& a, const Back& b) {
  const Tensor hits = (a.self == unreduced(b.result, a.self, a.dim, a.keepdim)).to(b.grad.dtype());
  return unreduced(b.grad, a.self, a.dim, a.keepdim) / sum(hits, a.dim, true) * hits;
}

// For each element, the product of those before it.
Tensor products_before(const Tensor& t, int64_t dim) {
  return cumprod(cat({ones_like(t.slice(dim, 0, 1)), t.slice(dim, 0, -1)}, dim), dim);
}

}  // namespace

TAPER_OP(sum_dim_IntList,
         "aten::sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> "
         "Tensor"){
  .meta =
      [](const Args& a) {
        return reduced(a.self, dims_or_none(a.dim), a.keepdim, total_type(a.self, a.dtype));
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, Step::add, a.self, dims_or_none(a.dim), out); },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return unreduced(b.grad, a.self, dims_or_none(a.dim), a.keepdim).expand(sizes_of(a.self));
          }},
};

TAPER_OP(prod_dim_int,
         "aten::prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .meta = [](const Args& a) { return reduced(a.self, {a.dim}, a.keepdim, total_type(a.self, a.dtype)); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, Step::mul, a.self, {a.dim}, out); },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            if (a.self.dim() == 0) return b.grad;
            const Tensor x = a.self.to(b.grad.dtype());
            return unreduced(b.grad, x, {a.dim}, a.keepdim) * products_before(x, a.dim) *
                   products_before(x.flip(a.dim), a.dim).flip(a.dim);
          }},
};

TAPER_OP(amax, "aten::amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return reduced_nonempty(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, Step::maximum, a.self, a.dim, out); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return extreme_gradient(a, b); }},
};

TAPER_OP(amin, "aten::amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return reduced_nonempty(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { reduce_into(c, Step::minimum, a.self, a.dim, out); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return extreme_gradient(a, b); }},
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
  .ref =
      [](const Args& a) {
        const DType dtype = a.dtype.value_or(a.self.dtype());
        check(!is_integral(dtype), "expected a floating-point dtype, not {}", dtype);
        return (sum(a.self, a.dim, a.keepdim, wide_type(dtype)) / count_of(a.self, dims_or_none(a.dim)))
            .to(dtype);
      },
};

TAPER_OP(any, "aten::any(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return holds(a.self, kNone, false, false); }};
TAPER_OP(any_dim, "aten::any.dim(Tensor self, int dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return holds(a.self, Shape{a.dim}, a.keepdim, false); }};
TAPER_OP(any_dims, "aten::any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return holds(a.self, a.dim, a.keepdim, false); }};
TAPER_OP(all, "aten::all(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return holds(a.self, kNone, false, true); }};
TAPER_OP(all_dim, "aten::all.dim(Tensor self, int dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return holds(a.self, Shape{a.dim}, a.keepdim, true); }};
TAPER_OP(all_dims, "aten::all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return holds(a.self, a.dim, a.keepdim, true); }};
TAPER_OP(count_nonzero_dim_IntList, "aten::count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor"){
  .ref = [](const Args& a) { return sum(a.self != 0, a.dim); }};
TAPER_OP(count_nonzero, "aten::count_nonzero(Tensor self, int? dim=None) -> Tensor"){
  .ref = [](const Args& a) { return sum(a.self != 0, a.dim ? Shape{*a.dim} : Shape()); }};

TAPER_OP(var_mean_correction,
         "aten::var_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
         "keepdim=False) -> (Tensor, Tensor)"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_floating(a.self);
        const Shape dims = dims_or_none(a.dim);
        const Tensor center = mean(a.self, dims, true);
        const Scalar freedom = calculate(
            Arithmetic::max, calculate(Arithmetic::sub, count_of(a.self, dims), a.correction.value_or(1)), 0);
        const Tensor variance = sum(square(a.self - center), dims, a.keepdim) / freedom;
        return std::array{variance, center.view_as(variance)};
      },
};

TAPER_OP(
        var_correction,
        "aten::var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) "
        "-> Tensor"){.ref = [](const Args& a) { return var_mean(a.self, a.dim, a.correction, a.keepdim)[0]; }};
TAPER_OP(var_dim,
         "aten::var.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return var(a.self, a.dim, correction_of(a.unbiased), a.keepdim); }};
TAPER_OP(var, "aten::var(Tensor self, bool unbiased=True) -> Tensor"){
  .ref = [](const Args& a) { return var(a.self, Shape(), correction_of(a.unbiased), false); }};
TAPER_OP(var_mean_dim,
         "aten::var_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> (Tensor, "
         "Tensor)"){
  .ref = [](const Args& a) { return var_mean(a.self, a.dim, correction_of(a.unbiased), a.keepdim); }};
TAPER_OP(
        std_correction,
        "aten::std.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) "
        "-> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return power_of_size(var(a.self, a.dim, a.correction, a.keepdim), 0.5); },
};

TAPER_OP(std_dim,
         "aten::std.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return taper::std(a.self, a.dim, correction_of(a.unbiased), a.keepdim); },
};

TAPER_OP(std, "aten::std(Tensor self, bool unbiased=True) -> Tensor"){
  .ref = [](const Args& a) { return taper::std(a.self, Shape(), correction_of(a.unbiased), false); }};

TAPER_OP(std_mean_correction,
         "aten::std_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
         "keepdim=False) -> (Tensor, Tensor)"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const auto [variance, center] = var_mean(a.self, a.dim, a.correction, a.keepdim);
        return std::array{power_of_size(variance, 0.5), center};
      },
};

TAPER_OP(logsumexp, "aten::logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor x = a.self.to(float_type(a.self.dtype()));
        if (x.numel() == 0) return log(sum(x, a.dim, a.keepdim));
        const Tensor largest = amax(x.detach(), a.dim, true);
        const Tensor shift = masked_fill(largest, isinf(largest), 0);
        const Tensor total = sum(exp(x - shift), a.dim, a.keepdim);
        return log(total) + shift.view_as(total);
      },
};

TAPER_OP(linalg_vector_norm,
         "aten::linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, "
         "ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(!is_integral(a.self.dtype()), "expected a floating-point tensor, not {}", a.self.dtype());
        const DType dtype = a.dtype.value_or(a.self.dtype());
        const Tensor x = is_complex(dtype) ? abs(a.self.to(dtype)) : a.self.to(wide_type(dtype));
        const Shape dims = dims_or_none(a.dim);
        const auto order = a.ord.to<double>();
        const auto total = [&](const Tensor& terms) { return sum(terms, dims, a.keepdim); };
        const Tensor norm = order == 2           ? power_of_size(total(square(x)), 0.5)
                            : order == 1         ? total(abs(x))
                            : order == 0         ? total(masked_fill(abs(x), x != 0, 1))
                            : order == kInfinity ? amax(abs(x), dims, a.keepdim)
                            : order == -kInfinity
                                ? amin(abs(x), dims, a.keepdim)
                                : power_of_size(total(power_of_size(abs(x), order)), 1 / order);
        return norm.to(real_type(dtype));
      },
};

TAPER_OP(norm_Scalar, "aten::norm.Scalar(Tensor self, Scalar p=2) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, a.p); }};
TAPER_OP(norm_ScalarOpt_dim,
         "aten::norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, a.p.value_or(2), a.dim, a.keepdim); }};
TAPER_OP(frobenius_norm_dim,
         "aten::frobenius_norm.dim(Tensor self, int[1] dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, 2, a.dim, a.keepdim); }};

TAPER_OP(linalg_norm,
         "aten::linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, bool keepdim=False, *, "
         "ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(!a.ord || (a.dim ? a.dim->size() : a.self.dim()) == 1,
              "matrix norms other than the Frobenius norm are not supported");
        return linalg_vector_norm(a.self, a.ord.value_or(2), a.dim, a.keepdim, a.dtype);
      },
};

TAPER_OP(cosine_similarity,
         "aten::cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const TensorList x = broadcast_tensors({a.x1, a.x2});
        const auto unit = [&](const Tensor& t) {
          return t / clamp_min(linalg_vector_norm(t, 2, {a.dim}, true), a.eps);
        };
        return sum(unit(x[0]) * unit(x[1]), {a.dim});
      },
};

TAPER_OP(pairwise_distance,
         "aten::pairwise_distance(Tensor x1, Tensor x2, float p=2., float eps=9.9999999999999995e-07, bool "
         "keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.x1 - a.x2 + a.eps, a.p, {-1}, a.keepdim); }};
TAPER_OP(cdist, "aten::cdist(Tensor x1, Tensor x2, float p=2., int? compute_mode=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return _cdist_forward(a.x1, a.x2, a.p, a.compute_mode); },
};

TAPER_OP(pdist, "aten::pdist(Tensor self, float p=2.) -> Tensor"){
  .ref = [](const Args& a) { return _pdist_forward(a.self, a.p); }};

TAPER_OP(_cdist_forward, "aten::_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_rank(a.x1, 2, kMaxRank, "x1");
        check_rank(a.x2, 2, kMaxRank, "x2");
        check(a.x1.size(-1) == a.x2.size(-1) && a.p >= 0,
              "cannot take the {}-distance between shapes {} and {}", a.p, a.x1.shape(), a.x2.shape());
        // Mode 1 always goes through a matrix product, and mode 0 does for more than 25 points.
        const int64_t mode = a.compute_mode.value_or(0);
        if (a.p != 2 || mode == 2 || (mode == 0 && a.x1.size(-2) <= 25 && a.x2.size(-2) <= 25)) {
          const Tensor gaps = abs(a.x1.unsqueeze(-2) - a.x2.unsqueeze(-3));
          // Unlike the norms, these two count a NaN as NaN and pass over it.
          if (a.p == 0) return sum(clamp_max(ceil(gaps), 1), {-1});
          if (a.p == kInfinity) return amax(constant_pad_nd(masked_fill(gaps, isnan(gaps), 0), {0, 1}), {-1});
          return linalg_vector_norm(gaps, a.p, {-1});
        }
        const Tensor lengths = sum(square(a.x1), {-1}, true) + sum(square(a.x2), {-1}, true).mT();
        return power_of_size(clamp_min(sub(lengths, matmul(a.x1, a.x2.mT()), 2), 0), 0.5);
      },
};

TAPER_OP(_pdist_forward, "aten::_pdist_forward(Tensor self, float p=2.) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, 2);
        const Size count = size_of(a.self, 0);
        // The pairs above the diagonal come first in a stable sort, in row-major order.
        const Tensor below = (arange(count).unsqueeze(1) >= arange(count)).flatten();
        const Tensor pairs = sort(below, true, 0, false)[1].slice(0, 0, count * (count - 1) / 2);
        return _cdist_forward(a.self, a.self, a.p, 2).flatten().index_select(0, pairs);
      },
};

TAPER_OP(nansum,
         "aten::nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> "
         "Tensor"){
  .ref = [](const Args& a) { return sum(masked_fill(a.self, isnan(a.self), 0), a.dim, a.keepdim, a.dtype); },
};

TAPER_OP(std_mean_dim,
         "aten::std_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> (Tensor, "
         "Tensor)"){
  .ref = [](const Args& a) { return std_mean(a.self, a.dim, correction_of(a.unbiased), a.keepdim); }};

TAPER_OP(aminmax,
         "aten::aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)"){
  .ref =
      [](const Args& a) {
        const Shape dims = a.dim ? Shape{*a.dim} : Shape();
        return std::array{amin(a.self, dims, a.keepdim), amax(a.self, dims, a.keepdim)};
      },
};

TAPER_OP(bincount, "aten::bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 1);
        const Tensor bins = a.self.to(DType::int64);
        const Size count = max_size(as_size(max(constant_pad_nd(bins, {0, 1}, -1)).item()) + 1, a.minlength);
        const Tensor weights =
            !a.weights.defined() || bins.numel() == 0
                ? ones_like(bins)
                : a.weights.to(a.weights.dtype() == DType::float32 ? DType::float32 : DType::float64);
        return weights.new_zeros({count}).index_add_(0, bins, weights);
      },
};

// A power of what is not negative. At 0 its gradient is 0, which is what PyTorch gives a norm there.
TAPER_OP(power_of_size, "taper::power_of_size(Tensor self, float exponent) -> Tensor"){
  .ref = [](const Args& a) { return pow(a.self, a.exponent); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            const Tensor is_zero = a.self == 0;
            return masked_fill(b.grad * b.result * a.exponent / masked_fill(a.self, is_zero, 1), is_zero, 0);
          }},
};

TAPER_OP(_cdist_backward,
         "aten::_cdist_backward(Tensor grad, Tensor x1, Tensor x2, float p, Tensor cdist) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return _cdist_forward(x[0], a.x2, a.p, 2); }, {a.x1},
                         a.grad)[0];
      },
};

TAPER_OP(_pdist_backward, "aten::_pdist_backward(Tensor grad, Tensor self, float p, Tensor pdist) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return _pdist_forward(x[0], a.p); }, {a.self}, a.grad)[0];
      },
};

}  // namespace taper::detail
