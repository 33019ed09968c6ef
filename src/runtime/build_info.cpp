#include "runtime/build_info.h"

#include <taper/settings.h>

namespace taper {

const char* version() { return TAPER_VERSION; }
const char* detail::compiler() { return TAPER_COMPILER; }

}  // namespace taper
