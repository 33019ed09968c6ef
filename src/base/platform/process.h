// The running process: its identity, its forks and its terminal.
#pragma once

#include <cstdint>
#include <string>

namespace taper::detail::platform {

int64_t process_id();

// A path that leads to the file that this process was started from.
std::string executable_path();

// The most physical memory that this process has held at any one time, or 0 if that is unknown.
int64_t peak_resident_bytes();

// Functions to call around each fork(). The child has only the thread that forked.
struct ForkHandlers {
  void (*before)() = nullptr;
  void (*in_parent)() = nullptr;
  void (*in_child)() = nullptr;
};

// The handlers stay for the life of the process. Returns false if memory runs out.
bool add_fork_handlers(const ForkHandlers& handlers);

// Whether standard error goes to a terminal, where a person may be watching.
bool is_stderr_terminal();

// Makes a write to a closed pipe end the process without a message. That is the system's default, but a
// parent such as Python may have turned it off. A library must not call this, as the setting belongs to its
// host.
void exit_on_closed_pipe();

}  // namespace taper::detail::platform
