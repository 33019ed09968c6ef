// `taper profile`.
#include <unistd.h>

#include "cli/inputs.h"
#include "cli/report.h"
#include "profiler/exports.h"
#include "runtime/instance.h"

namespace taper::cli {
namespace {

using namespace detail;
using namespace detail::profiling;

// Enough for steady means, and few enough that the trace stays small.
constexpr int kMostRuns = 100;

// A saved profile is JSON, which no model is.
std::optional<Summary> read_saved(const std::string& path) {
  return about(path, [&]() -> std::optional<Summary> {
    const Bytes bytes = read_file(path, true);  // It may be a large model, which is read later.
    check(!bytes.text().starts_with("\x1F\x8B"), "a compressed trace cannot be read. Unpack it with gunzip");
    std::string_view text = bytes.text();
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
    const size_t first = text.find_first_not_of(" \t\r\n");
    if (first == std::string_view::npos || text[first] != '{' ||
        text.substr(0, 8).find('\0') != std::string_view::npos)
      return std::nullopt;
    Summary summary = read_summary(text);
    summary.title = path;
    return summary;
  });
}

profiler::Profile record(const Options& options) {
  const Program program = open_program(options);
  const Values inputs = read_inputs(program, options.inputs);
  const auto run = [&] { run_to_the_end(program, inputs); };
  // The first run plans, and the second finds its memory mapped.
  const int64_t before = now();
  run();
  const auto seconds_since = [](int64_t start) { return static_cast<double>(now() - start) / 1e9; };
  if (seconds_since(before) < options.seconds) run();

  profiler::Profile profile = profiler::profile({.schedule = [](int64_t) { return profiler::Action::record; },
                                                 .record_shapes = true,
                                                 .profile_memory = true,
                                                 .with_flops = true});
  const bool shows_progress = isatty(STDERR_FILENO) != 0;
  const int64_t start = now();
  for (int runs = 1, shown = 0;; ++runs, profile.step()) {
    run();
    const double elapsed = seconds_since(start);
    const double done = options.runs > 0 ? 1.0 * runs / options.runs
                                         : std::max(elapsed / options.seconds, 1.0 * runs / kMostRuns);
    if (done >= 1) {
      profile.stop();
      if (shown > 0) std::fputs("\r    \r", stderr);
      return profile;
    }
    if (const int percent = static_cast<int>(100 * done); shows_progress && elapsed > 0.5 && percent > shown)
      std::fprintf(stderr, "\r%3d%%", shown = percent);
  }
}

// It is opened before the work, so that a path that cannot be written is known at once.
class Destination {
 public:
  explicit Destination(const std::string& path) : path_(path) {
    if (!path.empty()) about(path, [&] { file_.emplace(path); });
  }
  void write(FunctionRef<void(AtomicFile&)> body) {
    if (file_) about(path_, [&] { body(*file_); });
  }

 private:
  std::string path_;
  std::optional<AtomicFile> file_;
};

}  // namespace

int profile(const Options& options) {
  std::optional<Summary> summary = read_saved(options.path);
  check(!summary || (!options.baseline.empty() && options.trace.empty()),
        "{}: this is a saved profile, which can only be compared. Give a model{}", options.path,
        options.trace.empty() ? ", or --compare" : "");
  std::optional<Summary> before = options.baseline.empty() ? std::nullopt : read_saved(options.baseline);
  Destination trace(options.trace), page(options.html);
  if (!options.baseline.empty() && !before) {
    Options earlier = options;
    earlier.path = options.baseline;
    before = summarize(*record(earlier).session_().results(), earlier.path);
  }
  auto timeline = std::make_shared<const Timeline>();
  if (!summary) {
    const profiler::Profile recorded = record(options);
    timeline = recorded.session_().results();
    summary = summarize(*timeline, options.path);
    trace.write([&](AtomicFile& file) { write_trace(recorded.session_(), *summary, file); });
  }
  const std::optional<Comparison> comparison =
      before ? std::optional(compare(*before, *summary)) : std::nullopt;
  page.write(
      [&](AtomicFile& file) { write_page(*timeline, *summary, comparison ? &*comparison : nullptr, file); });
  std::string text = options.json ? (comparison ? to_json(*comparison) : to_json(*summary)).text()
                     : comparison ? to_text(*comparison, options.rows)
                                  : to_text(*summary, options.rows);
  if (text.ends_with('\n')) text.pop_back();
  options.json ? void(std::puts(text.c_str())) : print_line(stdout, text);
  return 0;
}

}  // namespace taper::cli
