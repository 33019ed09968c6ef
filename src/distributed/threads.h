// Starts the background threads of a job.
#pragma once

#include <taper/error.h>

#include <string>
#include <system_error>
#include <thread>

#include "base/platform/threads.h"

namespace taper::detail::cluster {

// Starts a named thread with all signals blocked, so that signals go to the program's own threads.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  const platform::SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)]() mutable {
      platform::set_thread_name(name);
      body();
    });
  } catch (const std::system_error& error) {
    throw Error(std::string("cannot start a thread: ") + error.what());
  }
}

}  // namespace taper::detail::cluster
