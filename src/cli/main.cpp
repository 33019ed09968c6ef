// The `taper` command: declares the subcommands and their options, and runs the one that the user chose.
#include <taper/library.h>
#include <taper/settings.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/text_options.h"
#include "formats/tensors/overwriting.h"
#include "profiler/monitor/chart.h"
#include "profiler/monitor/monitor.h"

namespace taper::cli {
namespace {

// CLI11 splits an argument such as "[a,b]" into a list, and ends a subcommand at "++". A user's text must
// stay whole, so such an argument gets a null character at its end, which no real argument can have.
void protect_text(std::string& word) {
  if (word.ends_with(']') || word == "++" || word == "{}") word += '\0';
}

std::string unprotected_text(std::string word) {
  if (word.ends_with('\0')) word.pop_back();
  return word;
}

class CommandLine {
 public:
  // Declaring options takes much of a short command's time. So if the first argument names a subcommand, only
  // that one is declared.
  explicit CommandLine(std::string_view first_argument) {
    app_.set_version_flag("--version", version());
    app_.require_subcommand(1);
    declare_subcommands(first_argument);
    if (app_.get_subcommands({}).empty() && first_argument != "--version") declare_subcommands("");
  }

  int parse_and_run(int argc, char** argv) {
    // CLI11 must not see the command that is monitored, since it would split a word such as [1,2].
    char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
    if (argc > 1 && std::string_view(argv[1]) == "monitor" && dashes != argv + argc) {
      monitor_options_.command.assign(dashes + 1, argv + argc);
      argc = static_cast<int>(dashes - argv);
    }
    try {
      std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
      if (takes_texts_) std::ranges::for_each(words, protect_text);
      std::ranges::reverse(words);  // CLI11 takes them from the end.
      app_.parse(std::move(words));
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kWrongUsage;
    }
    return app_.get_subcommands().at(0)->check_name("monitor") ? run_monitor() : run_chosen_command();
  }

 private:
  using Command = std::function<int(const Options&)>;

  // Declares the subcommand of that name, or for an empty name all. --help lists them in this order.
  void declare_subcommands(std::string_view name) {
    const auto is_wanted = [&](std::string_view candidate) { return name.empty() || name == candidate; };
    if (is_wanted("run")) declare_run();
    for (const TextCommand& command : text_commands()) {
      if (is_wanted(command.name)) declare_text_command(command);
      if (name == command.name) takes_texts_ = true;
    }
    if (is_wanted("inspect")) declare_inspect();
    if (is_wanted("bench")) declare_bench();
    if (is_wanted("profile")) declare_profile();
    if (is_wanted("monitor")) declare_monitor();
    if (is_wanted("convert")) declare_convert();
    if (is_wanted("quantize")) declare_quantize();
    if (is_wanted("compile")) declare_compile();
    if (is_wanted("ops")) declare_ops();
    if (is_wanted("flight")) declare_flight();
    if (is_wanted("hipify")) declare_hipify();
    if (is_wanted("config")) add_command("config", "Describe this build and machine", config);
  }

  int run_monitor() const {
    if (old_log_.empty()) return monitor::run(monitor_options_);
    monitor::chart_log(old_log_, monitor_options_.chart);
    return 0;
  }

  int run_chosen_command() {
    std::vector<std::string> inputs{options_.path, options_.baseline};
    inputs.insert(inputs.end(), options_.inputs.begin(), options_.inputs.end());
    inputs.insert(inputs.end(), options_.plugins.begin(), options_.plugins.end());
    detail::check_no_overwriting({options_.output, options_.trace, options_.html}, inputs);
    if (threads_ > 0) set_num_threads(threads_);
    for (const std::string& plugin : options_.plugins) library::load(plugin);
    options_.load.device = Device(device_);
    detail::check(!options_.load.device.is_meta(),
                  "a model cannot run on the meta device, which has no data");
    return chosen_(options_);
  }

  // The options that several subcommands share.

  CLI::App& add_command(const char* name, const char* description, Command command) {
    CLI::App& sub = *app_.add_subcommand(name, description);
    sub.callback([this, command = std::move(command)] { chosen_ = command; });
    sub.add_flag("--json", options_.json, "Print the report as JSON");
    return sub;
  }

  void add_loading_options(CLI::App& sub) {
    sub.add_option("--model", options_.load.model, "Which of the archive's programs");
    sub.add_option("--plugin", options_.plugins, "A shared library that defines operators")
        ->type_name("FILE")
        ->allow_extra_args(false);
    sub.add_flag_callback(
        "--mmap", [this] { options_.load.mmap = true; },
        "Map the file in place of reading it. It must not change meanwhile");
  }

  void add_model(CLI::App& sub) {
    sub.add_option("MODEL", options_.path, "A .pt2 or .taper file")->required();
    add_loading_options(sub);
  }

  void add_in_and_out(CLI::App& sub, const char* input_description) {
    sub.add_option("IN", options_.path, input_description)->required();
    sub.add_option("OUT", options_.output, "The extension gives its format")->required();
    add_loading_options(sub);
  }

