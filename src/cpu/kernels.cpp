#include "cpu/kernels.h"

#include "base/machine.h"

namespace taper::detail::cpu {

namespace baseline {
Kernels make_kernels();
}
namespace avx2 {
Kernels make_kernels();
}
namespace avx512 {
Kernels make_kernels();
}

namespace neon {
Kernels make_kernels();
}

const Kernels& kernels() {
  static const Kernels active = [] {
#ifdef __x86_64__
    if (active_isa() == Isa::avx512) return avx512::make_kernels();
    if (active_isa() == Isa::avx2) return avx2::make_kernels();
#elif defined(__aarch64__)
    if (active_isa() == Isa::neon) return neon::make_kernels();
#endif
    return baseline::make_kernels();
  }();
  return active;
}

}  // namespace taper::detail::cpu
