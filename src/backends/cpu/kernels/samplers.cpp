#include "backends/cpu/kernels/samplers.h"

#include <boost/random/binomial_distribution.hpp>
#include <boost/random/gamma_distribution.hpp>
#include <boost/random/poisson_distribution.hpp>

namespace taper::detail::cpu {
namespace {

// Gives a source of bits the interface of a standard random engine.
struct Engine {
  using result_type = uint64_t;
  static constexpr uint64_t min() { return 0; }
  static constexpr uint64_t max() { return ~uint64_t{0}; }
  uint64_t operator()() const { return bits(); }

  FunctionRef<uint64_t()> bits;
};

}  // namespace

double sample(Distribution distribution, double a, double b, FunctionRef<uint64_t()> bits) {
  Engine engine{bits};
  if (distribution == Distribution::gamma) return boost::random::gamma_distribution<>(a)(engine);
  if (distribution == Distribution::poisson)
    return static_cast<double>(boost::random::poisson_distribution<int64_t>(a)(engine));
  const auto trials = static_cast<int64_t>(a);
  return static_cast<double>(boost::random::binomial_distribution<int64_t>(trials, b)(engine));
}

}  // namespace taper::detail::cpu
