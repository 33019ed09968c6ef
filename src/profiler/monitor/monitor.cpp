#include "profiler/monitor/monitor.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <thread>
#include <utility>

#include "base/file.h"
#include "profiler/monitor/chart.h"
#include "profiler/monitor/gpus.h"
#include "profiler/monitor/processes.h"

namespace taper::monitor {
namespace {

using namespace detail;

// The signals that wait for the main loop. Those that stop a process, or report its own faults, keep their
// action.
sigset_t awaited_signals() {
  sigset_t set;
  sigfillset(&set);
  for (const int number : {SIGTSTP, SIGTTIN, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS})
    sigdelset(&set, number);
  return set;
}

// The terminal's signals reach the command by themselves, but for a hang-up, which only a session's leader
// gets. Those that this process caused, as by writing to a closed pipe, are not the command's.
bool must_pass_on(const siginfo_t& signal) {
  if (signal.si_signo == SIGCHLD) return false;
  if (signal.si_code == SI_KERNEL) return signal.si_signo == SIGHUP && getsid(0) == getpid();
  return signal.si_pid != getpid();
}

// The command starts with the signals as this process found them.
pid_t launch(const std::vector<std::string>& command, const sigset_t& mask,
             const struct sigaction& on_child) {
  std::vector<char*> words;
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  std::array<int, 2> report{};
  check(pipe2(report.data(), O_CLOEXEC) == 0, "cannot make a pipe: {}", std::strerror(errno));
  const pid_t pid = fork();
  if (pid == 0) {
    sigaction(SIGCHLD, &on_child, nullptr);
    sigprocmask(SIG_SETMASK, &mask, nullptr);
    execvp(words[0], words.data());
    const int cause = errno;
    _exit(write(report[1], &cause, sizeof cause) < 0 ? 126 : 127);
  }
  int cause = errno;
  close(report[1]);
  const bool has_failed = pid < 0 || read(report[0], &cause, sizeof cause) > 0;
  close(report[0]);
  check(!has_failed, "{}: cannot run the command: {}", command[0], std::strerror(cause));
  return pid;
}

// Each line is one write, so that whatever is killed, the log has whole lines.
class LogFile {
 public:
  explicit LogFile(const std::string& path) : path_(path.empty() ? "standard error" : path) {
    if (path.empty()) return;
    file_ = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    check(file_ >= 0, "{}: cannot write the log: {}", path, std::strerror(errno));
  }
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;
  ~LogFile() {
    if (file_ != STDERR_FILENO) close(file_);
  }

  // An older log stays until the command has started. A name such as /dev/stdout may lead to a file that
  // others write.
  void start() {
    struct stat facts{};
    if (file_ != STDERR_FILENO && !path_.starts_with("/dev/") && fstat(file_, &facts) == 0 &&
        S_ISREG(facts.st_mode))
      note(ftruncate(file_, 0) == 0);
  }
  void add(const std::string& line) {
    errno = ENOSPC;  // What a short write means.
    note(write(file_, line.data(), line.size()) == std::ssize(line));
  }

 private:
  // The command matters more than its log, and goes on.
  void note(bool is_written) {
    if (!is_written && !std::exchange(has_failed_, true))
      std::fprintf(stderr, "warning: %s: cannot write the log: %s\n", path_.c_str(), std::strerror(errno));
  }

  std::string path_;
  int file_ = STDERR_FILENO;
  bool has_failed_ = false;
};

class Sampler {
 public:
  explicit Sampler(double interval) : interval_(interval) {}

  ProcessTree& tree() { return tree_; }
  double elapsed() const { return seconds_now() - start_; }
  void start() { start_ = seconds_now(); }

  // A window of one sample.
  Window take() {
    const Usage usage = tree_.sample();
    const double now = elapsed(), seconds = now - std::exchange(before_, now);
    const double today =
        std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
    Window window{today, now, seconds, 1};
    // Counters move in steps, which over a short last sample would make a false peak.
    const auto rate = [&](const char* name, Counter counter, double scale) {
      const double spent = usage.spent[counter] * scale;
      window.figures.push_back({name, spent / seconds, spent / std::max(seconds, interval_), seconds});
    };
    rate("cpu_percent", cpu_seconds, 100);
    // Once the command has ended, what it held at the sample before says more than nothing does.
    if (usage.processes > 0) held_ = usage;
    const auto level = [&](std::string name, double value) {
      window.figures.push_back({std::move(name), value, value, seconds});
    };
    level("rss_bytes", held_.rss_bytes);
    level("pss_bytes", held_.pss_bytes);
    rate("read_bytes_per_second", read_bytes, 1);
    rate("write_bytes_per_second", write_bytes, 1);
    rate("disk_read_bytes_per_second", disk_read_bytes, 1);
    rate("disk_write_bytes_per_second", disk_write_bytes, 1);
    level("processes", held_.processes);
    level("threads", held_.threads);
    for (size_t i = 0; i < gpus_.size(); ++i) {
      const GpuLoad load = gpus_[i]();
      if (load.percent) level(format("gpu{}_percent", i), *load.percent);
      if (load.memory_bytes) level(format("gpu{}_memory_bytes", i), *load.memory_bytes);
    }
    return window;
  }

