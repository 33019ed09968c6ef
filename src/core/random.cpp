#include "core/random.h"

#include <taper/ops.h>
#include <taper/settings.h>

#include <numbers>
#include <random>

#include "core/dispatch/op.h"
#include "core/dispatch/replay.h"

namespace taper {
namespace {

// A saved state is this tag, which ends in the format's version, followed by the engine's little-endian
// words.
constexpr std::string_view kStateTag = "taprng\x01\x01";
constexpr int64_t kStateBytes = kStateTag.size() + sizeof(detail::RandomEngine);

// The default generator, unless a Replay has replaced it on this thread.
const Generator& thread_generator() {
  const detail::Replay* replay = detail::dispatch_state().replay;
  return replay ? replay->generator() : default_generator();
}

}  // namespace

const Generator& default_generator() {
  static const Generator generator(std::random_device{}());
  return generator;
}

Generator::Generator(uint64_t seed) : shared_(std::make_shared<detail::RandomState>()) {
  shared_->engine.seed(seed);
  shared_->initial_seed = seed;
}

void Generator::manual_seed(uint64_t seed) const {
  const detail::EagerScope eagerly;
  const std::lock_guard lock(shared_->mutex);
  shared_->engine.seed(seed);
  shared_->initial_seed = seed;
}

uint64_t Generator::initial_seed() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->initial_seed;
}

Tensor Generator::get_state() const {
  const detail::EagerScope eagerly;
  std::vector<uint8_t> bytes(kStateBytes);
  std::ranges::copy(kStateTag, bytes.begin());
  const std::lock_guard lock(shared_->mutex);
  std::memcpy(&bytes[kStateTag.size()], &shared_->engine, sizeof shared_->engine);
  return tensor(std::move(bytes));
}

void Generator::set_state(const Tensor& state) const {
  const detail::EagerScope eagerly;
  const bool fits =
      state.dtype() == DType::uint8 && state.shape() == Shape{kStateBytes} && !detail::is_meta(state);
  const Tensor bytes = state.contiguous();
  detail::RandomEngine engine{};
  if (fits) std::memcpy(&engine, bytes.data<const uint8_t>() + kStateTag.size(), sizeof engine);
  // An engine whose words are nearly all 0 would give only zeros, and rejection sampling would never end.
  const auto is_set = [](uint64_t word) { return word != 0; };
  detail::check(
      fits && std::ranges::equal(kStateTag, std::span(detail::pointer<char>(bytes), kStateTag.size())) &&
          engine.next < engine.words.size() && std::ranges::count_if(engine.words, is_set) > 1,
      "this is not a generator's state from this or an earlier Taper. One from PyTorch cannot be used");
  const std::lock_guard lock(shared_->mutex);
  shared_->engine = engine;
}

void manual_seed(uint64_t seed) { thread_generator().manual_seed(seed); }

namespace detail {

using Standard = std::mt19937_64;

void RandomEngine::seed(uint64_t value) {
  for (size_t i = 0; i < kWords; ++i) {
    words[i] = value;
    value = Standard::initialization_multiplier * (value ^ (value >> 62)) + i + 1;
  }
  next = 0;
}

void RandomEngine::fill(std::span<uint64_t> out) {
  constexpr uint64_t kLow = (uint64_t{1} << Standard::mask_bits) - 1;
  while (!out.empty()) {
    // Each new word depends on the words at `next`, `after` and `far`. The loops cover a stretch in which
    // none of the three wraps around, so that the compiler can vectorize them.
    const size_t after = (next + 1) % kWords;
    const size_t far = (next + Standard::shift_size) % kWords;
    const size_t count = std::min(out.size(), kWords - std::max<size_t>({next, after, far}));
    const size_t at = next;
    for (size_t i = 0; i < count; ++i) {
      const uint64_t joined = (words[at + i] & ~kLow) | (words[after + i] & kLow);
      out[i] = words[far + i] ^ joined >> 1 ^ (-(joined & 1) & Standard::xor_mask);
    }
    // Store the new words, and temper them for output.
    for (size_t i = 0; i < count; ++i) {
      uint64_t x = out[i];
      words[at + i] = x;
      x ^= x >> Standard::tempering_u & Standard::tempering_d;
      x ^= x << Standard::tempering_s & Standard::tempering_b;
      x ^= x << Standard::tempering_t & Standard::tempering_c;
      out[i] = x ^ x >> Standard::tempering_l;
    }
    next = (next + count) % kWords;
    out = out.subspan(count);
  }
}

[[gnu::flatten]] uint64_t RandomEngine::operator()() {
  uint64_t word = 0;
  fill({&word, 1});
  return word;
}

RandomEngine default_engine() {
  RandomState& state = thread_generator().state_();
  const std::lock_guard lock(state.mutex);
  return state.engine;
}

Draws::Draws(const std::optional<Generator>& generator)
    : state_((generator ? *generator : thread_generator()).state_()), lock_(state_.mutex) {}

// The Box-Muller transform.
double Draws::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

void Draws::fill_uniform(std::span<double> out, int bits) {
  std::array<uint64_t, kBlock> words;
  state_.engine.fill(std::span(words).first(out.size()));
  const double unit = std::ldexp(1.0, -bits);
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = static_cast<double>(static_cast<int64_t>(words[i] >> (64 - bits))) * unit;
}

uint64_t Draws::below(uint64_t count) {
  const uint64_t biased =
      -count % count;  // Rejecting this many of the 2^64 values leaves a multiple of `count`.
  uint64_t draw = state_.engine();
  while (draw < biased) draw = state_.engine();
  return draw % count;
}

}  // namespace detail
}  // namespace taper
