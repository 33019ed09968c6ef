// `taper quantize`.
#include "base/file.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/report.h"
#include "quantization/calibration_files.h"
#include "quantization/quantization.h"
#include "runtime/benchmark.h"

namespace taper::cli {
namespace {

using namespace detail;

void add_sensitive_layers(Quantization& quantization, size_t max_layers, Report& report) {
  std::vector<std::string> json;
  std::vector<std::string> text;
  for (const auto& [layer, error] : quantization.sensitivities()) {
    if (json.size() == max_layers) break;
    json.push_back(JsonObject().add("layer", layer).add("error", error).text());
    text.push_back(format("{}: {}", layer, show_digits(error, 3)));
  }
  report.add("sensitive_layers", json_list(json), text);
}

}  // namespace

int quantize(const Options& options) {
  check(extension_of(options.output) == ".taper", "{}: the name of a quantized program must end in .taper",
        options.output);
  const Program program = options.open_program();
  ProgressLine progress;
  const auto on_progress = [&](std::string_view step, size_t done, size_t total) {
    progress.show_step(step, done, total);
  };
  Quantization quantization(program, options.scheme, read_calibration_files(program, options.inputs),
                            options.quantize, on_progress);
  progress.show_step("quantizing");
  const Program quantized = quantization.quantized();
  quantized.save(options.output);

  std::vector<std::string> kept;
  for (const auto& layer : quantization.kept_layers()) kept.push_back(layer.name);
  Report report;
  report.add("scheme", options.scheme)
      .add("layers", static_cast<double>(quantization.quantized_layers().size()))
      .add("kept_in_float", kept)
      .add_file_size("input_bytes", options.path)
      .add_file_size("output_bytes", options.output);
  if (quantization.has_real_samples()) {
    progress.show_step("measuring");
    report.add("samples", static_cast<double>(quantization.samples().size()))
        .add("error", quantization.error_of(quantized));
    const auto [float_time, quantized_time] = compare_speed(program, quantized, quantization.samples()[0]);
    report.add("float_ms", float_time, "ms")
        .add("quantized_ms", quantized_time, "ms")
        .add("speedup", float_time / quantized_time, "times");
    if (options.sensitive_layers > 0) add_sensitive_layers(quantization, options.sensitive_layers, report);
  }
  progress.clear();
  if (!quantization.has_real_samples()) {
    print_line(stderr,
               "warning: the sample inputs are missing or a dummy, such as zeros, so error and speed are not "
               "measured. Give real inputs with --calibration");
  }
  report.print(options.json);
  return 0;
}

}  // namespace taper::cli
