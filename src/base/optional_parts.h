// The parts that a build can leave out.
#pragma once

#include "base/check.h"
#include "build_options.h"

namespace taper::detail {

[[noreturn]] inline void fail_not_built(std::string_view part) {
  fail("this build of Taper leaves out {}", part);
}

// Otherwise nothing refers to what `body` calls, and the linker drops it.
template <bool kIsBuilt, class Body>
std::invoke_result_t<Body> if_built([[maybe_unused]] const char* part, [[maybe_unused]] Body body) {
  if constexpr (kIsBuilt)
    return body();
  else
    fail_not_built(part);
}

}  // namespace taper::detail
