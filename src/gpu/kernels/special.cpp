// The special functions that have kernels.
#include "cpu/special.h"

#include "gpu/kernels/steps.h"

namespace taper::detail::gpu {

std::string special_source(int64_t function, DType /*compute*/) {
  const std::string_view body = static_cast<Special>(function) == Special::hypot ? "return hypot(a, b);" : "";
  return body.empty() ? "" : text("FUNCTION T special", function, "(T a, T b) { ", body, " }\n");
}

}  // namespace taper::detail::gpu
