// Variances, order statistics and covariances.
#include "ops/support/define.h"
#include "ops/support/lines.h"

namespace taper::detail {
namespace {

Scalar correction_of(bool unbiased) { return unbiased ? 1 : 0; }

Tensor squared_magnitude(const Tensor& t) {
  return is_complex(t.dtype()) ? square(real(t)) + square(imag(t)) : square(t);
}

// The lower median. NaNs sort last. Unless they are skipped, the first NaN is the result.
std::array<Tensor, 2> median_along(const Tensor& t, int64_t dim, bool keepdim, bool skip_nan) {
  check_not_empty(t, dim);
  const Tensor count = sum(~isnan(t), {dim}, true);
  const Tensor half = div(clamp_min(count - 1, 0), 2, "floor");
  const Tensor position = skip_nan ? half : where(count < size_of(unsqueeze_if_0d(t), dim), count, half);
  return values_and_indices(t, dim, argsort(t, dim).gather(dim, position), keepdim);
}

Tensor median_of_all(const Tensor& t, bool skip_nan) {
  if (t.numel() > 0) return median_along(t.flatten(), 0, false, skip_nan)[0];
  return t.new_full({}, is_integral(t.dtype()) ? lowest_value(t.dtype()) : Scalar(std::nan("")));
}

// As in PyTorch, the elements that equal the median share the gradient equally.
Tensor median_backward(const Tensor& t, const Back& b) {
  const Tensor hits = (t == b.result) | (isnan(t) & isnan(b.result));
  return where(hits, b.grad / sum(hits), 0);
}

// The ref of quantile and nanquantile: sorts each line, and reads it at the fractional positions q * (count -
// 1).
template <class Args>
Tensor quantiles(const Args& a, const Tensor& q, bool skip_nan) {
  check(a.self.numel() > 0 && (a.self.dtype() == DType::float32 || a.self.dtype() == DType::float64),
        "expected some float32 or float64 values, not {} of shape {}", a.self.dtype(), a.self.shape());
  check_rank(q, 0, 1, "q");
  check_same_dtype(a.self, q);
  _assert_async(all((q >= 0) & (q <= 1)), "q must be from 0 to 1");
  const std::string_view how = a.interpolation;
  check(how == "linear" || how == "lower" || how == "higher" || how == "nearest" || how == "midpoint",
        "the interpolation must be 'linear', 'lower', 'higher', 'nearest' or 'midpoint', not '{}'", how);
  const Tensor sorted = sort(a.dim ? unsqueeze_if_0d(a.self).movedim(*a.dim, -1) : a.self.flatten())[0];
  const Tensor count = sum(~isnan(sorted), {-1}, true);
  const Size length = size_of(sorted, -1);
  // float32 holds integers exactly only up to 2^24, so positions in a longer line need float64.
  const Tensor wanted =
      (sorted.size(-1) > 1 << 24 ? q.to(DType::float64) : q).flatten() * clamp_min(count - 1, 0);
  const Tensor position = skip_nan ? wanted : where(count < length, length - 1, wanted);
  const auto at = [&](const Tensor& index) { return sorted.gather(-1, index.detach().to(DType::int64)); };
  Tensor rounded = position;  // The conversion to an index rounds down.
  if (how == "higher") rounded = ceil(position);
  if (how == "nearest") rounded = round(position);
  Tensor result = at(rounded);
  if (how == "linear" || how == "midpoint") {
    const Tensor weight = how == "linear" ? frac(position).to(q.dtype()) : q.new_full({}, 0.5);
    result = lerp(result, at(ceil(position)), weight);
  }
  // The result has the quantiles as its first dimension.
  result = result.movedim(-1, 0);
  for (int64_t d = 0; a.keepdim && d < a.self.dim(); ++d) {
    if (!a.dim || d == wrap_dim(*a.dim, a.self.dim())) result = result.unsqueeze(d + 1);
  }
  return (q.dim() == 0 ? result.squeeze(0) : result).contiguous();
}

}  // namespace

TAPER_OP(var_mean_correction,
         "aten::var_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
         "keepdim=False) -> (Tensor, Tensor)"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_floating_or_complex(a.self);
        const Shape dims = a.dim.value_or(Shape());
        const Tensor center = mean(a.self, dims, true);
        const Scalar degrees_of_freedom =
            scalar_op(Arithmetic::max,
                      scalar_op(Arithmetic::sub, reduced_numel(a.self, dims), a.correction.value_or(1)), 0);
        const Tensor variance = sum(squared_magnitude(a.self - center), dims, a.keepdim) / degrees_of_freedom;
        return std::array{variance, center.view_as(variance)};
      },
};

TAPER_OP(var_correction,
         "aten::var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
         "keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return var_mean(a.self, a.dim, a.correction, a.keepdim)[0]; },
};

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

TAPER_OP(std_mean_dim,
         "aten::std_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> (Tensor, "
         "Tensor)"){
  .ref = [](const Args& a) { return std_mean(a.self, a.dim, correction_of(a.unbiased), a.keepdim); }};

TAPER_OP(nansum,
         "aten::nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> "
         "Tensor"){
  .tags = Tag::target_sets_dtype,
  .ref = [](const Args& a) { return sum(masked_fill(a.self, isnan(a.self), 0), a.dim, a.keepdim, a.dtype); },
};