  void add_precision(CLI::App& sub) {
    const auto set = [this](const std::string& name) {
      options_.load.precision = name == "float32" ? DType::float32 : DType::bfloat16;
    };
    sub.add_option_function<std::string>("--precision", set, "bfloat16 is autocast")
        ->check(CLI::IsMember({"float32", "bfloat16"}));
  }

  void add_device(CLI::App& sub) {
    sub.add_option("--device", device_, "cpu, cuda, hip or opencl, which may have an index, as in cuda:1");
  }

  void add_threads_and_verify(CLI::App& sub) {
    sub.add_option("--threads", threads_, "Number of threads")->check(CLI::Range(1, 1024));
    sub.add_flag("--verify", options_.load.verify,
                 "Check a mapped file's checksums too, and refuse a file that has none");
  }

  void add_no_optimize(CLI::App& sub) {
    sub.add_flag_callback(
        "--no-optimize", [this] { options_.load.optimize = false; }, "Run the graph as it was exported");
  }

  // For a subcommand that calls a model.
  void add_calling_options(CLI::App& sub) {
    add_model(sub);
    add_precision(sub);
    add_threads_and_verify(sub);
    sub.add_option("-i,--input", options_.inputs,
                   "Tensors by name, or else by position, in .npy, .npz, .safetensors or .pt (default: the "
                   "archive's samples)")
        ->type_name("FILE")
        ->allow_extra_args(false);
    add_no_optimize(sub);
  }

  // The subcommands.

  void declare_run() {
    CLI::App& sub = add_command("run", "Run a model once", run);
    add_calling_options(sub);
    add_device(sub);
    sub.add_option("-o,--output", options_.output, "Write the outputs to .npz, .safetensors, .pt or .npy")
        ->type_name("FILE");
  }

  void declare_text_command(const TextCommand& command) {
    CLI::App& sub = add_command(command.name, command.description, [this, &command](const Options& options) {
      return command.run(options, text_options_);
    });
    if (command.takes_several_models) {
      sub.add_option("MODEL", options_.paths, "Files from `python -m taper.export`")->required();
    } else {
      sub.add_option("MODEL", options_.path, "A file from `python -m taper.export`")->required();
    }
    command.declare(sub, options_, text_options_);
    add_loading_options(sub);
    add_precision(sub);
    add_threads_and_verify(sub);
    add_no_optimize(sub);
    add_device(sub);
    for (CLI::Option* option : sub.get_options()) option->transform(unprotected_text);
  }

  void declare_inspect() {
    CLI::App& sub = add_command("inspect", "Describe a model", inspect);
    add_model(sub);
    add_precision(sub);
    sub.add_flag("--graph", options_.graph, "Print the exported graph");
    sub.add_flag("--passes", options_.passes,
                 "Print the graph after each pass of the optimizer that changes it");
    sub.add_flag("--plan", options_.plan, "List the kernel calls of a run, with what was fused into each");
  }

  void declare_bench() {
    CLI::App& sub = add_command("bench", "Time a model", bench);
    add_calling_options(sub);
    add_device(sub);
    sub.add_option("--runs", options_.runs, "Number of timed runs")->check(CLI::Range(1, 10'000'000));
    sub.add_option("--seconds", options_.seconds, "How long to run, without --runs (default: 3)")
        ->check(CLI::Range(0.001, 3600.0));
  }

  void declare_profile() {
    CLI::App& sub = add_command("profile", "Show where a model's time and memory go", profile);
    add_calling_options(sub);
    add_device(sub);
    sub.add_option("--runs", options_.runs, "Number of recorded runs (default: up to 100)")
        ->check(CLI::Range(1, 1'000'000));
    sub.add_option("--seconds", options_.seconds, "How long to run at most, without --runs (default: 3)")
        ->check(CLI::Range(0.001, 3600.0));
    sub.add_option("--rows", options_.rows, "The most rows in a table")
        ->check(CLI::Range(1, 1'000'000))
        ->capture_default_str();
    sub.add_option("--trace", options_.trace, "Write a Chrome trace, as .json or .json.gz")
        ->type_name("FILE");
    sub.add_option("--html", options_.html, "Write a page of charts")->type_name("FILE");
    sub.add_option("--compare", options_.baseline,
                   "The baseline. It and MODEL may each be a model, or a profile from --json or --trace")
        ->type_name("FILE");
  }

  void declare_monitor() {
    CLI::App& sub = *app_.add_subcommand("monitor", "Sample a command's CPU, memory, I/O and GPU use");
    sub.footer("The command and its arguments come last: taper monitor [OPTIONS] -- COMMAND...");
    sub.allow_extras();  // So that a command without the dashes gets the advice of validate_monitor().
    sub.add_option("--interval", monitor_options_.interval, "Seconds between samples")
        ->check(CLI::Range(0.01, 86400.0))
        ->capture_default_str();
    sub.add_option("--window", monitor_options_.window, "Seconds of samples in each line of the log")
        ->check(CLI::Range(0.01, 86400.0))
        ->capture_default_str();
    CLI::Option* log =
        sub.add_option("-o,--output", monitor_options_.log, "The log (default: standard error)")
            ->type_name("FILE");
    CLI::Option* chart =
        sub.add_option("--chart", monitor_options_.chart, "Draw the log as SVG")->type_name("FILE");
    sub.add_option("--from", old_log_, "Draw the chart from this log, and run nothing")
        ->type_name("FILE")
        ->needs(chart)
        ->excludes(log);
    sub.add_flag("--json", options_.json, "The log is always JSON");
    sub.callback([this, &sub] { validate_monitor(sub.remaining()); });
  }

