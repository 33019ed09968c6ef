// Rounds one group of a weight to 4 bits. Each lane tries another scale, and the least error wins.
#include <bit>

#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

constexpr int kCandidates = 64;
// Each value's rounding waits for the one before it, so several vectors of candidates go at once.
constexpr int kSearchVectors = 4;
constexpr int kSearchLanes = kSearchVectors * kLanes;

// Returns the level that a candidate gives the value of the largest magnitude. The lowest level is the larger
// one, so most candidates aim near that, and may flip the group's signs to do so.
float level_of_extreme(const Int4Levels& levels, int candidate) {
  constexpr int kNearLowest = 40;
  const bool is_low = candidate < kNearLowest;
  const float position = is_low ? static_cast<float>(candidate) / kNearLowest
                                : static_cast<float>(candidate - kNearLowest) / (kCandidates - kNearLowest);
  return static_cast<float>(is_low ? levels.front() : levels.back()) * (0.875F + 0.3125F * position);
}

// The values are divided by their extreme, which keeps the squares from overflowing.
struct Trial {
  float scales[kSearchLanes];
  float losses[kSearchLanes];
  float levels[kInt4Group][kSearchLanes];
  float errors[kInt4Group][kSearchLanes];
};

HWY_FLATTEN void run_trial(Trial& trial, const float* values, const Int4Search& search) {
  float levels[16];
  float midpoints[15];
  for (int i = 0; i < 16; ++i) levels[i] = (*search.levels)[i];
  for (int i = 0; i < 15; ++i) midpoints[i] = (levels[i] + levels[i + 1]) / 2;
  V scales[kSearchVectors];
  V inverses[kSearchVectors];
  V losses[kSearchVectors];
  TAPER_UNROLLED_FOR (v, kSearchVectors) {
    scales[v] = load(trial.scales + v * kLanes);
    inverses[v] = splat(1) / scales[v];
    losses[v] = splat(0);
  }
  for (int64_t i = 0; i < kInt4Group; ++i) {
    V targets[kSearchVectors];
    TAPER_UNROLLED_FOR (v, kSearchVectors) targets[v] = splat(values[i]);
    for (int64_t j = 0; search.feedback && j < i; ++j) {
      const V factor = splat(search.feedback[i * kInt4Group + j]);
      TAPER_UNROLLED_FOR (v, kSearchVectors)
        targets[v] = hn::NegMulAdd(factor, load(trial.errors[j] + v * kLanes), targets[v]);
    }
    V positions[kSearchVectors];
    V nearest[kSearchVectors];
    TAPER_UNROLLED_FOR (v, kSearchVectors) {
      positions[v] = targets[v] * inverses[v];
      nearest[v] = splat(levels[0]);
    }
    TAPER_UNROLLED_FOR (k, 15) {
      TAPER_UNROLLED_FOR (v, kSearchVectors)
        nearest[v] = hn::IfThenElse(positions[v] > splat(midpoints[k]), splat(levels[k + 1]), nearest[v]);
    }
    const V importance = splat(search.importance ? search.importance[i] : 1);
    TAPER_UNROLLED_FOR (v, kSearchVectors) {
      const V error = hn::NegMulAdd(nearest[v], scales[v], targets[v]);
      store(nearest[v], trial.levels[i] + v * kLanes);
      store(error, trial.errors[i] + v * kLanes);
      losses[v] = hn::MulAdd(error * importance, error, losses[v]);
    }
  }
  TAPER_UNROLLED_FOR (v, kSearchVectors) store(losses[v], trial.losses + v * kLanes);
}

// The float must be finite and not huge.
HWY_INLINE float nearest_bfloat16(float x) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x8000U) & 0xFFFF0000U);
}

Int4Choice choose_int4_group(const float* values, const Int4Search& search) {
  const auto [low, high] = kernels().range(values, kInt4Group);
  const float extreme = -low > high ? low : high;
  Int4Choice best{};
  if (!std::isfinite(extreme) || std::abs(extreme) < 128 * std::numeric_limits<float>::min()) {
    best.scale = std::isfinite(extreme) ? 0 : extreme;
    std::copy_n(values, kInt4Group, best.errors.begin());
    return best;
  }
  float unit[kInt4Group];
  for (int64_t i = 0; i < kInt4Group; ++i) unit[i] = values[i] / extreme;
  uint8_t nibble_of_level[128];  // Only the levels' entries are used.
  for (uint8_t nibble = 0; nibble < 16; ++nibble)
    nibble_of_level[int4_level(*search.levels, nibble) + 64] = nibble;

  float least_loss = 0;
  for (int first = 0; first < kCandidates; first += kSearchLanes) {
    alignas(kCacheLine) Trial trial;
    float scales[kSearchLanes];
    for (int i = 0; i < kSearchLanes; ++i) {
      scales[i] = nearest_bfloat16(extreme / level_of_extreme(*search.levels, first + i));
      trial.scales[i] = scales[i] / extreme;
    }
    run_trial(trial, unit, search);
    const int64_t lane = std::min_element(trial.losses, trial.losses + kSearchLanes) - trial.losses;
    if (first > 0 && !(trial.losses[lane] < least_loss)) continue;
    least_loss = trial.losses[lane];
    best.scale = scales[lane];
    for (int64_t i = 0; i < kInt4Group; ++i) {
      best.nibbles[i] = nibble_of_level[static_cast<int>(trial.levels[i][lane]) + 64];
      best.errors[i] = trial.errors[i][lane] * extreme;
    }
  }
  return best;
}

}  // namespace

void add_int4_search(Kernels& table) { table.choose_int4_group = choose_int4_group; }

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
