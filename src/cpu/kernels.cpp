#include "cpu/kernels.h"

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
#ifdef __x86_64__
  if (isa == Isa::avx512) return avx512::make_kernels(has);
  if (isa == Isa::avx2) return avx2::make_kernels(has);
#elif defined(__aarch64__)
  if (isa == Isa::neon) return neon::make_kernels(has);
#endif
  return baseline::make_kernels(has);
}

// A set below the machine's best stands for an older CPU, which has no dot products.
const Kernels& kernels() {
  static const Kernels active = kernels_for(
      active_isa(), active_isa() == available_isas().back() ? dot_products(active_isa()) : DotProducts());
  return active;
}

}  // namespace taper::detail::cpu
