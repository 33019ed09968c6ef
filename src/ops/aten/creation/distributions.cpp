// Sampling from distributions other than the uniform and the normal one.
#include <numbers>

#include "backends/cpu/kernels/samplers.h"
#include "core/random.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The limit on a rate, count or shape parameter. It keeps a sampled count within int64.
constexpr double kMaxCount = 1e18;

Spec floating_spec_like(const Tensor& t) {
  check_floating(t);
  return {t.shape(), t.dtype()};
}

// An empty float64 tensor with the shape of `self`, in which to draw numbers before they are transformed and
// rounded.
template <class Args>
Tensor wide_buffer(const Args& a) {
  return a.self.new_empty(sizes_of(a.self), widest_type(floating_spec_like(a.self).dtype));
}

double sample(cpu::Distribution distribution, Draws& draws, double a, double b = 0) {
  return if_built<kHasRareMath>("rare functions (TAPER_RARE_MATH)", [&] {
    return cpu::sample(distribution, a, b, [&] { return draws.bits(); });
  });
}

// Sets each element of `out` to draw(draws, first, second), with the two parameters broadcast. It runs on one
// thread in row-major order, so that a seed always gives the same result.
void draw_each(const Context& c, const std::optional<Generator>& generator, const Tensor& first,
               const Tensor& second, const Tensor& out, FunctionRef<double(Draws&, double, double)> draw) {
  const Tensor x = as_dense(first.expand_as(out), DType::float64);
  const Tensor y = as_dense(second.expand_as(out), DType::float64);
  fill_as_dense(c, out, DType::float64, row_major_order(out.dim()), [&](const Tensor& result) {
    Draws draws(generator);
    for (int64_t i = 0; i < out.numel(); ++i)
      pointer<double>(result)[i] = draw(draws, pointer<double>(x)[i], pointer<double>(y)[i]);
  });
}

}  // namespace

TAPER_OP(cauchy_,
         "aten::cauchy_(Tensor(a!) self, float median=0., float sigma=1., *, Generator? generator=None) -> "
         "Tensor(a!)"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check(a.sigma > 0, "sigma must be positive, not {}", a.sigma);
        const Tensor angle = wide_buffer(a).uniform_(-0.5, 0.5, a.generator) * std::numbers::pi;
        return a.self.copy_(tan(angle) * a.sigma + a.median);
      },
};

TAPER_OP(log_normal_,
         "aten::log_normal_(Tensor(a!) self, float mean=1., float std=2., *, Generator? generator=None) -> "
         "Tensor(a!)"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check(a.std > 0, "the standard deviation must be positive, not {}", a.std);
        return a.self.copy_(exp(wide_buffer(a).normal_(a.mean, a.std, a.generator)));
      },
};

TAPER_OP(geometric_,
         "aten::geometric_(Tensor(a!) self, float p, *, Generator? generator=None) -> Tensor(a!)"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check(a.p > 0 && a.p < 1, "p must be between 0 and 1, not {}", a.p);
        // An exponential variable with the rate -log(1 - p), rounded up to the next integer, is geometric.
        return a.self.copy_(
            floor(empty_like(a.self, DType::float64).exponential_(-std::log1p(-a.p), a.generator)) + 1);
      },
};

TAPER_OP(bernoulli__Tensor,
         "aten::bernoulli_.Tensor(Tensor(a!) self, Tensor p, *, Generator? generator=None) -> Tensor(a!)"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return a.self.copy_(bernoulli(a.p.expand_as(a.self), a.generator)); },
};

// As in PyTorch, the gradients of the mean and the standard deviation are zero.
TAPER_OP(normal_Tensor_Tensor,
         "aten::normal.Tensor_Tensor(Tensor mean, Tensor std, *, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check_real(a.std);
        _assert_async(all(a.std >= 0), "a standard deviation is negative");
        const Tensor center = a.mean + zeros_like(a.std);
        return center + a.std * empty_like(center).normal_(0, 1, a.generator);
      },
  .vjp = {Arg::mean | Arg::std, kNothing,
          [](const Args& a, const Back&) {
            return std::array{zeros_shaped_like(a.mean), zeros_shaped_like(a.std)};
          }},
};

