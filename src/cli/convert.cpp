// `taper convert` and `taper quantize`.
#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>

#include "cli/inputs.h"
#include "cli/report.h"
#include "formats/tensors/tensor_files.h"
#include "quantization/quantization.h"
#include "runtime/instance.h"
#include "runtime/saving.h"

namespace taper::cli {
namespace {

using namespace detail;

double size_of_file(const std::string& path) { return static_cast<double>(std::filesystem::file_size(path)); }

void show_progress(std::string_view step, size_t done, size_t total) {
  if (isatty(STDERR_FILENO) == 0) return;
  std::fputs((step.empty() ? "\r\033[K"
              : total > 1  ? format("\r\033[K{}: {} of {}", step, done, total)
                           : format("\r\033[K{}", step))
                 .c_str(),
             stderr);
}

// Medians, in milliseconds. The two take turns, so that a slow spell of the machine falls on both.
std::array<double, 2> time_both(const std::array<Program, 2>& programs, const Values& inputs) {
  using Clock = std::chrono::steady_clock;
  std::array<std::vector<double>, 2> times;
  for (int turn = 0; turn < 6; ++turn) {
    const Clock::time_point end = Clock::now() + std::chrono::milliseconds(60);
    for (int run = 0; run < 2 || (Clock::now() < end && run < 1000); ++run) {
      const Clock::time_point start = Clock::now();
      programs[turn % 2].instance_().run(inputs);
      if (run > 0)
        times[turn % 2].push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    }
  }
  for (std::vector<double>& each : times) std::ranges::sort(each);
  return {times[0][times[0].size() / 2], times[1][times[1].size() / 2]};
}

void add_sensitive_layers(Quantization& quantization, size_t most, Report& report) {
  std::vector<std::string> json;
  std::vector<std::string> text;
  for (const auto& [layer, error] : quantization.sensitivities()) {
    if (json.size() == most) break;
    json.push_back(Report().add("layer", layer).add("error", error).json());
    text.push_back(fmt::format("{}: {:.3g}", layer, error));
  }
  report.add("sensitive_layers", json_list(json), text);
}

}  // namespace

int convert(const Options& options) {
  const std::string extension = extension_of(options.output);
  if (!is_program_file_name(options.output)) {
    try {
      check_tensor_file_name(options.output);
    } catch (const Error& error) {
      fail("{}: {} for tensors, or in .pt2, .taper or .onnx for a program", options.output, error.what());
    }
  }
  Report report;
  report.add("input_bytes",
             about(options.path, [&] { return static_cast<double>(read_file(options.path, true).size); }),
             "MB", 1e-6);
  if (is_program_file_name(options.output)) {
    check(!options.load.precision || extension == ".taper", "only a .taper file keeps a precision");
    Options plain = options;
    plain.load.optimize = false;
    open_program(plain).save(options.output);
  } else {
    check(!options.load.precision && options.load.model.empty(),
          "--precision and --model are for programs, not for files of tensors");
    save_tensors(load_tensors(options.path, options.load.mmap.value_or(false), options.load.verify),
                 options.output);
  }
  report.add("output_bytes", size_of_file(options.output), "MB", 1e-6).print(options.json);
  return 0;
}

int quantize(const Options& options) {
  check(extension_of(options.output) == ".taper", "{}: the name of a quantized program must end in .taper",
        options.output);
  const Program program = open_program(options);
  const double size = size_of_file(options.path);
  Quantization quantization(program, options.scheme, read_calls(program, options.inputs), options.quantize,
                            show_progress);
  show_progress("quantizing", 0, 1);
  const Program quantized = quantization.quantized();
  quantized.save(options.output);

  std::vector<std::string> kept;
  for (const Layer& layer : quantization.kept_layers()) kept.push_back(layer.name);
  Report report;
  report.add("scheme", options.scheme)
      .add("layers", static_cast<double>(quantization.quantized_layers().size()))
      .add("kept_in_float", kept);
  report.add("input_bytes", size, "MB", 1e-6).add("output_bytes", size_of_file(options.output), "MB", 1e-6);
  if (!quantization.has_real_samples()) {
    print_line(stderr,
               "warning: the sample inputs are missing or a dummy, such as zeros, so error and speed are not "
               "measured. Give real inputs with --calibration");
  } else {
    show_progress("measuring", 0, 1);
    report.add("samples", static_cast<double>(quantization.samples().size()))
        .add("error", quantization.error_of(quantized));
    const auto [before, after] = time_both({program, quantized}, quantization.samples()[0]);
    report.add("float_ms", before, "ms")
        .add("quantized_ms", after, "ms")
        .add("speedup", before / after, "times");
    if (options.sensitive > 0) add_sensitive_layers(quantization, options.sensitive, report);
  }
  show_progress("", 0, 1);
  report.print(options.json);
  return 0;
}

}  // namespace taper::cli
