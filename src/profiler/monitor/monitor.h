// `taper monitor` runs a command, and logs the resources that the command's whole process tree uses. The
// monitor takes over its process's signals and children, so it is linked into the command and not into the
// library. It needs Linux.
#pragma once

#include <string>
#include <vector>

namespace taper::monitor {

struct Options {
  std::vector<std::string> command;
  double interval = 0.5;  // The seconds between two samples.
  double window = 5;      // The seconds that one line of the log covers.
  std::string log;        // If this is empty, the log goes to standard error.
  std::string chart;      // If this is empty, no chart is drawn.
};

// Returns the command's exit status. If a signal killed the command, the same signal kills this process.
int run(const Options& options);

}  // namespace taper::monitor
