#include "core/random.h"

#include <taper/settings.h>

#include <numbers>

namespace taper {
namespace {

const Generator& default_generator() {
  static const Generator generator(std::random_device{}());
  return generator;
}

}  // namespace

Generator::Generator(uint64_t seed) : shared_(std::make_shared<detail::RandomState>()) { manual_seed(seed); }

void Generator::manual_seed(uint64_t seed) const {
  const std::lock_guard lock(shared_->mutex);
  shared_->engine.seed(seed);
}

void manual_seed(uint64_t seed) { default_generator().manual_seed(seed); }

namespace detail {

Draws::Draws(const std::optional<Generator>& generator)
    : state_((generator ? *generator : default_generator()).state_()), lock_(state_.mutex) {}

double Draws::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

uint64_t Draws::below(uint64_t count) {
  const uint64_t biased = -count % count;  // Rejecting these leaves a multiple of `count`.
  uint64_t draw = state_.engine();
  while (draw < biased) draw = state_.engine();
  return draw % count;
}

}  // namespace detail
}  // namespace taper