TAPER_OP(normal_float_Tensor,
         "aten::normal.float_Tensor(float mean, Tensor std, *, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return normal(wrap(a.mean), a.std, a.generator); },
};

TAPER_OP(normal_Tensor_float,
         "aten::normal.Tensor_float(Tensor mean, float std=1., *, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check(a.std >= 0, "the standard deviation is negative: {}", a.std);
        return normal(a.mean, wrap(a.std), a.generator);
      },
};

TAPER_OP(poisson, "aten::poisson(Tensor self, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .meta = [](const Args& a) { return floating_spec_like(a.self); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        draw_each(c, a.generator, a.self, a.self, out, [](Draws& draws, double rate, double) {
          check(rate >= 0 && rate < kMaxCount, "a rate must be from 0 to {}, not {}", kMaxCount, rate);
          return rate == 0 ? 0 : sample(cpu::Distribution::poisson, draws, rate);
        });
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(binomial, "aten::binomial(Tensor count, Tensor prob, Generator? generator=None) -> Tensor"){
  .tags = Tag::random | Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check_floating(a.count);
        return Spec{broadcast_shapes(a.count.shape(), a.prob.shape()), check_same_dtype(a.count, a.prob)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        draw_each(c, a.generator, a.count, a.prob, out, [](Draws& draws, double count, double p) {
          check(count >= 0 && count < kMaxCount, "a count must be from 0 to {}, not {}", kMaxCount, count);
          return sample(cpu::Distribution::binomial, draws, count, check_probability(p));
        });
      },
};

TAPER_OP(_standard_gamma, "aten::_standard_gamma(Tensor self, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .meta = [](const Args& a) { return floating_spec_like(a.self); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        // As in PyTorch, a sample is never 0, so that its logarithm is finite.
        const double smallest = out.dtype() == DType::float64 ? std::numeric_limits<double>::min()
                                                              : std::numeric_limits<float>::min();
        draw_each(c, a.generator, a.self, a.self, out, [&](Draws& draws, double shape, double) {
          check(shape > 0 && shape < kMaxCount, "a shape must be between 0 and {}, not {}", kMaxCount, shape);
          return std::max(sample(cpu::Distribution::gamma, draws, shape), smallest);
        });
      },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return b.grad * _standard_gamma_grad(a.self, b.result); }},
};

// The reparameterization gradient: how a sample x moves with the shape parameter while its quantile stays
// fixed. That is
// -(d cdf / d shape) / pdf(x). The derivative is a central difference of the log of the smaller tail, which
// is accurate.
TAPER_OP(_standard_gamma_grad, "aten::_standard_gamma_grad(Tensor self, Tensor output) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const Tensor shape = a.self.to(DType::float64);
        const Tensor x = a.output.to(DType::float64);
        const Tensor is_low = x < shape;
        const auto log_tail = [&](const Tensor& at) {
          return log(where(is_low, igamma(at, x), igammac(at, x)));
        };
        const Tensor step = minimum(shape, sqrt(shape)) * 1e-5;
        const Tensor slope = (log_tail(shape + step) - log_tail(shape - step)) / (step * 2);
        const Tensor tail_over_density = exp(log_tail(shape) - (shape - 1) * log(x) + x + lgamma(shape));
        return (where(is_low, -slope, slope) * tail_over_density).to(a.self.dtype());
      },
};

TAPER_OP(_sample_dirichlet, "aten::_sample_dirichlet(Tensor self, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        const Tensor parts = _standard_gamma(a.self.to(DType::float64), a.generator);
        return (parts / sum(parts, {-1}, true)).to(floating_spec_like(a.self).dtype);
      },
};

}  // namespace taper::detail
