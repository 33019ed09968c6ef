// Opening the back ends' plug-ins.
#pragma once

#include "distributed/backend.h"

namespace taper::detail::cluster {

// It lasts as long as the process. `at_exit` is registered to run before its libraries are shut down.
Backend& open_backend(const std::string& name, void (*at_exit)());
void finish_backends();

}  // namespace taper::detail::cluster
