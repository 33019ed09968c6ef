// Loops that compute nothing useful, as fast as the machine can. The profiler measures the machine's limits
// by them.
#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// This many independent chains of multiply-adds fill the pipeline of every FMA unit.
constexpr int kChains = kRegisters * 3 / 4;
// Several streams keep more cache misses in flight than one does.
constexpr int kStreams = 4;

// Keeps the compiler from dropping the computation of `sums`.
template <int kCount>
HWY_INLINE void keep(const V (&sums)[kCount]) {
  V total = splat(0);
  unrolled<kCount>([&](auto i) { total = total + sums[i]; });
  [[maybe_unused]] const volatile float kept = hn::GetLane(hn::SumOfLanes(kF, total));
}

HWY_FLATTEN double multiply_in_registers(int64_t iterations) {
  const volatile float opaque = 0.25F;
  const V factor = splat(opaque);
  V sums[kChains];
  unrolled<kChains>([&](auto i) { sums[i] = splat(opaque + i); });
  // Each product reads its own sum, so that none can be moved out of the loop.
  for (int64_t iteration = 0; iteration < iterations; ++iteration)
    unrolled<kChains>([&](auto i) { sums[i] = hn::MulAdd(sums[i], factor, factor); });
  keep(sums);
  return static_cast<double>(2 * iterations * kChains * kLanes);
}

HWY_FLATTEN void read_through(const float* in, int64_t count) {
  const int64_t length = count / kStreams;
  V sums[2 * kStreams];
  unrolled<2 * kStreams>([&](auto i) { sums[i] = splat(0); });
  for (int64_t offset = 0; offset + 2 * kLanes <= length; offset += 2 * kLanes)
    unrolled<2 * kStreams>(
        [&](auto i) { sums[i] = sums[i] + load(in + i / 2 * length + offset + i % 2 * kLanes); });
  keep(sums);
}

}  // namespace

void add_probe_loops(Kernels& table) {
  table.multiply_in_registers = multiply_in_registers;
  table.read_through = read_through;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
