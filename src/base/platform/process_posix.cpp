// The running process on POSIX systems. The executable's path and the peak memory are Linux's.
#include <pthread.h>
#include <unistd.h>

#include <csignal>

#include "base/platform/kernel_files_linux.h"
#include "base/platform/process.h"

namespace taper::detail::platform {

int64_t process_id() { return getpid(); }

std::string executable_path() { return "/proc/self/exe"; }

// getrusage() would not do: its peak includes what the parent process held when it started this program.
int64_t peak_resident_bytes() {
  constexpr std::string_view kLabel = "VmHWM:";
  const std::string status = read_kernel_file("/proc/self/status");
  const size_t found = status.find(kLabel);
  if (found == std::string::npos) return 0;
  return leading_number(std::string_view(status).substr(found + kLabel.size())) * 1024;
}

bool add_fork_handlers(const ForkHandlers& handlers) {
  return pthread_atfork(handlers.before, handlers.in_parent, handlers.in_child) == 0;
}

bool is_stderr_terminal() { return isatty(STDERR_FILENO) != 0; }

void exit_on_closed_pipe() { std::signal(SIGPIPE, SIG_DFL); }

}  // namespace taper::detail::platform
