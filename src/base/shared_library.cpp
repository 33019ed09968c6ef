#include "base/shared_library.h"

#include <dlfcn.h>

namespace taper::detail {

void* open_shared_library(const char* name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

}  // namespace taper::detail
