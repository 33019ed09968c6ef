// `taper quantize`.
#include "base/file.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/report.h"
#include "cli/text_library.h"
#include "quantization/calibration_files.h"
#include "quantization/quantization.h"
#include "runtime/benchmark.h"
#include "text/quantization/calibration.h"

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

Quantization::Progress progress_shown_on(ProgressLine& line) {
  return [&line](std::string_view step, size_t done, size_t total) { line.show_step(step, done, total); };
}

// Writes the quantized program, and starts the report.
Program save_quantized(const Quantization& quantization, const Options& options, ProgressLine& progress,
                       Report& report) {
  progress.show_step("quantizing");
  Program quantized = quantization.quantized();
  quantized.save(options.output);
  std::vector<std::string> kept;
  for (const auto& layer : quantization.kept_layers()) kept.push_back(layer.name);
  report.add("scheme", options.scheme)
      .add("layers", static_cast<double>(quantization.quantized_layers().size()))
      .add("kept_in_float", kept)
      .add_file_size("input_bytes", options.path)
      .add_file_size("output_bytes", options.output);
  progress.show_step("measuring");
  return quantized;
}

Report quantize_on_tensors(const Program& program, const Options& options) {
  constexpr size_t kSensitiveLayers = 5;
  ProgressLine progress;
  Quantization quantization(program, options.scheme, read_calibration_files(program, options.inputs),
                            options.quantize, progress_shown_on(progress));
  Report report;
  const Program quantized = save_quantized(quantization, options, progress, report);
  if (!quantization.has_real_samples()) {
    progress.clear();
    print_line(stderr,
               "warning: the sample inputs are missing or a dummy, such as zeros, so error and speed are not "
               "measured. Give real inputs with --calibration");
    return report;
  }
  report.add("samples", static_cast<double>(quantization.samples().size()))
      .add("error", quantization.error_of(quantized));
  const auto [float_time, quantized_time] = compare_speed(program, quantized, quantization.samples()[0]);
  report.add("float_ms", float_time, "ms")
      .add("quantized_ms", quantized_time, "ms")
      .add("speedup", float_time / quantized_time, "times");
  if (const size_t count = options.sensitive_layers.value_or(kSensitiveLayers))
    add_sensitive_layers(quantization, count, report);
  return report;
}

Report quantize_on_text(const Program& program, const Options& options) {
  return with_text_library([&] {
    const text::Model model(program);
    std::vector<std::string> texts = text::read_text_files(options.inputs);
    const bool holds_out = options.evaluation.empty();
    const std::vector<std::string> evaluation =
        holds_out ? text::hold_out_text(texts) : text::read_text_files(options.evaluation);
    ProgressLine progress;
    progress.show_step("preparing text");
    const text::TextCalibration calibration =
        text::make_calibration(model, options.scheme, texts, {options.quantize, options.calibration_tokens});
    Quantization quantization(program, options.scheme, calibration.samples, options.quantize,
                              progress_shown_on(progress));
    Report report;
    const text::Model quantized(save_quantized(quantization, options, progress, report));
    const text::Comparison comparison = text::compare(model, quantized, evaluation);
    report.add("calibration", calibration.source)
        .add("calibration_tokens", static_cast<double>(calibration.tokens))
        .add("evaluation", evaluation.empty() ? "built-in passage"
                           : holds_out        ? "held-out text"
                                              : "given text")
        .add("evaluation_tokens", static_cast<double>(comparison.tokens));
    if (comparison.measure == "perplexity") report.add("float_perplexity", comparison.original);
    report.add(comparison.measure, comparison.quantized);
    if (comparison.measure == "perplexity")
      report.add("perplexity_gain", comparison.quantized / comparison.original - 1, "%", 100);
    if (const size_t count = options.sensitive_layers.value_or(0))
      add_sensitive_layers(quantization, count, report);
    return report;
  });
}

// A text model is quantized on text, unless it is given tensors.
bool works_on_text(const Program& program, const Options& options) {
  const auto is_text = [](const std::string& path) { return extension_of(path) == ".txt"; };
  const bool asks_for_text = std::ranges::any_of(options.inputs, is_text) || !options.evaluation.empty() ||
                             options.calibration_tokens;
  if (!std::ranges::all_of(options.inputs, is_text)) {
    check(!asks_for_text,
          "tensors as calibration data cannot go with .txt files, --evaluation or --calibration-tokens");
    return false;
  }
  if (!asks_for_text && !TAPER_HAS_TEXT) return false;
  const bool reads_text = with_text_library([&] { return text::is_reader_of_text(program); });
  check(reads_text || !asks_for_text,
        "{}: only a model from `python -m taper.export` that reads text can be calibrated or evaluated on "
        "text. "
        "Give tensors of real inputs",
        options.path);
  return reads_text;
}

}  // namespace

int quantize(const Options& options) {
  check(extension_of(options.output) == ".taper", "{}: the name of a quantized program must end in .taper",
        options.output);
  const Program program = options.open_program();
  const Report report = works_on_text(program, options) ? quantize_on_text(program, options)
                                                        : quantize_on_tensors(program, options);
  report.print(options.json);
  return 0;
}

}  // namespace taper::cli
