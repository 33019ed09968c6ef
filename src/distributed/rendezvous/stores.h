// The key-value stores through which ranks first find each other. They carry addresses, never tensors.
#pragma once

#include "base/function_ref.h"
#include "distributed/transport.h"

namespace taper::detail::cluster {

// Polls `is_done`, less and less often, until it is true or the deadline passes. Returns whether it became
// true. The wait can be cancelled.
bool poll_until(Clock::time_point deadline, FunctionRef<bool()> is_done);

// A store whose get() polls find().
class PolledStore : public Store {
 public:
  std::string get(const std::string& key, Milliseconds timeout) override;

  std::string own_address;     // This host's address.
  std::string server_address;  // The address of the store's host, as this host reaches it.
};

struct Endpoint {
  std::string host;
  int port = 0;
};
std::string to_string(const Endpoint& endpoint);

// Raises an Error if nothing answers at `server`. The client speaks a subset of the protocol of PyTorch's
// TCPStore, because torchrun provides such a store.
std::shared_ptr<PolledStore> connect_tcp_store(const Endpoint& server, Milliseconds timeout);
// Serves a store for as long as the result lives. It listens at the host's address if the host is the
// loopback or a numeric address, and otherwise on all interfaces. Port 0 is replaced by a free port.
std::shared_ptr<void> serve_tcp_store(Endpoint& endpoint);

// Opens a store in a file that all ranks can reach. The file may be left over from an earlier job.
std::shared_ptr<PolledStore> open_file_store(const std::string& path);

std::string host_name();
// Returns the numeric address of this host's name, or the loopback address if the name does not resolve.
std::string host_address();
bool is_loopback(std::string_view host);

}  // namespace taper::detail::cluster
