// Running the monitored command as if no monitor stood between it and the user. The command gets the signals
// that are sent to the monitor, and the monitor ends in the way in which the command ended.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "profiler/monitor/processes.h"

namespace taper::monitor {

class MonitoredCommand {
 public:
  // Blocks this process's signals, which then wait until wait() takes them. Call this before any library
  // starts threads, since those threads would otherwise receive the signals.
  MonitoredCommand();

  // The command starts with the signal settings that this process started with.
  void launch(const std::vector<std::string>& words);
  // Waits for one signal, for `seconds` at most, and deals with that signal. Once the command has ended, this
  // returns its status in the form of waitpid().
  std::optional<int> wait(double seconds, ProcessTree& tree) const;

 private:
  sigset_t original_mask_{};
  struct sigaction original_sigchld_{};
  pid_t pid_ = 0;
};

// If `status` says that the command was killed by a signal, kills this process with the same signal.
// Otherwise returns the command's exit status.
int end_like_command(int status);

}  // namespace taper::monitor
