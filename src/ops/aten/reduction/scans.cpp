// Running totals and extremes along a dimension.
#include "ops/support/define.h"
#include "ops/support/lines.h"

namespace taper::detail {
namespace {

Spec scan_spec(const Tensor& t, int64_t dim, std::optional<DType> dtype) {
  wrap_dim(dim, t.dim());
  return {t.shape(), dtype.value_or(is_integral(t.dtype()) ? DType::int64 : t.dtype())};
}

template <class Combine>
void scan_into(const Context& c, const Tensor& t, int64_t dim, const Tensor& out, int64_t cost,
               Combine combine) {
  for_lines<void>(c, t, dim, out, cost, [&]<class T>(const T* in, int64_t length, T* result) {
    std::conditional_t<std::is_same_v<T, float>, double, T> total = result[0] = in[0];
    for (int64_t i = 1; i < length; ++i) result[i] = static_cast<T>(total = combine(total, in[i]));
  });
}

Tensor ahead(const Tensor& t, int64_t dim, int64_t by) {
  return cat({t.slice(dim, by), zeros_like(t.slice(dim, 0, by))}, dim);
}

// total[i] = terms[i] + factor[i] * total[i + 1], by doubling strides. Nothing is divided, so zeros need no
// care.
Tensor carried_back(Tensor terms, Tensor factor, int64_t dim) {
  for (int64_t by = 1; by < size_of(terms, dim).value(); by *= 2) {
    terms = addcmul(terms, factor, ahead(terms, dim, by));
    factor = factor * ahead(factor, dim, by);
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
            const Tensor before =
                cat({ones_like(b.result.slice(a.dim, 0, 1)), b.result.slice(a.dim, 0, -1)}, a.dim);
            return carried_back(b.grad, conjugate(ahead(a.self.to(b.grad.dtype()), a.dim, 1)), a.dim) *
                   conjugate(before);
          }},
};

TAPER_OP(logcumsumexp, "aten::logcumsumexp(Tensor self, int dim) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_inexact(a.self);
        return scan_spec(a.self, a.dim, kNone);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        scan_into(c, a.self, a.dim, out, 64, [](auto x, decltype(x) y) {
          if (std::real(x) < std::real(y)) std::swap(x, y);
          return static_cast<decltype(x)>(
              x == y && std::isinf(std::real(x)) ? x : x + std::log(1.0 + std::exp(y - x)));
        });
      },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            if (a.self.dim() == 0) return b.grad;
            const auto share = [](const Tensor& part, const Tensor& total) {
              return conjugate(exp(masked_fill(part - total, part == -kInfinity, -kInfinity)));
            };
            const Tensor next = cat({b.result.slice(a.dim, 1), b.result.slice(a.dim, -1)}, a.dim);
            return carried_back(b.grad, share(b.result, next), a.dim) * share(a.self, b.result);
          }},
};

// The last of equal values wins, and a NaN wins over any number.
TAPER_OP(running_extreme, "taper::running_extreme(Tensor self, int dim, bool largest) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_ordered(a.self);
        return scan_spec(a.self, a.dim, DType::int64);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        for_lines<int64_t>(
            c, a.self, a.dim, out, 2, [&]<class T>(const T* x, int64_t length, int64_t* places) {
              for (int64_t i = 0, best = 0; i < length; ++i)
                places[i] = best = x[i] != x[i] || (a.largest ? x[i] >= x[best] : x[i] <= x[best]) ? i : best;
            });
      },
};

TAPER_OP(cummax, "aten::cummax(Tensor self, int dim) -> (Tensor values, Tensor indices)"){
  .ref = [](const Args& a) { return with_values(a.self, a.dim, running_extreme(a.self, a.dim, true)); }};
TAPER_OP(cummin, "aten::cummin(Tensor self, int dim) -> (Tensor values, Tensor indices)"){
  .ref = [](const Args& a) { return with_values(a.self, a.dim, running_extreme(a.self, a.dim, false)); }};

}  // namespace taper::detail
