// `taper run` and `taper bench`.
#include <taper/flops.h>
#include <taper/ops.h>
#include <taper/program.h>

#include <optional>

#include "base/machine.h"
#include "base/platform/process.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/report.h"
#include "formats/tensors/tensor_files.h"
#include "runtime/benchmark.h"
#include "runtime/files/input_files.h"
#include "runtime/session.h"

namespace taper::cli {
namespace {

using namespace detail;

// The elements as nested arrays. A complex number is an array of two.
std::string elements_json(const Tensor& tensor) {
  if (is_complex(tensor.dtype())) return elements_json(view_as_real(tensor));
  if (tensor.dim() > 0) return json_array(tensor.unbind(0), elements_json);
  const Scalar value = tensor.item();
  if (value.is_bool()) return json_boolean(value.to<bool>());
  return is_integral(tensor.dtype()) ? to_string(value) : json_real(value.to<double>());
}

// A number becomes a tensor with no dimensions. Results that are neither numbers nor tensors are left out.
TensorDict named_outputs(const Program& program, const Values& results) {
  const std::vector<std::string>& names = program.output_names();
  TensorDict outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].is<Tensor>()) outputs[names[i]] = results[i].get<Tensor>();
    if (results[i].is<Scalar>()) outputs[names[i]] = wrap(results[i].get<Scalar>());
  }
  return outputs;
}

std::string outputs_json(const TensorDict& outputs, bool with_values) {
  std::vector<std::string> entries;
  for (const auto& [name, tensor] : outputs) {
    JsonObject entry;
    entry.add("name", name)
        .add("dtype", to_string(tensor.dtype()))
        .encoded("shape", json_integers(tensor.shape()));
    if (with_values) entry.encoded("values", elements_json(tensor.cpu()));
    entries.push_back(entry.text());
  }
  return JsonObject().encoded("outputs", json_list(entries)).text();
}

}  // namespace

int run(const Options& options) {
  const bool saves = !options.output.empty();
  if (saves) with_error_context(options.output, [&] { check_tensor_file_name(options.output); });
  const Program program = options.open_program();
  const Values results = program.session_().run(read_input_files(program, options.inputs));
  const TensorDict outputs = named_outputs(program, results);
  if (saves) save_tensors(outputs, options.output);
  if (options.json) {
    print_json(outputs_json(outputs, /*with_values=*/!saves));
    return 0;
  }
  for (const auto& [name, tensor] : outputs) {
    print_line(stdout, saves ? format("{}: {} {}", name, tensor.dtype(), tensor.shape())
                             : format("{}:\n{}", name, tensor));
  }
  return 0;
}

int bench(const Options& options) {
  std::optional<Program> loaded;
  const double load_time = time_in_milliseconds([&] { loaded = options.open_program(); });
  const Program& program = loaded.value();
  const Values inputs = read_input_files(program, options.inputs);
  const auto run_once = [&] { run_and_wait(program, inputs); };
  const double first_time = time_in_milliseconds(run_once);
  ProgressLine progress;
  const RunTimes times = time_runs(program, inputs, options.runs, options.seconds,
                                   [&](double done) { progress.show_fraction(done); });
  progress.clear();
  // Counting runs the program without its plan, which takes more memory. So the peak is read first.
  const auto peak_bytes = static_cast<double>(platform::peak_resident_bytes());
  const double flops = count_flops(run_once);

  Report report;
  const std::string device = to_string(program.device());
  if (device != "cpu") report.add("device", device);
  report.add("instruction_set", to_string(active_isa()))
      .add("threads", get_num_threads())
      .add("load_ms", load_time, "ms")
      .add("first_run_ms", first_time, "ms")
      .add("runs", static_cast<double>(times.size()))
      .add("min_ms", times.percentile(0), "ms")
      .add("p50_ms", times.percentile(50), "ms")
      .add("p90_ms", times.percentile(90), "ms")
      .add("p99_ms", times.percentile(99), "ms")
      .add("flops_per_second", flops / times.percentile(50) * 1e3, "GFLOP/s", 1e-9)
      .add("peak_memory_bytes", peak_bytes, "MB", 1e-6)
      .print(options.json);
  return 0;
}

}  // namespace taper::cli
