// The terminal and its signals on POSIX systems.
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/platform/console.h"

namespace taper::detail::platform {
namespace {

// A signal handler can reach only a global.
std::atomic<int> stop_signal_count{0};

void count_stop_signal(int /*number*/) { ++stop_signal_count; }

}  // namespace

bool is_stdin_terminal() { return isatty(STDIN_FILENO) != 0; }

StopSignals::StopSignals(Which which) : which_(which) {
  stop_signal_count = 0;
  earlier_interrupt_ = std::signal(SIGINT, count_stop_signal);
  if (which_ == Which::all) earlier_terminate_ = std::signal(SIGTERM, count_stop_signal);
}

StopSignals::~StopSignals() {
  std::signal(SIGINT, earlier_interrupt_);
  if (which_ == Which::all) std::signal(SIGTERM, earlier_terminate_);
}

int StopSignals::count() const { return stop_signal_count; }

}  // namespace taper::detail::platform
