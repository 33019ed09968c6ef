#include "runtime/build_info.h"

#include <taper/settings.h>

#include "backends/cpu/kernels/matmul/matrix_units.h"

namespace taper {

const char* version() { return TAPER_VERSION; }
const char* detail::compiler() { return TAPER_COMPILER; }

std::vector<std::string> detail::matrix_unit_dtypes() {
  std::vector<std::string> dtypes;
  if (cpu::matrix_unit_for(cpu::NumberFormat::bfloat16)) dtypes.emplace_back("bfloat16");
  if (cpu::matrix_unit_for(cpu::NumberFormat::uint8)) dtypes.emplace_back("int8");
  return dtypes;
}

}  // namespace taper
