// `taper run` and `taper bench`.
#include <sys/resource.h>
#include <taper/ops.h>
#include <taper/program.h>
#include <unistd.h>

#include <chrono>
#include <cmath>

#include <taper/flops.h>

#include "base/machine.h"
#include "cli/inputs.h"
#include "cli/report.h"
#include "formats/containers/json.h"
#include "formats/tensors/tensor_files.h"
#include "runtime/instance.h"

namespace taper::cli {
namespace {

using namespace detail;
using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// JSON has no NaN or infinity, so those are strings.
std::string json_values(const Tensor& t) {
  if (is_complex(t.dtype())) return json_values(view_as_real(t));
  if (t.dim() == 0) {
    const Scalar value = t.item();
    if (value.is_bool()) return value.to<bool>() ? "true" : "false";
    const auto real = value.to<double>();
    return std::isfinite(real) ? to_string(value)
           : std::isnan(real)  ? R"("NaN")"
           : real > 0          ? R"("Infinity")"
                               : R"("-Infinity")";
  }
  std::vector<std::string> items;
  for (const Tensor& row : t.unbind(0)) items.push_back(json_values(row));
  return json_list(items);
}

}  // namespace

int run(const Options& options) {
  if (!options.output.empty()) about(options.output, [&] { check_tensor_file_name(options.output); });
  const Program program = open_program(options);
  const Values results = program.instance_().run(read_inputs(program, options.inputs));
  TensorDict outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    const Value& result = results[i];
    if (result.is<Tensor>() || result.is<Scalar>())
      outputs[program.output_names()[i]] =
          result.is<Scalar>() ? wrap(result.get<Scalar>()) : result.get<Tensor>();
  }
  const bool saved = !options.output.empty();
  if (saved) save_tensors(outputs, options.output);
  std::vector<std::string> entries;
  for (const auto& [name, t] : outputs) {
    if (!options.json) {
      print_line(stdout,
                 saved ? format("{}: {} {}", name, t.dtype(), t.shape()) : format("{}:\n{}", name, t));
      continue;
    }
    Report entry;
    entry.add("name", name).add("dtype", to_string(t.dtype())).add("shape", to_string(t.shape()), {});
    if (!saved) entry.add("values", json_values(t.cpu()), {});
    entries.push_back(entry.json());
  }
  Report().add("outputs", json_list(entries), {}).print(options.json);
  return 0;
}

int bench(const Options& options) {
  constexpr size_t kMaxRuns = 1'000'000;
  Clock::time_point start = Clock::now();
  const Program program = open_program(options);
  const double load_time = milliseconds_since(start);
  const Values inputs = read_inputs(program, options.inputs);
  const auto timed_run = [&] {
    const Clock::time_point before = Clock::now();
    run_to_the_end(program, inputs);
    return milliseconds_since(before);
  };
  const double first = timed_run();
  const bool show_progress = isatty(STDERR_FILENO) != 0;
  std::vector<double> times;
  start = Clock::now();
  for (int shown = -1, percent = 0; percent < 100;) {
    times.push_back(timed_run());
    const auto done = static_cast<double>(times.size());
    percent = static_cast<int>(
        100 * (options.runs > 0
                   ? done / options.runs
                   : std::max(milliseconds_since(start) / 1000 / options.seconds, done / kMaxRuns)));
    if (show_progress && std::exchange(shown, percent) != percent)
      std::fprintf(stderr, percent < 100 ? "\r%3d%%" : "\r    \r", percent);
  }
  std::ranges::sort(times);
  const auto percentile = [&](size_t p) { return times[(times.size() - 1) * p / 100]; };
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const double flops = count_flops(timed_run);

  Report report;
  if (const std::string device = to_string(program.device()); device != "cpu") report.add("device", device);
  report.add("instruction_set", to_string(active_isa())).add("threads", get_num_threads());
  report.add("load_ms", load_time, "ms")
      .add("first_run_ms", first, "ms")
      .add("runs", static_cast<double>(times.size()));
  report.add("min_ms", times[0], "ms")
      .add("p50_ms", percentile(50), "ms")
      .add("p90_ms", percentile(90), "ms")
      .add("p99_ms", percentile(99), "ms");
  report.add("flops_per_second", flops / percentile(50) * 1e3, "GFLOP/s", 1e-9);
  report.add("peak_memory_bytes", static_cast<double>(usage.ru_maxrss) * 1024, "MB", 1e-6)
      .print(options.json);
  return 0;
}

}  // namespace taper::cli
