// Loads the plug-ins that implement the transports.
#pragma once

#include "distributed/transport.h"

namespace taper::detail::cluster {

// Loads the transport of the back end `name`, once for the process. `at_exit` is registered to run before the
// transport's libraries shut down.
Transport& open_transport(const std::string& name, void (*at_exit)());
// Calls finish() on every transport that has been loaded.
void finish_transports();

// Whether the back end is NCCL or RCCL. These move only GPU tensors, and run beside the first installed
// plug-in.
inline bool is_ring_backend(const std::string& backend) { return backend == "nccl" || backend == "rccl"; }
// Raises an Error that says what is missing, unless NCCL or RCCL can run on this host.
void require_rings();

}  // namespace taper::detail::cluster
