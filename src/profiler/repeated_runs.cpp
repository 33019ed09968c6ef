#include "profiler/repeated_runs.h"

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "formats/containers/json.h"
#include "profiler/log.h"

namespace taper::detail::profiling {

profiler::Profile profile_runs(FunctionRef<void()> run, int runs, double seconds,
                               FunctionRef<void(double)> on_progress) {
  // This many runs give steady means, and still keep the trace small.
  constexpr double kMaxRuns = 100;
  const auto seconds_since = [](int64_t start) { return static_cast<double>(now() - start) / 1e9; };

  // A program's first run makes its plan, and the second run finds its memory already mapped.
  const int64_t warm_up_start = now();
  run();
  if (seconds_since(warm_up_start) < seconds) run();

  profiler::Profile profile = profiler::profile({.schedule = [](int64_t) { return profiler::Action::record; },
                                                 .record_shapes = true,
                                                 .profile_memory = true,
                                                 .with_flops = true});
  const int64_t start = now();
  for (int count = 1;; ++count) {
    run();
    const double done =
        runs > 0 ? 1.0 * count / runs : std::max(seconds_since(start) / seconds, count / kMaxRuns);
    if (done >= 1) break;
    on_progress(done);
    profile.step();
  }
  profile.stop();
  return profile;
}

std::optional<Summary> read_saved_profile(const std::string& path) {
  return with_error_context(path, [&]() -> std::optional<Summary> {
    const Bytes bytes = read_file(path, /*map=*/true);  // The file may be a large model.
    check(!bytes.text().starts_with("\x1F\x8B"), "a compressed trace cannot be read. Unpack it with gunzip");
    const std::string_view text = without_byte_order_mark(bytes.text());
    // A binary format may begin with a size whose first byte happens to be a brace.
    const bool is_binary = text.substr(0, 8).find('\0') != std::string_view::npos;
    if (is_binary || !starts_like_json_object(text)) return std::nullopt;
    Summary summary = read_summary(text);
    summary.title = path;
    return summary;
  });
}

}  // namespace taper::detail::profiling
