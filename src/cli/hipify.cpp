// `taper hipify`. It accepts the flags of hipify-perl and of hipify_torch.
#include <taper/settings.h>

#include <CLI/CLI.hpp>

#include "base/check.h"
#include "base/text.h"
#include "cli/report.h"
#include "hipify/command/json_reports.h"
#include "hipify/command/request.h"
#include "hipify/project/paths.h"
#include "hipify/project/project.h"
#include "hipify/project/summary.h"

namespace taper::cli {
namespace {

namespace hip = detail::hipify;

// The request, and the flags that only decide what is printed.
struct HipifyFlags : hip::Request {
  std::vector<std::string> whitelist;  // Names that get no warning.
  std::string dump_file = "hipify_output_dict_dump.txt";
  bool print_stats = false;
  bool quiet = false;
  bool list_files = false;
  bool json = false;
  int threads = 0;
};

// An option that may be repeated, and takes one value each time.
CLI::Option* add_list(CLI::App& app, const char* names, std::vector<std::string>& values, const char* type,
                      const char* help) {
  return app.add_option(names, values, help)->type_name(type)->allow_extra_args(false);
}

void declare_own_flags(CLI::App& app, HipifyFlags& flags) {
  hip::Options& options = flags.options;
  app.add_option("PATH", flags.paths, "Files and folders, or - for standard input");
  CLI::Option* output =
      app.add_option("-o,--output,--output-directory", flags.output,
                     "A file or folder (default: standard output for one file, and else beside the sources)")
          ->type_name("OUT");
  app.add_flag("--inplace", flags.in_place, "Replace each source, and keep it as .prehip")->excludes(output);
  app.add_flag("--diff", flags.diff, "Print the changes, and write nothing");
  app.add_flag("--check", flags.check, "Write nothing, and exit with 1 if anything would change");
  app.add_flag("--report", flags.report, "Print a porting report, and write only where told to");
  app.add_flag("--json", flags.json, "Print the report as JSON");
  app.add_flag("--hip-kernel-execution-syntax", options.hip_launch, "Rewrite launches as hipLaunchKernelGGL");
  app.add_flag("--roc", options.roc, "Prefer rocBLAS, rocSPARSE, rocSOLVER and rocRAND");
  app.add_flag("--extension", options.extension, "Also map PyTorch's own names and headers");
  app.add_flag("--comments", options.comments, "Also map names in comments");
  app.add_flag("--strings", options.strings, "Also map names in strings");
  app.add_option("--custom-map-json", flags.custom_map, R"({"custom_map": {"a": "b"}}, which comes first)")
      ->type_name("FILE");
  add_list(app, "--includes", flags.includes, "GLOB", "Translate only the files that match");
  add_list(app, "--ignores", flags.ignores, "GLOB", "Skip the files that match");
  add_list(app, "-I,--header-include-dirs", flags.include_folders, "FOLDER",
           "Where the project's headers are");
  app.add_option("--threads", flags.threads, "Number of threads")->check(CLI::Range(1, 1024));
}

void declare_hipify_perl_flags(CLI::App& app, HipifyFlags& flags) {
  app.option_defaults()->group("As in hipify-perl");
  app.add_flag("--no-output", flags.no_output, "Write nothing");
  app.add_flag("--print-stats", flags.print_stats, "Print the report to standard error");
  const auto examine = [&flags] {
    flags.no_output = true;
    flags.print_stats = true;
  };
  app.add_flag_callback("--examine", examine, "The same as --no-output --print-stats");
  app.add_flag("--quiet-warnings", flags.quiet, "Print no warnings");
  add_list(app, "--whitelist", flags.whitelist, "NAMES", "Give no warning for these names")->delimiter(',');
  add_list(app, "--exclude-dirs,--exclude-files", flags.excluded, "PATHS", "Skip these paths")
      ->delimiter(',');
  app.add_flag("--cuda-kernel-execution-syntax,--experimental,--miopen")->description("These are always on");
  app.set_version_flag("--version", "The names of CUDA 13.0, and of ROCm 6.3 and later");
}

void declare_hipify_torch_flags(CLI::App& app, HipifyFlags& flags) {
  app.option_defaults()->group("As in hipify_torch");
  app.add_option("--project-directory", flags.project, "Translate this folder as a PyTorch extension")
      ->type_name("FOLDER")
      ->excludes("PATH", "--inplace");
  app.add_option("--config-json", flags.config, "Like --project-directory, with the settings in a file")
      ->type_name("FILE")
      ->excludes("PATH", "--inplace");
  app.add_option("--dump-dict-file", flags.dump_file, "Where to list the output of each source of a project")
      ->type_name("FILE")
      ->capture_default_str();
  app.add_flag("--list-files-only", flags.list_files, "Print the sources, and stop");
  app.add_flag("--v2")->description("This is always on");
}

void validate(const HipifyFlags& flags) {
  if (flags.paths.empty() && !flags.is_project())
    throw CLI::ValidationError("Give a PATH, or --project-directory");
  if (flags.diff && (flags.json || flags.report))
    throw CLI::ValidationError("--diff and a report both need standard output");
  if (std::ranges::count(flags.paths, "-") > 0 && (flags.paths.size() > 1 || flags.in_place))
    throw CLI::ValidationError("Standard input must be the only PATH, and cannot be replaced");
}

// Rewrites the arguments into the syntax that CLI11 reads, and reverses them as CLI11 expects. hipify-perl's
// long flags have a single dash, and hipify_torch writes a list as [a;b].
std::vector<std::string> normalize_arguments(const CLI::App& app, int argc, char** argv) {
  std::vector<std::string> words;
  for (int i = 1; i < argc; ++i) {
    std::string word = argv[i];
    if (word == "--") {
      words.insert(words.end(), argv + i, argv + argc);
      break;
    }
    std::string name = word.substr(0, word.find('='));
    if (name == "-o" || name == "--o") word.replace(0, name.size(), "--output");
    const bool has_single_dash = name.size() > 2 && name[0] == '-' && name[1] != '-';
    if (has_single_dash && app.get_option_no_throw("-" + name)) {
      word.insert(0, "-");
      name.insert(0, "-");
    }
    const bool takes_list = name == "--includes" || name == "--ignores" || name == "--header-include-dirs";
    const bool is_value_next = name == word;
    if (!takes_list || (is_value_next && i + 1 == argc)) {
      words.push_back(word);
      continue;
    }
    if (is_value_next) ++i;
    std::string list = is_value_next ? argv[i] : word.substr(name.size() + 1);
    if (list.starts_with('[') && list.ends_with(']')) list = list.substr(1, list.size() - 2);
    for (const std::string_view item : detail::split_text(list, ';'))
      words.push_back(detail::format("{}={}", name, item));
  }
  return {words.rbegin(), words.rend()};
}

// Sources and diffs go out byte for byte, control characters included.
void print_bytes(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stdout); }

// `lines` is empty, or ends with a line break.
void print_lines(std::FILE* stream, std::string lines) {
  if (lines.empty()) return;
  lines.pop_back();
  print_line(stream, lines);
}

bool fails_check(const HipifyFlags& flags, const hip::FileResult& file) {
  return flags.check && file.status == hip::FileResult::written;
}

// The warnings come first, so that the errors are the last thing that the user sees of the files.
std::string messages_about(const HipifyFlags& flags, const hip::ProjectResult& result) {
  std::string messages = flags.quiet ? "" : hip::backup_lines(result.backups);
  for (const hip::FileResult& file : result.files) {
    if (!flags.quiet) messages += hip::warning_lines(file);
    if (fails_check(flags, file))
      messages += detail::format("{}: its translation is not up to date\n", hip::shown_path(file.source));
  }
  for (const hip::FileResult& file : result.files) {
    if (!file.error.empty()) messages += file.error + "\n";
  }
  if (result.files.empty()) messages += "warning: there is no source to translate, or all are excluded\n";
  if (flags.print_stats) messages += hip::Summary(result.files).text();
  return messages;
}

int run_hipify(const HipifyFlags& flags) {
  if (flags.threads > 0) set_num_threads(flags.threads);
  const hip::Job job = hip::make_job(flags);
  if (flags.list_files) {
    for (const std::string& path : hip::list_sources(job)) print_line(stdout, path);
    return 0;
  }
  hip::RequestResult result = hip::run_job(flags, job);
  if (!flags.json) print_bytes(result.text_to_print);
  bool has_failed = false;
  for (hip::FileResult& file : result.files) {
    std::erase_if(file.changes.warnings, [&](const hip::Warning& warning) {
      return std::ranges::count(flags.whitelist, warning.name) > 0;
    });
    has_failed |= fails_check(flags, file) || !file.error.empty();
    print_bytes(file.diff);
  }
  print_lines(stderr, messages_about(flags, result));
  if (flags.json) {
    print_bytes(hip::report_json(result.files) + "\n");
  } else if (flags.report) {
    print_lines(stdout, hip::Summary(result.files).text());
  }
  if (flags.is_project() && job.writes)
    print_lines(stderr, hip::backup_lines(hip::write_dump_file(flags.dump_file, job, result.files)));
  return has_failed ? 1 : 0;
}

}  // namespace

int translate_to_hip(int argc, char** argv) {
  CLI::App app("Translates CUDA source to HIP.", "taper hipify");
  HipifyFlags flags;
  declare_own_flags(app, flags);
  declare_hipify_perl_flags(app, flags);
  declare_hipify_torch_flags(app, flags);
  app.callback([&] { validate(flags); });
  try {
    app.parse(normalize_arguments(app, argc, argv));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  return run_hipify(flags);
}

}  // namespace taper::cli

#ifdef TAPER_HIPIFY_ALONE
int main(int argc, char** argv) {
  return taper::cli::run_main([&] { return taper::cli::translate_to_hip(argc, argv); });
}
#endif
