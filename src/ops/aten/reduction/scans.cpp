// Cumulative sums, products and extrema along a dimension.
#include "ops/support/define.h"
#include "ops/support/lines.h"

namespace taper::detail {
namespace {

Spec scan_spec(const Tensor& t, int64_t dim, std::optional<DType> dtype) {
  wrap_dim(dim, t.dim());  // Checks the range.
  return {t.shape(), dtype.value_or(is_integral(t.dtype()) ? DType::int64 : t.dtype())};
}

// An inclusive scan. As in PyTorch, a float32 line is accumulated in float64.
template <class Combine>
void scan_into(const Context& c, const Tensor& t, int64_t dim, const Tensor& out, int64_t cost,
               Combine combine) {
  for_each_line<void>(c, t, dim, out, cost, [&]<class T>(const T* in, int64_t length, T* result) {
    std::conditional_t<std::is_same_v<T, float>, double, T> total = in[0];
    result[0] = in[0];
    for (int64_t i = 1; i < length; ++i) {
      total = combine(total, in[i]);
      result[i] = static_cast<T>(total);
    }
  });
}

// result[i] = t[i + offset], and 0 past the end.
Tensor shift_toward_start(const Tensor& t, int64_t dim, int64_t offset) {
  return cat({t.slice(dim, offset), zeros_like(t.slice(dim, 0, offset))}, dim);
}

// Solves total[i] = terms[i] + factor[i] * total[i + 1] in log2(length) passes, each with twice the offset of
// the last. The gradients of cumprod and logcumsumexp are such recurrences. Nothing is divided, so zeros are
// safe.
Tensor reverse_linear_scan(Tensor terms, Tensor factor, int64_t dim) {
  for (int64_t offset = 1; offset < size_of(terms, dim).value(); offset *= 2) {
    terms = addcmul(terms, factor, shift_toward_start(terms, dim, offset));
    factor = factor * shift_toward_start(factor, dim, offset);
  }
  return terms;
}

}  // namespace

TAPER_OP(cumsum, "aten::cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor"){
  .tags = Tag::target_sets_dtype,
  .meta = [](const Args& a) { return scan_spec(a.self, a.dim, a.dtype); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { scan_into(c, a.self.to(out.dtype()), a.dim, out, 2, std::plus()); },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return cumsum(b.grad.flip(a.dim), a.dim).flip(a.dim); }},
};

TAPER_OP(cumprod, "aten::cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor"){
  .tags = Tag::target_sets_dtype,
  .meta = [](const Args& a) { return scan_spec(a.self, a.dim, a.dtype); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { scan_into(c, a.self.to(out.dtype()), a.dim, out, 2, std::multiplies()); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            if (a.self.dim() == 0) return b.grad;
            // d result[j] / d x[i] is the product of x[0..j] without x[i]: the part before i times the part
            // after.
            const Tensor before =
                cat({ones_like(b.result.slice(a.dim, 0, 1)), b.result.slice(a.dim, 0, -1)}, a.dim);
            const Tensor next = conjugate(shift_toward_start(a.self.to(b.grad.dtype()), a.dim, 1));
            return reverse_linear_scan(b.grad, next, a.dim) * conjugate(before);
          }},
};

TAPER_OP(logcumsumexp, "aten::logcumsumexp(Tensor self, int dim) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_floating_or_complex(a.self);
        return scan_spec(a.self, a.dim, kNone);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        scan_into(c, a.self, a.dim, out, 64, [](auto x, decltype(x) y) {
          if (std::real(x) < std::real(y)) std::swap(x, y);
          // Equal infinities are set aside, because their difference is NaN.
          if (x == y && std::isinf(std::real(x))) return x;
          return static_cast<decltype(x)>(x + std::log(1.0 + std::exp(y - x)));
        });
      },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            if (a.self.dim() == 0) return b.grad;
            // d result[j] / d x[i] = exp(x[i] - result[j]), which is a chain of ratios of at most 1, so none
            // overflows.
            const auto ratio = [](const Tensor& part, const Tensor& total) {
              return conjugate(exp(masked_fill(part - total, part == -kInfinity, -kInfinity)));
            };
            const Tensor next = cat({b.result.slice(a.dim, 1), b.result.slice(a.dim, -1)}, a.dim);
            return reverse_linear_scan(b.grad, ratio(b.result, next), a.dim) * ratio(a.self, b.result);
          }},
};

// The indices of cummax or cummin. The last of equal values wins, and a NaN wins over any number.
TAPER_OP(running_extreme, "taper::running_extreme(Tensor self, int dim, bool largest) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_comparable(a.self);
        return scan_spec(a.self, a.dim, DType::int64);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        for_each_line<int64_t>(c, a.self, a.dim, out, 2,
                               [&]<class T>(const T* x, int64_t length, int64_t* indices) {
                                 int64_t best = 0;
                                 for (int64_t i = 0; i < length; ++i) {
                                   const bool is_nan = x[i] != x[i];
                                   if (is_nan || (a.largest ? x[i] >= x[best] : x[i] <= x[best])) best = i;
                                   indices[i] = best;
                                 }
                               });
      },
};

TAPER_OP(cummax, "aten::cummax(Tensor self, int dim) -> (Tensor values, Tensor indices)"){
  .ref =
      [](const Args& a) { return values_and_indices(a.self, a.dim, running_extreme(a.self, a.dim, true)); },
};
TAPER_OP(cummin, "aten::cummin(Tensor self, int dim) -> (Tensor values, Tensor indices)"){
  .ref =
      [](const Args& a) { return values_and_indices(a.self, a.dim, running_extreme(a.self, a.dim, false)); },
};

}  // namespace taper::detail
