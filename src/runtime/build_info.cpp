#include "runtime/build_info.h"

#include <taper/settings.h>

#include "backends/cpu/kernels/matmul/matrix_units.h"

namespace taper {

const char* version() { return TAPER_VERSION; }
const char* detail::compiler() { return TAPER_COMPILER; }

std::vector<std::string> detail::low_precision_kernels() {
  std::vector<std::string> names;
  for (const cpu::NumberFormat format : {cpu::NumberFormat::uint8, cpu::NumberFormat::bfloat16}) {
    if (const cpu::MicroKernel* kernel = cpu::fastest_micro_kernel(format)) names.emplace_back(kernel->name);
  }
  return names;
}

}  // namespace taper
