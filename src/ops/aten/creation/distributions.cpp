// Sampling from distributions other than the uniform and the normal one.
#include <numbers>
#include <numeric>

#include "backends/cpu/kernels/sample_slopes.h"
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

// As in PyTorch, a gamma or Dirichlet sample is never 0, so that its logarithm is finite.
double smallest_sample(DType dtype) {
  if (dtype == DType::float16) return 0x1p-14;
  return dtype == DType::float64 ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min();
}

double checked_shape(double shape) {
  check(shape > 0 && shape < kMaxCount, "a shape must be between 0 and {}, not {}", kMaxCount, shape);
  return shape;
}

// Normalizes gamma samples. Those of small shapes underflow, so a row that has such a shape is drawn as
// logarithms.
void draw_dirichlet(Draws& draws, const double* concentration, std::span<double> out, DType dtype) {
  const bool as_logs = *std::min_element(concentration, concentration + out.size()) < 0.25;
  const auto kind = as_logs ? cpu::Distribution::log_gamma : cpu::Distribution::gamma;
  for (size_t i = 0; i < out.size(); ++i) out[i] = sample(kind, draws, checked_shape(concentration[i]));
  if (as_logs) {
    const double largest = std::ranges::max(out);
    for (double& x : out) x = std::exp(x - largest);
  }
  const double total = std::accumulate(out.begin(), out.end(), 0.0);
  const double lowest = smallest_sample(dtype);
  const double highest = 1 - epsilon_of(dtype) / 2;
  for (double& x : out) x = std::clamp(x / total, lowest, highest);
}

// The first tensor's dtype, and the shape to which all broadcast.
Spec broadcast_spec(std::initializer_list<Tensor> tensors) {
  Shape shape;
  for (const Tensor& t : tensors) shape = broadcast_shapes(shape, floating_spec_like(t).shape);
  return {shape, tensors.begin()->dtype()};
}

// Sets each element of `out` to slope(operands, tolerance), with the operands broadcast.
template <size_t kCount, class Slope>
void fill_slopes(const Context& c, std::array<Tensor, kCount> operands, const Tensor& out, Slope slope) {
  for (Tensor& t : operands) t = as_dense(t.expand_as(out), DType::float64);
  const double tolerance = out.dtype() == DType::float64 ? 1e-13 : 1e-7;
  fill_as_dense(c, out, DType::float64, row_major_order(out.dim()), [&](const Tensor& result) {
    c.parallel_for(out.numel(), 100, [&](int64_t begin, int64_t end) {
      std::array<double, kCount> at{};
      for (int64_t i = begin; i < end; ++i) {
        for (size_t k = 0; k < kCount; ++k) at[k] = pointer<double>(operands[k])[i];
        pointer<double>(result)[i] = slope(at, tolerance);
      }
    });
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
        const double smallest = smallest_sample(out.dtype());
        draw_each(c, a.generator, a.self, a.self, out, [&](Draws& draws, double shape, double) {
          return std::max(sample(cpu::Distribution::gamma, draws, checked_shape(shape)), smallest);
        });
      },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return b.grad * _standard_gamma_grad(a.self, b.result); }},
};

// The reparameterization gradient: how a sample moves with the shape parameter while its quantile stays
// fixed.
TAPER_OP(_standard_gamma_grad, "aten::_standard_gamma_grad(Tensor self, Tensor output) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta = [](const Args& a) { return broadcast_spec({a.self, a.output}); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        fill_slopes(c, std::array{a.self, a.output}, out, [](const auto& at, double tolerance) {
          return cpu::gamma_sample_slope(at[0], at[1], tolerance);
        });
      },
};

// The same for a sample x of Beta(alpha, total - alpha), divided by 1 - x. That is how a component of a
// Dirichlet sample moves with its own concentration.
TAPER_OP(_dirichlet_grad, "aten::_dirichlet_grad(Tensor x, Tensor alpha, Tensor total) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta = [](const Args& a) { return broadcast_spec({a.x, a.alpha, a.total}); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        fill_slopes(c, std::array{a.x, a.alpha, a.total}, out, [](const auto& at, double tolerance) {
          // The other concentrations may have been lost in rounding the total.
          const double others = std::max(at[2] - at[1], at[1] * 1e-9);
          return cpu::beta_sample_slope(at[1], others, at[0], tolerance);
        });
      },
};

TAPER_OP(_sample_dirichlet, "aten::_sample_dirichlet(Tensor self, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .meta =
      [](const Args& a) {
        check_rank(a.self, 1, kMaxRank);
        return floating_spec_like(a.self);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor concentration = as_dense(a.self, DType::float64);
        fill_as_dense(c, out, DType::float64, row_major_order(out.dim()), [&](const Tensor& result) {
          Draws draws(a.generator);
          const int64_t length = out.size(-1);
          for (int64_t row = 0; row < out.numel(); row += length) {
            draw_dirichlet(draws, pointer<double>(concentration) + row,
                           std::span(pointer<double>(result) + row, length), out.dtype());
          }
        });
      },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            const Tensor slopes = _dirichlet_grad(b.result, a.self, sum(a.self, {-1}, true));
            return slopes * (b.grad - sum(b.result * b.grad, {-1}, true));
          }},
};

// Draws angles from -pi to pi, around 0.
TAPER_OP(sample_von_mises,
         "taper::sample_von_mises(Tensor concentration, Generator? generator=None) -> Tensor"){
  .tags = Tag::random | Tag::no_gradient,
  .meta = [](const Args& a) { return floating_spec_like(a.concentration); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        draw_each(c, a.generator, a.concentration, a.concentration, out, [](Draws& draws, double k, double) {
          check(k >= 0, "a concentration must not be negative, but is {}", k);
          return sample(cpu::Distribution::von_mises, draws, k);
        });
      },
};

}  // namespace taper::detail
