// The inner loop of pooling and resizing, with the channels in the lanes.
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Computes kVectors vectors of one output pixel. Each has `lanes` lanes.
template <bool kIsSum, int kVectors>
HWY_INLINE void filter_vectors(const FilterRow& f, int64_t output, int64_t channel, int64_t lanes) {
  V results[kVectors];
  TAPER_UNROLLED_FOR (v, kVectors) results[v] = splat(kIsSum ? 0 : -kInfinity);
  for (const WeightedRow& row : f.rows) {
    for (int64_t tap = f.first_tap[output]; tap < f.first_tap[output + 1]; ++tap) {
      const float* const in = row.data + f.tap_pixels[tap] * f.channels + channel;
      const V weight = splat(static_cast<float>(row.weight * f.tap_weights[tap]));
      TAPER_UNROLLED_FOR (v, kVectors) {
        const V x = load(in + v * kLanes, lanes);
        results[v] = kIsSum ? hn::MulAdd(x, weight, results[v]) : maximum(results[v], x);
      }
    }
  }
  float* const out = f.out + output * f.out_stride + channel;
  TAPER_UNROLLED_FOR (v, kVectors) store(results[v], out + v * kLanes, lanes);
}

template <bool kIsSum>
HWY_FLATTEN void filter_pixels(const FilterRow& given) {
  constexpr int kVectors = 4;
  const FilterRow f = given;  // No store can alias a local copy.
  for (int64_t output = 0; output < f.outputs; ++output) {
    int64_t channel = 0;
    for (; channel + kVectors * kLanes <= f.channels; channel += kVectors * kLanes)
      filter_vectors<kIsSum, kVectors>(f, output, channel, kLanes);
    for (; channel < f.channels; channel += kLanes)
      filter_vectors<kIsSum, 1>(f, output, channel, f.channels - channel);
  }
}

}  // namespace

void add_filter_loops(Kernels& table) {
  table.sum_taps = filter_pixels<true>;
  table.maximum_of_taps = filter_pixels<false>;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
