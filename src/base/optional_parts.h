// Calling the parts that a build can leave out. CMake writes their kHas and kLoads flags to build_options.h.
#pragma once

#include "base/check.h"
#include "build_options.h"

namespace taper::detail {

[[noreturn]] inline void fail_not_built(std::string_view part) {
  fail("this build of Taper leaves out {}", part);
}

// Runs `body` if the part is built, and throws otherwise. In a build without the part, nothing then refers to
// the functions that `body` calls, so the linker drops them.
template <bool kIsBuilt, class Body>
std::invoke_result_t<Body> if_built([[maybe_unused]] const char* part, [[maybe_unused]] Body body) {
  if constexpr (kIsBuilt)
    return body();
  else
    fail_not_built(part);
}

}  // namespace taper::detail