 private:
  ProcessTree tree_;
  std::vector<std::function<GpuLoad()>> gpus_ = find_gpus();
  double interval_, start_ = 0, before_ = 0;
  Usage held_;
};

// Waits for a signal, for so long at most, and deals with it. It returns the command's status once that has
// ended.
std::optional<int> wait_for(pid_t command, double seconds, ProcessTree& tree) {
  const sigset_t awaited = awaited_signals();
  const timespec limit{static_cast<time_t>(seconds), static_cast<long>(std::fmod(seconds, 1) * 1e9)};
  siginfo_t signal{};
  if (sigtimedwait(&awaited, &signal, &limit) < 0) return std::nullopt;
  if (must_pass_on(signal)) kill(command, signal.si_signo);
  return signal.si_signo == SIGCHLD ? tree.reap(command) : std::nullopt;
}

std::string last_members(int status) {
  rusage own{};
  getrusage(RUSAGE_SELF, &own);
  return format(R"(, "{}": {}, "monitor_cpu_seconds": {})", WIFSIGNALED(status) ? "signal" : "exit_status",
                WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status),
                show_fixed(cpu_seconds_in(own), 4));
}

int end_like(int status) {
  if (!WIFSIGNALED(status)) return WEXITSTATUS(status);
  const int number = WTERMSIG(status);
  const rlimit no_core{0, 0};
  sigset_t one;
  sigemptyset(&one);
  sigaddset(&one, number);
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(number, SIG_DFL);
  sigprocmask(SIG_UNBLOCK, &one, nullptr);
  std::raise(number);
  return 128 + number;  // The first process of a container cannot kill itself.
}

}  // namespace

int run(const Options& options) {
  check_apart(options.chart, options.log);
  for (const std::string& word : options.command) {
    // The command may be told to read its own log, which is an input only if it is there already.
    if (std::error_code error; !std::filesystem::exists(word, error)) continue;
    check_apart(options.log, word);
    check_apart(options.chart, word);
  }
  if (!options.chart.empty()) about(options.chart, [&] { AtomicFile(options.chart).path(); });
  LogFile log(options.log);
  // Before a vendor's library starts threads, which would take the signals.
  const sigset_t awaited = awaited_signals();
  sigset_t mask;
  struct sigaction by_default{}, on_child{};
  sigprocmask(SIG_BLOCK, &awaited, &mask);
  sigaction(SIGCHLD, &by_default, &on_child);
  const double interval = std::min(options.interval, options.window);
  Sampler sampler(interval);
  sampler.start();
  const pid_t command = launch(options.command, mask, on_child);
  log.start();

  Chart chart;
  Window window;
  std::optional<int> status;
  for (double sample_at = interval, line_at = options.window, sampled_at = 0; !status;) {
    if (const double left = sample_at - sampler.elapsed(); left > 0) {
      status = wait_for(command, left, sampler.tree());
      if (!status) continue;
    } else {
      status = wait_for(command, 0, sampler.tree());  // So that slow samples hold no signal off.
    }
    // A last line of a millisecond would have a false mean, too.
    if (status && window.samples == 0 && sampled_at > 0)
      std::this_thread::sleep_for(
          std::chrono::duration<double>(sampled_at + std::min(interval, 0.05) - sampler.elapsed()));
    window.merge(sampler.take());
    sampled_at = window.elapsed;
    // After a pause, the times that were missed are skipped.
    sample_at = (std::floor(window.elapsed / interval + 0.25) + 1) * interval;
    if (!status && window.elapsed < line_at - interval / 2) continue;
    line_at = (std::floor((window.elapsed + interval / 2) / options.window) + 1) * options.window;
    log.add("{" + window.json_members() + (status ? last_members(*status) : "") + "}\n");
    chart.add(std::exchange(window, {}));
  }
  try {
    if (!options.chart.empty()) {
      AtomicFile file(options.chart);
      file.write(chart.svg(join(options.command, " ")));
      file.commit();
    }
  } catch (const Error& error) {
    std::fprintf(stderr, "warning: %s: %s\n", options.chart.c_str(), error.what());
  }
  return end_like(*status);
}

}  // namespace taper::monitor
