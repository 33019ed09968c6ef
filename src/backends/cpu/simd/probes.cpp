// Loops that compute nothing, as fast as the machine can: they measure its limits.
#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Independent chains, enough of them to fill every multiplier's pipeline.
constexpr int kChains = kRegisters * 3 / 4;
// Several streams keep more misses in flight than one.
constexpr int kStreams = 4;

template <int kCount>
HWY_INLINE void keep(const V (&sums)[kCount]) {
  V total = splat(0);
  unrolled<kCount>([&](auto i) { total = total + sums[i]; });
  [[maybe_unused]] const volatile float kept = hn::GetLane(hn::SumOfLanes(kF, total));
}

HWY_FLATTEN double multiply_in_registers(int64_t turns) {
  const volatile float opaque = 0.25F;
  const V factor = splat(opaque);
  V sums[kChains];
  unrolled<kChains>([&](auto i) { sums[i] = splat(opaque + i); });
  // Each product reads its own sum, so that none can be moved out of the loop.
  for (int64_t turn = 0; turn < turns; ++turn)
    unrolled<kChains>([&](auto i) { sums[i] = hn::MulAdd(sums[i], factor, factor); });
  keep(sums);
  return static_cast<double>(2 * turns * kChains * kLanes);
}

HWY_FLATTEN void read_through(const float* in, int64_t count) {
  const int64_t length = count / kStreams;
  V sums[2 * kStreams];
  unrolled<2 * kStreams>([&](auto i) { sums[i] = splat(0); });
  for (int64_t at = 0; at + 2 * kLanes <= length; at += 2 * kLanes)
    unrolled<2 * kStreams>(
        [&](auto i) { sums[i] = sums[i] + load(in + i / 2 * length + at + i % 2 * kLanes); });
  keep(sums);
}

}  // namespace

void add_probes(Kernels& table) {
  table.multiply_in_registers = multiply_in_registers;
  table.read_through = read_through;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
