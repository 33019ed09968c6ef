#include "backends/cpu/kernels/kernels.h"

#include "base/optional_parts.h"

namespace taper::detail::cpu {

// simd/table.cpp defines one of these each time that it is compiled.
namespace baseline {
Kernels make_kernels(const CpuFeatures& cpu_features);
}
namespace avx2 {
Kernels make_kernels(const CpuFeatures& cpu_features);
}
namespace avx512 {
Kernels make_kernels(const CpuFeatures& cpu_features);
}
namespace neon {
Kernels make_kernels(const CpuFeatures& cpu_features);
}

namespace {

// An instruction set below the machine's best stands for an older CPU, which has no low-precision
// instructions.
CpuFeatures active_features() {
  const CpuFeatures features = cpu_features(active_isa());
  if (active_isa() == available_isas().back()) return features;
  return {.separate_adders = features.separate_adders};
}

}  // namespace

Kernels kernels_for(Isa isa, const CpuFeatures& cpu_features) {
  if constexpr (kHasAvx512) {
    if (isa == Isa::avx512) return avx512::make_kernels(cpu_features);
  }
  if constexpr (kHasAvx2) {
    if (isa == Isa::avx2) return avx2::make_kernels(cpu_features);
  }
  if constexpr (kHasNeon) {
    if (isa == Isa::neon) return neon::make_kernels(cpu_features);
  }
  if constexpr (kHasBaseline) return baseline::make_kernels(cpu_features);
  fail_not_built(to_string(isa));
}

const Kernels& kernels() {
  static const Kernels active = kernels_for(active_isa(), active_features());
  return active;
}

}  // namespace taper::detail::cpu
