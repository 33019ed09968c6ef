#include "base/shared_library.h"

#include "base/platform/shared_library.h"

namespace taper::detail {

void* open_shared_library(const char* name) {
  return platform::load_library(name, platform::LoadMode::local);
}

}  // namespace taper::detail
