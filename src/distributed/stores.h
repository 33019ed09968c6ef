// The stores in which ranks first find each other. They carry addresses, and no tensors.
#pragma once

#include "base/function_ref.h"
#include "distributed/backend.h"

namespace taper::detail::cluster {

// Asks ever less often, until `is_done` or the deadline, and says which. It can be cancelled.
bool poll_until(Clock::time_point deadline, FunctionRef<bool()> is_done);

class PolledStore : public Store {
 public:
  std::string get(const std::string& key, Milliseconds timeout) override;

  // Of this host, and of the store's as this one reaches it.
  std::string own_address, server_address;
};

struct Endpoint {
  std::string host;
  int port = 0;
};
std::string to_string(const Endpoint& endpoint);

// An Error if nothing answers there. It speaks as much of the protocol of PyTorch's TCPStore as it needs,
// since that is what torchrun offers.
std::shared_ptr<PolledStore> connect_tcp_store(const Endpoint& server, Milliseconds timeout);
// Serves for as long as the result lives: at the host's address if that is a loopback or a numeric one, and
// else on all interfaces. Port 0 is replaced by a free one.
std::shared_ptr<void> serve_tcp_store(Endpoint& endpoint);

// A file that all ranks can reach. It may be left from an earlier job.
std::shared_ptr<PolledStore> open_file_store(const std::string& path);

std::string host_name();
// The numeric address of this host's name, or else its loopback.
std::string host_address();
bool is_loopback(std::string_view host);

}  // namespace taper::detail::cluster
