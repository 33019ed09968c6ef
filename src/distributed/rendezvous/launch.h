// The rendezvous: reads the launcher's environment variables, and brings the ranks together at a store.
#pragma once

#include "distributed/transport.h"

namespace taper::detail::cluster {

// The result of the rendezvous.
struct Launch {
  Transport* transport = nullptr;
  std::string backend_name;
  int rank = 0;
  int size = 1;
  // The rendezvous sets the remaining members only if the transport has no launcher of its own.
  std::string job;               // The job's name.
  std::shared_ptr<void> server;  // Keeps the store's server running, if this rank has it.
  std::shared_ptr<Store> store;
  std::string address;  // This host's address, as the other hosts reach it.
};

// Waits for all ranks, and raises an Error that names those that did not join within the timeout. See
// open_transport() for `at_exit`.
Launch launch(const distributed::InitOptions& options, void (*at_exit)());

// Returns a name such as "20261230-014502-7f3a9c". Later names sort after earlier ones.
std::string new_job_name();

// Formats a duration as a number of seconds, without the unit.
inline std::string in_seconds(Milliseconds time) {
  return show_digits(static_cast<double>(time.count()) / 1e3, 9);
}

// Returns an environment variable, or an empty string if it is not set.
std::string env_string(const char* name);
// Returns an environment variable that must be a non-negative integer, or nothing if it is not set.
std::optional<int> env_number(const char* name);

}  // namespace taper::detail::cluster
