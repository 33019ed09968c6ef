// `taper monitor`: runs a command, and logs what its whole process tree uses. It takes over the process's
// signals and children, so it is part of the command and not of the library.
#pragma once

#include <string>
#include <vector>

namespace taper::monitor {

struct Options {
  std::vector<std::string> command;
  double interval = 0.5, window = 5;  // In seconds.
  std::string log, chart;             // With no log, its lines go to standard error.
};

// Returns the command's exit status. If a signal killed the command, the same one kills this process.
int run(const Options& options);

void chart_log(const std::string& log, const std::string& chart);

}  // namespace taper::monitor
