// The one call of dlopen(). A static executable replaces this file: see load_library() in shared_library.h.
#include <dlfcn.h>

#include "base/platform/shared_library.h"

namespace taper::detail::platform {

void* load_library(const char* name, LoadMode mode) {
  int flags = RTLD_NOW | (mode == LoadMode::global ? RTLD_GLOBAL : RTLD_LOCAL);
  if (mode == LoadMode::already_loaded) flags |= RTLD_NOLOAD;
  return dlopen(name, flags);
}

}  // namespace taper::detail::platform
