#include "backends/cpu/kernels/kernels.h"

#include "base/optional_parts.h"

namespace taper::detail::cpu {

namespace baseline {
Kernels make_kernels(const DotProducts& has);
}
namespace avx2 {
Kernels make_kernels(const DotProducts& has);
}
namespace avx512 {
Kernels make_kernels(const DotProducts& has);
}

namespace neon {
Kernels make_kernels(const DotProducts& has);
}

Kernels kernels_for(Isa isa, const DotProducts& has) {
  if constexpr (kHasAvx512) {
    if (isa == Isa::avx512) return avx512::make_kernels(has);
  }
  if constexpr (kHasAvx2) {
    if (isa == Isa::avx2) return avx2::make_kernels(has);
  }
  if constexpr (kHasNeon) {
    if (isa == Isa::neon) return neon::make_kernels(has);
  }
  if constexpr (kHasBaseline) return baseline::make_kernels(has);
  fail_not_built(to_string(isa));
}

// A set below the machine's best stands for an older CPU, which has no dot products.
const Kernels& kernels() {
  static const Kernels active = kernels_for(
      active_isa(), active_isa() == available_isas().back() ? dot_products(active_isa()) : DotProducts());
  return active;
}

}  // namespace taper::detail::cpu
