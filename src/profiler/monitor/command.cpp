#include "profiler/monitor/command.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>

#include "base/check.h"

namespace taper::monitor {
namespace {

// All signals but those that stop a process or report its own faults, which keep their usual action.
sigset_t awaited_signals() {
  sigset_t set;
  sigfillset(&set);
  for (const int number : {SIGTSTP, SIGTTIN, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS})
    sigdelset(&set, number);
  return set;
}

bool must_forward(const siginfo_t& signal) {
  if (signal.si_signo == SIGCHLD) return false;
  // The terminal sends its signals to the command too, except for a hang-up, which only a session's leader
  // gets.
  if (signal.si_code == SI_KERNEL) return signal.si_signo == SIGHUP && getsid(0) == getpid();
  // A signal that this process caused, as by writing to a closed pipe, is not meant for the command.
  return signal.si_pid != getpid();
}

}  // namespace

MonitoredCommand::MonitoredCommand() {
  const sigset_t awaited = awaited_signals();
  sigprocmask(SIG_BLOCK, &awaited, &original_mask_);
  // If SIGCHLD were left ignored, the kernel would discard the command's status.
  const struct sigaction default_action{};
  sigaction(SIGCHLD, &default_action, &original_sigchld_);
}

void MonitoredCommand::launch(const std::vector<std::string>& words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  // If exec fails, the child writes its errno to this pipe. If exec succeeds, it closes the pipe.
  std::array<int, 2> error_pipe{};
  const bool has_pipe = pipe2(error_pipe.data(), O_CLOEXEC) == 0;
  detail::check(has_pipe, "cannot make a pipe: {}", std::strerror(errno));
  pid_ = fork();
  if (pid_ == 0) {
    sigaction(SIGCHLD, &original_sigchld_, nullptr);
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
    execvp(arguments[0], arguments.data());
    const int error = errno;
    _exit(write(error_pipe[1], &error, sizeof error) < 0 ? 126 : 127);
  }
  int error = errno;
  close(error_pipe[1]);
  const bool has_failed = pid_ < 0 || read(error_pipe[0], &error, sizeof error) > 0;
  close(error_pipe[0]);
  detail::check(!has_failed, "{}: cannot run the command: {}", words[0], std::strerror(error));
}

std::optional<int> MonitoredCommand::wait(double seconds, ProcessTree& tree) const {
  const sigset_t awaited = awaited_signals();
  const timespec timeout{static_cast<time_t>(seconds), static_cast<long>(std::fmod(seconds, 1) * 1e9)};
  siginfo_t signal{};
  if (sigtimedwait(&awaited, &signal, &timeout) < 0) return std::nullopt;
  if (must_forward(signal)) kill(pid_, signal.si_signo);
  if (signal.si_signo != SIGCHLD) return std::nullopt;
  return tree.reap_children(pid_);
}

int end_like_command(int status) {
  if (!WIFSIGNALED(status)) return WEXITSTATUS(status);
  const int number = WTERMSIG(status);
  // A core dump of the monitor would be of no use, and might replace the command's.
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(number, SIG_DFL);
  sigset_t only_this;
  sigemptyset(&only_this);
  sigaddset(&only_this, number);
  sigprocmask(SIG_UNBLOCK, &only_this, nullptr);
  std::raise(number);
  // The first process of a container cannot kill itself. It returns the status that a shell would report.
  return 128 + number;
}

}  // namespace taper::monitor
