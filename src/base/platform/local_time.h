// The calendar of the machine's time zone.
#pragma once

#include <ctime>

namespace taper::detail::platform {

// Like std::localtime(), but any number of threads may call it.
std::tm local_time(std::time_t seconds);

}  // namespace taper::detail::platform
