// The running process on POSIX systems. The executable's path and the unit of peak memory are Linux's.
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "base/platform/process.h"

namespace taper::detail::platform {

int64_t process_id() { return getpid(); }

std::string executable_path() { return "/proc/self/exe"; }

int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return int64_t{usage.ru_maxrss} * 1024;
}

bool add_fork_handlers(const ForkHandlers& handlers) {
  return pthread_atfork(handlers.before, handlers.in_parent, handlers.in_child) == 0;
}

bool is_stderr_terminal() { return isatty(STDERR_FILENO) != 0; }

void exit_on_closed_pipe() { std::signal(SIGPIPE, SIG_DFL); }

}  // namespace taper::detail::platform
