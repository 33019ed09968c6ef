// `taper profile`.
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/report.h"
#include "profiler/exports.h"
#include "profiler/repeated_runs.h"
#include "runtime/benchmark.h"
#include "runtime/files/input_files.h"

namespace taper::cli {
namespace {

namespace profiling = detail::profiling;

profiler::Profile profile_model(const Options& options, const std::string& path) {
  const Program program = options.loader(path, options.load);
  const detail::Values inputs = detail::read_input_files(program, options.inputs);
  ProgressLine progress;
  return profiling::profile_runs([&] { detail::run_and_wait(program, inputs); }, options.runs,
                                 options.seconds, [&](double done) { progress.show_fraction(done); });
}

// An output that the user may not have asked for. It is opened before the work begins, so that a path that
// cannot be written is refused at once.
class OptionalOutput {
 public:
  explicit OptionalOutput(const std::string& path) {
    if (!path.empty()) detail::with_error_context(path, [&] { file_.emplace(path); });
  }

  void write(detail::FunctionRef<void(detail::AtomicFile&)> body) {
    if (file_) detail::with_error_context(file_->path(), [&] { body(*file_); });
  }

 private:
  std::optional<detail::AtomicFile> file_;
};

// `Result` is a Summary or a Comparison.
template <class Result>
void print_profile(const Result& result, const Options& options) {
  if (options.json) return print_json(profiling::to_json(result).text());
  std::string text = profiling::to_text(result, options.rows);
  if (text.ends_with('\n')) text.pop_back();
  print_line(stdout, text);
}

}  // namespace

int profile(const Options& options) {
  const bool compares = !options.baseline.empty();
  std::optional<profiling::Summary> summary = profiling::read_saved_profile(options.path);
  detail::check(!summary || (compares && options.trace.empty()),
                "{}: this is a saved profile, which can only be compared. Give a model{}", options.path,
                options.trace.empty() ? ", or --compare" : "");
  std::optional<profiling::Summary> baseline;
  if (compares) baseline = profiling::read_saved_profile(options.baseline);
  OptionalOutput trace(options.trace);
  OptionalOutput page(options.html);

  // Whichever of the two is not a saved profile is a model, and is profiled now.
  if (compares && !baseline) {
    const profiler::Profile recorded = profile_model(options, options.baseline);
    baseline = profiling::summarize(*recorded.session_().results(), options.baseline);
  }
  auto timeline = std::make_shared<const profiling::Timeline>();
  if (!summary) {
    const profiler::Profile recorded = profile_model(options, options.path);
    timeline = recorded.session_().results();
    summary = profiling::summarize(*timeline, options.path);
    trace.write(
        [&](detail::AtomicFile& file) { profiling::write_trace(recorded.session_(), *summary, file); });
  }

  std::optional<profiling::Comparison> comparison;
  if (baseline) comparison = profiling::compare(*baseline, *summary);
  page.write([&](detail::AtomicFile& file) {
    profiling::write_page(*timeline, *summary, comparison ? &*comparison : nullptr, file);
  });
  if (comparison) {
    print_profile(*comparison, options);
  } else {
    print_profile(*summary, options);
  }
  return 0;
}

}  // namespace taper::cli
