// Opening the back ends' plug-ins.
#pragma once

#include "distributed/backend.h"

namespace taper::detail::cluster {

// It lasts as long as the process. `at_exit` is registered to run before its libraries are shut down.
Backend& open_backend(const std::string& name, void (*at_exit)());
void finish_backends();

// Whether that is NCCL or RCCL, which run beside the first plug-in.
inline bool uses_rings(const std::string& backend) { return backend == "nccl" || backend == "rccl"; }
// Raises an Error that says what is missing, unless NCCL or RCCL can run on this host.
void require_rings();

}  // namespace taper::detail::cluster
