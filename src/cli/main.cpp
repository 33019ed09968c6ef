// The `taper` command's arguments. Exit status: 0 for success, 1 for a refusal, 2 for wrong usage.
#include <taper/library.h>
#include <taper/settings.h>

#include <CLI/CLI.hpp>
#include <cstdio>

#include "base/check.h"
#include "cli/commands.h"
#include "cli/outputs.h"
#include "cli/report.h"
#include "profiler/monitor/monitor.h"

namespace {

int parse_and_run(int argc, char** argv) {
  using namespace taper::cli;
  namespace monitor = taper::monitor;
  if (argc > 1 && std::string_view(argv[1]) == "hipify") return translate_to_hip(argc - 1, argv + 1);
  CLI::App app("Runs models exported by PyTorch, without PyTorch.", "taper");
  app.set_version_flag("--version", taper::version());
  app.require_subcommand(1);
  Options options;
  int threads = 0;
  std::string device = "cpu";
  int (*chosen)(const Options&) = nullptr;

  const auto add = [&](const char* name, const char* description, int (*command)(const Options&)) {
    CLI::App* sub = app.add_subcommand(name, description)->callback([&chosen, command] { chosen = command; });
    sub->add_flag("--json", options.json, "Print the report as JSON");
    if (command == config || command == explain_flight) return sub;
    sub->add_option("--model", options.load.model, "Which of the archive's programs");
    sub->add_option("--plugin", options.plugins, "A shared library that defines operators")
        ->type_name("FILE")
        ->allow_extra_args(false);
    const bool writes = command == convert || command == quantize;
    if (command != list_operators)
      sub->add_option(writes ? "IN" : "MODEL", options.path,
                      command == convert ? "A program, or a file of tensors" : "A .pt2 or .taper file")
          ->required();
    if (writes) sub->add_option("OUT", options.output, "The extension gives its format")->required();
    sub->add_flag_callback(
        "--mmap", [&] { options.load.mmap = true; },
        "Map the file in place of reading it. It must not change meanwhile");
    if (command == list_operators) return sub;
    if (command != quantize) {
      const auto set = [&](const std::string& name) {
        options.load.precision = name == "float32" ? taper::DType::float32 : taper::DType::bfloat16;
      };
      sub->add_option_function<std::string>("--precision", set, "bfloat16 is autocast")
          ->check(CLI::IsMember({"float32", "bfloat16"}));
    }
    if (command == inspect) return sub;
    if (command == run || command == bench || command == profile)
      sub->add_option("--device", device, "cpu, cuda, hip or opencl, which may have an index, as in cuda:1");
    sub->add_option("--threads", threads, "Number of threads")->check(CLI::Range(1, 1024));
    sub->add_flag("--verify", options.load.verify,
                  "Check a mapped file's checksums too, and refuse a file that has none");
    if (writes) return sub;
    sub->add_option("-i,--input", options.inputs,
                    "Tensors by name, or else by position, in .npy, .npz, .safetensors or .pt (default: the "
                    "archive's samples)")
        ->type_name("FILE")
        ->allow_extra_args(false);
    sub->add_flag_callback(
        "--no-optimize", [&] { options.load.optimize = false; }, "Run the graph as it was exported");
    return sub;
  };
  add("run", "Run a model once", run)
      ->add_option("-o,--output", options.output, "Write the outputs to .npz, .safetensors, .pt or .npy")
      ->type_name("FILE");
  add("inspect", "Describe a model", inspect)
      ->add_flag("--plan", options.plan, "List the kernel calls of a run, with what was fused into each");
  CLI::App* timing = add("bench", "Time a model", bench);
  timing->add_option("--runs", options.runs, "Number of timed runs")->check(CLI::Range(1, 10'000'000));
  timing->add_option("--seconds", options.seconds, "How long to run, without --runs (default: 3)")
      ->check(CLI::Range(0.001, 3600.0));
  CLI::App* profiling = add("profile", "Show where a model's time and memory go", profile);
  profiling->add_option("--runs", options.runs, "Number of recorded runs (default: up to 100)")
      ->check(CLI::Range(1, 1'000'000));
  profiling->add_option("--seconds", options.seconds, "How long to run at most, without --runs (default: 3)")
      ->check(CLI::Range(0.001, 3600.0));
  profiling->add_option("--rows", options.rows, "The most rows in a table")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
  profiling->add_option("--trace", options.trace, "Write a Chrome trace, as .json or .json.gz")
      ->type_name("FILE");
  profiling->add_option("--html", options.html, "Write a page of charts")->type_name("FILE");
  profiling
      ->add_option("--compare", options.baseline,
                   "What came before. It and MODEL may each be a model, or a profile from --json or --trace")
      ->type_name("FILE");
  monitor::Options usage;
  CLI::App* monitoring = app.add_subcommand("monitor", "Sample a command's CPU, memory, I/O and GPU use");
  monitoring->footer("The command and its arguments come last: taper monitor [OPTIONS] -- COMMAND...");
  // They must stay as they are, and CLI11 would split a word such as [1,2].
  if (char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
      argc > 1 && std::string_view(argv[1]) == "monitor" && dashes != argv + argc) {
    usage.command.assign(dashes + 1, argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  monitoring->allow_extras();
  monitoring->add_option("--interval", usage.interval, "Seconds between samples")
      ->check(CLI::Range(0.01, 86400.0))
      ->capture_default_str();
  monitoring->add_option("--window", usage.window, "Seconds of samples in each line of the log")
      ->check(CLI::Range(0.01, 86400.0))
      ->capture_default_str();
  CLI::Option* log = monitoring->add_option("-o,--output", usage.log, "The log (default: standard error)")
                         ->type_name("FILE");
  CLI::Option* chart =
      monitoring->add_option("--chart", usage.chart, "Draw the log as SVG")->type_name("FILE");
  std::string old_log;
  monitoring->add_option("--from", old_log, "Draw the chart from this log, and run nothing")
      ->type_name("FILE")
      ->needs(chart)
      ->excludes(log);
  monitoring->add_flag("--json", options.json, "The log is always JSON");
  monitoring->callback([&] {
    const std::vector<std::string> extras = monitoring->remaining();
    if (!extras.empty() && extras[0].starts_with('-')) throw CLI::ExtrasError(extras);
    if (!extras.empty() || old_log.empty() == usage.command.empty())
      throw CLI::ValidationError("Give a COMMAND after --, or else --from");
    if (std::isnan(usage.interval + usage.window)) throw CLI::ValidationError("Seconds must be a number");
  });
  add("convert", "Convert a program to .pt2, .taper or .onnx, or tensors to .safetensors, .pt, .npz or .npy",
      convert);
  CLI::App* narrowing = add("quantize", "Quantize a model, and report what that costs", quantize);
  narrowing->add_option("--scheme", options.scheme)
      ->required()
      ->check(CLI::IsMember({"int8-dynamic", "int8-static", "int8-weight", "int4-weight"}));
  narrowing
      ->add_option("--calibration", options.inputs,
                   "Real inputs, as for `run`, with any number of rows (default: the archive's samples)")
      ->type_name("FILE")
      ->allow_extra_args(false);
  narrowing->add_option("--observer", options.quantize.observer, "How int8-static finds ranges")
      ->check(CLI::IsMember({"histogram", "min-max"}))
      ->capture_default_str();
  narrowing->add_option("--exclude", options.quantize.exclude, "A module to leave in float")
      ->type_name("NAME")
      ->allow_extra_args(false);
  narrowing
      ->add_option("--max-error", options.quantize.max_error,
                   "Leave sensitive layers in float until the relative error is no larger")
      ->check(CLI::NonNegativeNumber);
  narrowing
      ->add_option("--sensitive", options.sensitive,
                   "How many of the most sensitive layers to list. 0 saves a run for each layer")
      ->capture_default_str();
  CLI::App* compiling =
      add("compile", "Write a model's GPU kernels, as source and as binaries", compile_kernels);
  compiling->add_option("--arch", options.architecture, "Such as sm_90 or gfx942")->required();
  compiling->add_option("-o,--output", options.output, "The directory")->type_name("DIR")->required();
  add("ops", "List the operators that models need, or all that this build has", list_operators)
      ->add_option("MODEL", options.paths, ".pt2 or .taper files");
  add("flight", "Say which rank and collective stalled a job", explain_flight)
      ->add_option("DUMP", options.paths, "Flight recorder dumps of Taper's or PyTorch's, or folders of them")
      ->required();
  app.add_subcommand("hipify", "Translate CUDA source to HIP")->callback([] {
    throw CLI::ValidationError("hipify must be the first argument");
  });
  add("config", "Describe this build and machine", config);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  check_outputs(options);
  if (*monitoring)
    return old_log.empty() ? monitor::run(usage) : (monitor::chart_log(old_log, usage.chart), 0);
  if (threads > 0) taper::set_num_threads(threads);
  for (const std::string& plugin : options.plugins) taper::library::load(plugin);
  options.load.device = taper::Device(device);
  taper::detail::check(!options.load.device.is_meta(),
                       "a model cannot run on the meta device, which has no data");
  return chosen(options);
}

}  // namespace

int main(int argc, char** argv) {
  return taper::cli::exit_status([&] { return parse_and_run(argc, argv); });
}
