#include "base/platform/local_time.h"

namespace taper::detail::platform {

std::tm local_time(std::time_t seconds) {
  std::tm local{};
  localtime_r(&seconds, &local);
  return local;
}

}  // namespace taper::detail::platform