TAPER_OP(var_mean, "aten::var_mean(Tensor self, bool unbiased=True) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return var_mean(a.self, Shape(), correction_of(a.unbiased), false); }};
TAPER_OP(std_mean, "aten::std_mean(Tensor self, bool unbiased=True) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return std_mean(a.self, Shape(), correction_of(a.unbiased), false); }};

TAPER_OP(nanmean,
         "aten::nanmean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> "
         "Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_floating_or_complex(a.self);
        return nansum(a.self, a.dim, a.keepdim, a.dtype) / sum(~isnan(a.self), a.dim, a.keepdim);
      },
};

TAPER_OP(kthvalue,
         "aten::kthvalue(Tensor self, SymInt k, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor "
         "indices)"){
  .tags = Tag::disjoint,
  .ref =
      [](const Args& a) {
        check(a.k.example_() >= 1, "k must be at least 1, not {}", a.k.example_());
        const Tensor first = rank(a.self, a.k, a.dim, false);
        return values_and_indices(a.self, a.dim,
                                  a.self.dim() == 0 ? first : first.slice(a.dim, -1).contiguous(), a.keepdim);
      },
};

TAPER_OP(median_dim,
         "aten::median.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"){
  .ref = [](const Args& a) { return median_along(a.self, a.dim, a.keepdim, false); }};
TAPER_OP(nanmedian_dim,
         "aten::nanmedian.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"){
  .ref = [](const Args& a) { return median_along(a.self, a.dim, a.keepdim, true); }};
TAPER_OP(median, "aten::median(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return median_of_all(a.self, false); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return median_backward(a.self, b); }},
};
TAPER_OP(nanmedian, "aten::nanmedian(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return median_of_all(a.self, true); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return median_backward(a.self, b); }},
};

// The smallest of the most frequent values, with the index of its last occurrence.
TAPER_OP(mode, "aten::mode(Tensor self, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)"){
  .ref =
      [](const Args& a) {
        check_not_empty(a.self, a.dim);
        const auto [sorted, indices] = sort(unsqueeze_if_0d(a.self).transpose(a.dim, -1));
        // For each element of a sorted line, find where its run of equal values ends, and how long the run
        // is.
        const Tensor ends = searchsorted(sorted, sorted, false, true);
        const Tensor lengths = masked_fill(ends - searchsorted(sorted, sorted), isnan(sorted), 0);
        const Tensor last = ends.gather(-1, argmax(lengths, -1, true)) - 1;
        const Tensor found = indices.gather(-1, last).transpose(a.dim, -1);
        return values_and_indices(a.self, a.dim, a.self.dim() == 0 ? found.squeeze(0) : found, a.keepdim);
      },
};

TAPER_OP(quantile,
         "aten::quantile(Tensor self, Tensor q, int? dim=None, bool keepdim=False, *, str "
         "interpolation=\"linear\") -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return quantiles(a, a.q, false); },
};
TAPER_OP(nanquantile,
         "aten::nanquantile(Tensor self, Tensor q, int? dim=None, bool keepdim=False, *, str "
         "interpolation=\"linear\") -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return quantiles(a, a.q, true); },
};
TAPER_OP(quantile_scalar,
         "aten::quantile.scalar(Tensor self, float q, int? dim=None, bool keepdim=False, *, str "
         "interpolation=\"linear\") -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return quantiles(a, scalar_tensor(a.q, a.self.dtype()), false); },
};
TAPER_OP(nanquantile_scalar,
         "aten::nanquantile.scalar(Tensor self, float q, int? dim=None, bool keepdim=False, *, str "
         "interpolation=\"linear\") -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return quantiles(a, scalar_tensor(a.q, a.self.dtype()), true); },
};

TAPER_OP(cov,
         "aten::cov(Tensor self, *, int correction=1, Tensor? fweights=None, Tensor? aweights=None) -> "
         "Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 0, 2);
        check(a.self.dtype() != DType::bool_, "bool tensors are not supported");
        const Tensor x = atleast_2d(a.self).to(float_type(a.self.dtype()));
        Tensor weights = x.new_ones({size_of(x, 1)}, DType::int64);
        for (const Tensor* given : {&a.fweights, &a.aweights}) {
          if (!given->defined()) continue;
          const bool is_frequency = given == &a.fweights;
          check(given->dim() <= 1 && given->numel() == x.size(1) &&
                    (is_frequency ? is_integral(given->dtype()) : is_floating_point(given->dtype())),
                "{} for each of the {} observations, not {} of shape {}",
                is_frequency ? "fweights must hold an integer" : "aweights must hold a float", x.size(1),
                given->dtype(), given->shape());
          weights = weights * *given;
          _assert_async(all(*given >= 0) & (any(weights > 0) | (x.size(1) == 0)),
                        "the weights must not be negative, nor all 0");
        }
        const Tensor total = sum(weights);
        const Tensor centered = x - sum(x * weights, {1}, true) / total;
        const Tensor degrees_of_freedom =
            total - (a.aweights.defined() ? sum(weights * a.aweights) / total : wrap(1)) * a.correction;
        return (mm(centered, mH(centered * weights).to(centered.dtype())) / clamp_min(degrees_of_freedom, 0))
            .squeeze();
      },
};

TAPER_OP(corrcoef, "aten::corrcoef(Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor c = cov(a.self);
        if (c.dim() == 0) return c / c;
        const Tensor deviation = sqrt(real(c.diagonal()));
        const Tensor r = c / deviation.unsqueeze(1) / deviation;
        // Rounding may have pushed a value outside [-1, 1]. Clamp it without changing the gradient.
        const auto clamped = [](const Tensor& t) { return clamp(t.detach(), -1, 1) + (t - t.detach()); };
        return is_complex(r.dtype()) ? complex(clamped(real(r)), clamped(imag(r))) : clamped(r);
      },
};

}  // namespace taper::detail