  void validate_monitor(const std::vector<std::string>& extra_words) const {
    if (!extra_words.empty() && extra_words[0].starts_with('-')) throw CLI::ExtrasError(extra_words);
    const bool has_log = !old_log_.empty();
    const bool has_command = !monitor_options_.command.empty();
    if (!extra_words.empty() || has_log == has_command)
      throw CLI::ValidationError("Give a COMMAND after --, or else --from");
    // CLI::Range lets a NaN through.
    if (std::isnan(monitor_options_.interval) || std::isnan(monitor_options_.window))
      throw CLI::ValidationError("Seconds must be a number");
  }

  void declare_convert() {
    CLI::App& sub = add_command(
        "convert",
        "Convert a program to .pt2, .taper or .onnx, or tensors to .safetensors, .pt, .npz or .npy", convert);
    add_in_and_out(sub, "A program, or a file of tensors");
    add_precision(sub);
    add_threads_and_verify(sub);
  }

  void declare_quantize() {
    CLI::App& sub = add_command("quantize", "Quantize a model, and report what that costs", quantize);
    add_in_and_out(sub, "A .pt2 or .taper file");
    add_threads_and_verify(sub);
    sub.add_option("--scheme", options_.scheme)
        ->required()
        ->check(CLI::IsMember({"int8-dynamic", "int8-static", "int8-weight", "int4-weight", "int4-dynamic"}));
    sub.add_option("--calibration", options_.inputs,
                   "Real inputs, as for `run`, with any number of rows, or for a text model a .txt file")
        ->type_name("FILE")
        ->allow_extra_args(false);
    sub.add_option("--calibration-tokens", options_.calibration_tokens,
                   "For a text model, the most tokens to calibrate on")
        ->check(CLI::NonNegativeNumber);
    sub.add_option("--evaluation", options_.evaluation,
                   "For a text model, other text on which to measure the loss")
        ->type_name("FILE")
        ->allow_extra_args(false);
    sub.add_option("--observer", options_.quantize.observer, "How int8-static finds ranges")
        ->check(CLI::IsMember({"histogram", "min-max"}))
        ->capture_default_str();
    sub.add_option("--exclude", options_.quantize.exclude, "A module to leave in float")
        ->type_name("NAME")
        ->allow_extra_args(false);
    sub.add_option("--max-error", options_.quantize.max_error,
                   "Leave sensitive layers in float until the relative error is no larger")
        ->check(CLI::NonNegativeNumber);
    sub.add_option("--sensitive", options_.sensitive_layers,
                   "How many of the most sensitive layers to list, at a run for each layer (default: 5, or "
                   "with text 0)");
  }

  void declare_compile() {
    CLI::App& sub =
        add_command("compile", "Write a model's GPU kernels, as source and as binaries", compile_kernels);
    add_calling_options(sub);
    sub.add_option("--arch", options_.architecture, "Such as sm_90 or gfx942")->required();
    sub.add_option("-o,--output", options_.output, "The directory")->type_name("DIR")->required();
  }

  void declare_ops() {
    CLI::App& sub =
        add_command("ops", "List the operators that models need, or all that this build has", list_operators);
    sub.add_option("MODEL", options_.paths, ".pt2 or .taper files");
    add_loading_options(sub);
  }

  void declare_flight() {
    CLI::App& sub = add_command("flight", "Say which rank and collective stalled a job", explain_flight);
    sub.add_option("DUMP", options_.paths,
                   "Flight recorder dumps of Taper's or PyTorch's, or folders of them")
        ->required();
  }

  // This entry is only for --help, since main() hands `taper hipify` to a parser of its own.
  void declare_hipify() {
    app_.add_subcommand("hipify", "Translate CUDA source to HIP")->callback([] {
      throw CLI::ValidationError("hipify must be the first argument");
    });
  }

  CLI::App app_{"Runs models exported by PyTorch, without PyTorch.", "taper"};
  Command chosen_;
  Options options_;
  TextOptions text_options_;
  bool takes_texts_ = false;
  int threads_ = 0;
  std::string device_ = "cpu";
  monitor::Options monitor_options_;
  std::string old_log_;  // The log of `taper monitor --from`.
};

}  // namespace
}  // namespace taper::cli

int main(int argc, char** argv) {
  using namespace taper::cli;
  return run_main([&] {
    if (argc > 1 && std::string_view(argv[1]) == "hipify") return translate_to_hip(argc - 1, argv + 1);
    return CommandLine(argc > 1 ? argv[1] : "").parse_and_run(argc, argv);
  });
}
