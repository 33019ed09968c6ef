// From a launcher's variables to ranks that have found each other.
#pragma once

#include "distributed/backend.h"

namespace taper::detail::cluster {

struct Launch {
  Backend* backend = nullptr;
  std::string backend_name;
  int rank = 0, size = 1;
  // Where the back end has no launcher of its own:
  std::string job;
  std::shared_ptr<void> server;
  std::shared_ptr<Store> store;
  std::string address;
};

// An Error names the ranks that have not come within the time-out. See open_backend() for `at_exit`.
Launch launch(const distributed::InitOptions& options, void (*at_exit)());

// Such as "20261230-014502-7f3a9c", so that later ones sort after.
std::string new_job_name();

inline std::string in_seconds(Milliseconds time) {
  return show_digits(static_cast<double>(time.count()) / 1e3, 9);
}

// Empty if it is not set.
std::string variable(const char* name);
// Nothing if it is not set.
std::optional<int> number_variable(const char* name);

}  // namespace taper::detail::cluster
