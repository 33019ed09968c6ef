#include "gpu/drivers/library.h"

#include <dlfcn.h>

#include "base/shared_library.h"

namespace taper::detail::gpu {

Library::Library(std::initializer_list<const char*> files) {
  for (const char* file : files) {
    handle_ = open_shared_library(file);
    if (handle_) return;
    if (const char* error = dlerror(); error && problem_.empty()) problem_ = error;
  }
}

void Library::require(std::string_view cure) const { check(is_open(), "{}. {}", problem_, cure); }

void* Library::find(const char* name) const { return handle_ ? dlsym(handle_, name) : nullptr; }

}  // namespace taper::detail::gpu
