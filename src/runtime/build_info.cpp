#include "runtime/build_info.h"

#include <taper/settings.h>

#include "backends/cpu/kernels/matmul/matrix_units.h"

namespace taper {

const char* version() { return TAPER_VERSION; }
const char* detail::compiler() { return TAPER_COMPILER; }

std::vector<std::string> detail::matrix_unit_dtypes() {
  std::vector<std::string> dtypes;
  for (const auto& [name, format] :
       {std::pair("bfloat16", cpu::NumberFormat::bfloat16), {"int8", cpu::NumberFormat::uint8}}) {
    const cpu::MicroKernel* kernel = cpu::fastest_micro_kernel(format);
    if (kernel && kernel->is_matrix_unit) dtypes.emplace_back(name);
  }
  return dtypes;
}

}  // namespace taper
