#include "backends/cpu/kernels/samplers.h"

#include <boost/random/binomial_distribution.hpp>
#include <boost/random/normal_distribution.hpp>
#include <boost/random/poisson_distribution.hpp>
#include <cmath>
#include <numbers>

namespace taper::detail::cpu {
namespace {

// Gives a source of bits the interface of a standard random engine.
struct Engine {
  using result_type = uint64_t;
  static constexpr uint64_t min() { return 0; }
  static constexpr uint64_t max() { return ~uint64_t{0}; }
  uint64_t operator()() const { return bits(); }
  // A number between 0 and 1 that is neither.
  double uniform() const { return (static_cast<double>(static_cast<int64_t>(bits() >> 12)) + 0.5) * 0x1p-52; }

  FunctionRef<uint64_t()> bits;
};

// The method of Marsaglia and Tsang, for a shape of at least 1. It proposes the cube of a normal variable.
double draw_large_gamma(Engine& engine, double shape) {
  const double center = shape - 1.0 / 3;
  const double spread = 1 / std::sqrt(9 * center);
  while (true) {
    const double normal = boost::random::normal_distribution<>()(engine);
    const double step = spread * normal;
    if (step <= -1) continue;
    const double growth = step * (3 + step * (3 + step));  // The cube of 1 + step, less 1.
    const double square = normal * normal;
    const double u = engine.uniform();
    if (u < 1 - 0.0331 * square * square ||
        std::log(u) < square / 2 + center * (3 * std::log1p(step) - growth))
      return center * (1 + step) * (1 + step) * (1 + step);
  }
}

// For a shape below 1, a sample is one of the next shape times a uniform variable to the power of 1 / shape.
double draw_gamma(Engine& engine, double shape, bool as_log) {
  const double large = draw_large_gamma(engine, shape < 1 ? shape + 1 : shape);
  if (shape >= 1) return as_log ? std::log(large) : large;
  const double log_factor = std::max(std::log(engine.uniform()) / shape, -std::numeric_limits<double>::max());
  return as_log ? std::log(large) + log_factor : large * std::exp(log_factor);
}

// Rejection from a wrapped Cauchy distribution. It works with the tangent of half the angle, and with
// distances from 1 in place of cosines, so that it is exact for any concentration.
double draw_von_mises(Engine& engine, double concentration) {
  if (concentration > 1e100) return boost::random::normal_distribution<>()(engine) / std::sqrt(concentration);
  const double narrowing = 1 / (2 * concentration + std::sqrt(4 * concentration * concentration + 1));
  const double peak = 2 * narrowing / (1 + narrowing);  // 1 - cos(angle) where every proposal is accepted.
  while (true) {
    const double tangent = std::sqrt(narrowing) * std::tan(std::numbers::pi * (engine.uniform() - 0.5));
    const double drop = 2 * tangent * tangent / (1 + tangent * tangent);  // 1 - cos(angle).
    const double ratio = (peak + drop - peak * drop) / (peak * (2 - peak));
    if (engine.uniform() <= ratio * std::exp(concentration * (peak - drop))) return 2 * std::atan(tangent);
  }
}

}  // namespace

double sample(Distribution distribution, double a, double b, FunctionRef<uint64_t()> bits) {
  Engine engine{bits};
  if (distribution == Distribution::gamma || distribution == Distribution::log_gamma)
    return draw_gamma(engine, a, distribution == Distribution::log_gamma);
  if (distribution == Distribution::von_mises) return draw_von_mises(engine, a);
  if (distribution == Distribution::poisson)
    return static_cast<double>(boost::random::poisson_distribution<int64_t>(a)(engine));
  const auto trials = static_cast<int64_t>(a);
  return static_cast<double>(boost::random::binomial_distribution<int64_t>(trials, b)(engine));
}

}  // namespace taper::detail::cpu
