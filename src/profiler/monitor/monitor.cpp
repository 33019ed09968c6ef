#include "profiler/monitor/monitor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <thread>
#include <utility>

#include "base/file.h"
#include "base/platform/file_descriptor_posix.h"
#include "profiler/monitor/chart.h"
#include "profiler/monitor/command.h"
#include "profiler/monitor/gpus.h"
#include "profiler/monitor/processes.h"

namespace taper::monitor {
namespace {

using namespace detail;

// Each line is written with one system call, so the log holds whole lines whichever process is killed.
class LogFile {
 public:
  // An empty path means standard error.
  explicit LogFile(const std::string& path) : name_(path.empty() ? "standard error" : path) {
    if (path.empty()) return;
    file_ = platform::FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    check(file_.is_open(), "{}: cannot write the log: {}", path, std::strerror(errno));
  }

  // This is separate from opening, so that an older log survives a command that cannot start.
  void erase_old_log() {
    // A name such as /dev/stdout may lead to a file that other processes write too.
    if (!file_.is_open() || name_.starts_with("/dev/")) return;
    struct stat info{};
    if (fstat(file_.get(), &info) == 0 && S_ISREG(info.st_mode) && ftruncate(file_.get(), 0) != 0)
      warn_once();
  }

  void write_line(const std::string& text) {
    const std::string line = text + "\n";
    errno = ENOSPC;  // A short write sets no error, and means that the disk is full.
    const int descriptor = file_.is_open() ? file_.get() : STDERR_FILENO;
    if (write(descriptor, line.data(), line.size()) != std::ssize(line)) warn_once();
  }

 private:
  // The command matters more than its log, so a failure to write does not stop it.
  void warn_once() {
    if (has_warned_) return;
    has_warned_ = true;
    std::fprintf(stderr, "warning: %s: cannot write the log: %s\n", name_.c_str(), std::strerror(errno));
  }

  std::string name_;
  platform::FileDescriptor file_;
  bool has_warned_ = false;
};

// Turns the usage of the process tree and of the GPUs into the metrics of the log.
class Sampler {
 public:
  explicit Sampler(double interval) : interval_(interval) {}

  ProcessTree& tree() { return tree_; }
  // The seconds since this object was made.
  double elapsed() const { return steady_seconds() - start_; }

  // Returns a window that covers the time since the previous sample.
  Window sample() {
    const Usage usage = tree_.sample();
    Window window;
    window.time = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
    window.elapsed = elapsed();
    window.seconds = window.elapsed - previous_elapsed_;
    window.samples = 1;
    previous_elapsed_ = window.elapsed;

    const auto add_rate = [&](const char* name, double amount) {
      // Counters move in steps, and a step in a short last sample would make a false peak.
      const double peak = amount / std::max(window.seconds, interval_);
      window.metrics.push_back({name, amount / window.seconds, peak, window.seconds});
    };
    const auto add_level = [&](std::string name, double value) {
      window.metrics.push_back({std::move(name), value, value, window.seconds});
    };
    // Once the command has ended, its levels at the previous sample say more than zeros would.
    if (usage.processes > 0) last_alive_ = usage;
    add_rate("cpu_percent", usage.spent[cpu_seconds] * 100);
    add_level("rss_bytes", last_alive_.rss_bytes);
    add_level("pss_bytes", last_alive_.pss_bytes);
    add_rate("read_bytes_per_second", usage.spent[read_bytes]);
    add_rate("write_bytes_per_second", usage.spent[write_bytes]);
    add_rate("disk_read_bytes_per_second", usage.spent[disk_read_bytes]);
    add_rate("disk_write_bytes_per_second", usage.spent[disk_write_bytes]);
    add_level("processes", last_alive_.processes);
    add_level("threads", last_alive_.threads);
    for (size_t i = 0; i < gpus_.size(); ++i) {
      const GpuLoad load = gpus_[i]();
      if (load.percent) add_level(format("gpu{}_percent", i), *load.percent);
      if (load.memory_bytes) add_level(format("gpu{}_memory_bytes", i), *load.memory_bytes);
    }
    return window;
  }

 private:
  ProcessTree tree_;
  std::vector<GpuReader> gpus_ = find_gpus();
  double interval_;
  double start_ = steady_seconds();  // This comes after `gpus_`, because finding those can take seconds.
  double previous_elapsed_ = 0;
  Usage last_alive_;
};

// The last line of the log also has the command's status.
std::string log_line(const Window& window, std::optional<int> status) {
  JsonObject json = window.to_json();
  if (!status) return json.text();
  if (WIFSIGNALED(*status)) {
    json.add("signal", WTERMSIG(*status));
  } else {
    json.add("exit_status", WEXITSTATUS(*status));
  }
  return json.encoded("monitor_cpu_seconds", json_fixed(own_cpu_seconds(), 4)).text();
}

// Refuses bad outputs before the command starts.
void check_outputs(const Options& options) {
  check_does_not_replace(options.chart, options.log);
  for (const std::string& word : options.command) {
    // The command may be told to read its own log. So a word counts as an input only if that file exists
    // already.
    std::error_code ignored;
    if (!std::filesystem::exists(word, ignored)) continue;
    check_does_not_replace(options.log, word);
    check_does_not_replace(options.chart, word);
  }
  if (!options.chart.empty())
    with_error_context(options.chart, [&] { const AtomicFile never_committed(options.chart); });
}

// The first multiple of `period` after `time`. After a pause, this skips the multiples that were missed.
double next_multiple(double time, double period) { return (std::floor(time / period) + 1) * period; }

}  // namespace

int run(const Options& options) {
  // A last line that covered only a millisecond would have a false mean.
  constexpr double kMinLastSampleSeconds = 0.05;
  check_outputs(options);
  LogFile log(options.log);
  MonitoredCommand command;
  const double interval = std::min(options.interval, options.window);
  Sampler sampler(interval);
  command.launch(options.command);
  log.erase_old_log();

  Chart chart;
  Window window;
  std::optional<int> status;
  double previous_sample_time = 0;
  double next_sample_time = interval;
  double next_line_time = options.window;
  while (!status) {
    // Signals are taken even if a sample is overdue, so that slow samples cannot hold a signal off.
    const double seconds_left = next_sample_time - sampler.elapsed();
    status = command.wait(std::max(seconds_left, 0.0), sampler.tree());
    if (!status && seconds_left > 0) continue;
    if (status && window.samples == 0 && previous_sample_time > 0) {
      const double earliest = previous_sample_time + std::min(interval, kMinLastSampleSeconds);
      std::this_thread::sleep_for(std::chrono::duration<double>(earliest - sampler.elapsed()));
    }
    window.merge(sampler.sample());
    previous_sample_time = window.elapsed;
    // A sample that came late does not get another one right behind it.
    next_sample_time = next_multiple(window.elapsed + interval / 4, interval);

    // A line ends with the sample that is nearest to the line's time.
    const double rounded_time = window.elapsed + interval / 2;
    if (!status && rounded_time < next_line_time) continue;
    next_line_time = next_multiple(rounded_time, options.window);
    log.write_line(log_line(window, status));
    chart.add(window);
    window = Window();
  }

  // The command's status matters more than the chart.
  try {
    if (!options.chart.empty()) write_file_atomically(options.chart, chart.svg(join(options.command, " ")));
  } catch (const Error& error) {
    std::fprintf(stderr, "warning: %s\n", error.what());
  }
  return end_like_command(*status);
}

}  // namespace taper::monitor
