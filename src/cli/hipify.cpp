// `taper hipify`. It takes the flags of hipify-perl and of hipify_torch.
#include <taper/settings.h>

#include <CLI/CLI.hpp>

#include "cli/report.h"
#include "formats/containers/json_writer.h"
#include "hipify/files.h"
#include "hipify/summary.h"

namespace taper::detail::hipify {
namespace {

using cli::print_line;

constexpr int kReportVersion = 1;

struct Flags {
  Job job;
  std::vector<std::string> paths, includes, ignores, include_folders, excluded, whitelist;
  std::string output, project, config, custom_map, dump = "hipify_output_dict_dump.txt";
  bool in_place = false, no_output = false, stats = false, quiet = false, lists = false;
  bool check = false, diff = false, report = false, json = false;
  int threads = 0;

  bool is_project() const { return !project.empty() || !config.empty(); }
};

void declare(CLI::App& app, Flags& flags) {
  Options& options = flags.job.options;
  const auto list = [&](const char* names, std::vector<std::string>& values, const char* type,
                        const char* help) {
    return app.add_option(names, values, help)->type_name(type)->allow_extra_args(false);
  };
  CLI::Option* paths = app.add_option("PATH", flags.paths, "Files and folders, or - for standard input");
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
  list("--includes", flags.includes, "GLOB", "Translate only these");
  list("--ignores", flags.ignores, "GLOB", "Leave these");
  list("-I,--header-include-dirs", flags.include_folders, "FOLDER", "Where the project's headers are");
  app.add_option("--threads", flags.threads, "Number of threads")->check(CLI::Range(1, 1024));

  app.option_defaults()->group("As in hipify-perl");
  app.add_flag("--no-output", flags.no_output, "Write nothing");
  app.add_flag("--print-stats", flags.stats, "Print the report to standard error");
  app.add_flag_callback("--examine", [&] { flags.no_output = flags.stats = true; }, "Both of those");
  app.add_flag("--quiet-warnings", flags.quiet, "Print no warnings");
  list("--whitelist", flags.whitelist, "NAMES", "Give no warning for these")->delimiter(',');
  list("--exclude-dirs,--exclude-files", flags.excluded, "PATHS", "Leave these")->delimiter(',');
  app.add_flag("--cuda-kernel-execution-syntax,--experimental,--miopen")->description("These are always so");
  app.set_version_flag("--version", "The names of CUDA 13.0, and of ROCm 6.3 and later");

  app.option_defaults()->group("As in hipify_torch");
  app.add_option("--project-directory", flags.project, "Translate it as a PyTorch extension")
      ->type_name("FOLDER")
      ->excludes(paths, "--inplace");
  app.add_option("--config-json", flags.config, "The same, with the settings in a file")
      ->type_name("FILE")
      ->excludes(paths, "--inplace");
  app.add_option("--dump-dict-file", flags.dump, "Where those two write each source's output")
      ->type_name("FILE")
      ->capture_default_str();
  app.add_flag("--list-files-only", flags.lists, "Print the sources, and stop");
  app.add_flag("--v2")->description("This is always so");
  app.callback([&] {
    if (flags.paths.empty() && !flags.is_project())
      throw CLI::ValidationError("Give a PATH, or --project-directory");
    if (flags.diff && (flags.json || flags.report))
      throw CLI::ValidationError("--diff and a report both need standard output");
    if (std::ranges::count(flags.paths, "-") > 0 && (flags.paths.size() > 1 || flags.in_place))
      throw CLI::ValidationError("Standard input must be the only PATH, and cannot be replaced");
  });
}

// Last first, as CLI11 takes them. hipify-perl's flags have one dash, and hipify_torch's lists are [a;b].
std::vector<std::string> usual_words(const CLI::App& app, int argc, char** argv) {
  std::vector<std::string> words;
  for (int i = 1; i < argc; ++i) {
    std::string word = argv[i];
    if (word == "--") {
      words.insert(words.end(), argv + i, argv + argc);
      break;
    }
    std::string name = word.substr(0, word.find('='));
    if (name == "-o" || name == "--o") word.replace(0, name.size(), "--output");
    if (name.size() > 2 && name[0] == '-' && name[1] != '-' && app.get_option_no_throw("-" + name)) {
      word.insert(0, "-");
      name.insert(0, "-");
    }
    if (!is_among(name, "--includes --ignores --header-include-dirs") || (name == word && i + 1 == argc)) {
      words.push_back(word);
      continue;
    }
    std::string value = name == word ? argv[++i] : word.substr(name.size() + 1);
    if (value.starts_with('[') && value.ends_with(']')) value = value.substr(1, value.size() - 2);
    for (size_t at = 0, end = 0; at < value.size(); at = end + 1) {
      end = std::min(value.find(';', at), value.size());
      if (end > at) words.push_back(name + "=" + value.substr(at, end - at));
    }
  }
  return {words.rbegin(), words.rend()};
}

template <class Read>
void read_json(const std::string& path, const Read& read) {
  about(path, [&] {
    const std::string text = read_source(absolute_path(path));
    read(JsonDocument(std::string_view(text).substr(text_start(text))).root());
  });
}

void read_config(Flags& flags) {
  read_json(flags.config, [&](const Json& config) {
    const std::string folder(parent_path(absolute_path(flags.config)));
    flags.project = absolute_path(with_slashes(config["project_directory"].string()), folder);
    if (const auto output = config.find("output_directory"))
      flags.output = absolute_path(with_slashes(output->string()), folder);
    if (const auto map = config.find("custom_map_json"); map && !map->string().empty()) {
      flags.custom_map = with_slashes(map->string());
      if (!is_file(flags.custom_map)) flags.custom_map = absolute_path(flags.custom_map, folder);
    }
    if (const auto only = config.find("hipify_extra_files_only")) flags.job.only_files = only->boolean();
    for (const auto& [key, values] : {std::pair{"includes", &flags.includes},
                                      {"ignores", &flags.ignores},
                                      {"header_include_dirs", &flags.include_folders},
                                      {"extra_files", &flags.job.files}}) {
      for (const Json& item : config.find(key) ? config[key].items() : std::vector<Json>())
        values->emplace_back(item.string());
    }
  });
}

// So that it matches only itself.
std::string as_glob(std::string_view path) {
  std::string glob;
  for (const char c : path)
    glob += c == '*' || c == '?' || c == '[' ? std::string{'[', c, ']'} : std::string{c};
  return glob;
}

// The root is the deepest folder that holds all of the paths.
void add_paths(Flags& flags) {
  Job& job = flags.job;
  for (const std::string& written : flags.paths) {
    const std::string path = absolute_path(identity(written).empty() ? with_slashes(written) : written);
    if (job.root.empty()) job.root = is_folder(path) ? path : parent_path(path);
    while (!is_inside(path, job.root)) job.root = parent_path(job.root);
    (is_folder(path) ? job.folders : job.files).push_back(path);
  }
  const Globs ignores(job.ignores, job.root, job.root);
  std::erase_if(job.files, [&](const std::string& path) { return ignores.match(path); });
  for (std::string& folder : job.include_folders) {
    if (is_folder(with_slashes(folder))) folder = absolute_path(with_slashes(folder));
  }
  job.extensions = {".cu", ".cuh", ".c",   ".cc",  ".cpp", ".cxx", ".h",
                    ".hh", ".hpp", ".hxx", ".inl", ".inc", ".ipp", ".tpp"};
  job.header_extensions = job.extensions;
  job.naming = flags.in_place ? Naming::in_place : flags.output.empty() ? Naming::extension : Naming::mirror;
}

void make_job(Flags& flags) {
  Job& job = flags.job;
  if (!flags.config.empty()) read_config(flags);
  if (flags.is_project() && flags.custom_map.empty() && is_file("custom_hipify_mappings.json"))
    flags.custom_map = "custom_hipify_mappings.json";
  if (!flags.custom_map.empty()) {
    read_json(flags.custom_map, [&](const Json& map) {
      for (const Json& entry : map["custom_map"].members())
        job.options.custom_map[std::string(entry.name())] = entry.string();
    });
  }
  for (const std::string& path : {flags.config, flags.custom_map}) {
    if (!path.empty()) job.settings_files.push_back(absolute_path(path));
  }
  if (!flags.includes.empty()) job.includes = flags.includes;
  job.ignores = flags.ignores;
  job.include_folders = flags.include_folders;
  job.output = flags.output;
  for (const std::string& path : flags.excluded) {
    if (!path.empty()) job.ignores.push_back(as_glob(absolute_path(with_slashes(path))));
  }
  const bool has_goal = !flags.output.empty() || flags.in_place || flags.is_project();
  job.writes = !flags.no_output && !flags.check && !flags.diff && (has_goal || !flags.report);
  job.diffs = flags.diff;
  if (!flags.is_project()) return add_paths(flags);
  job.root = with_slashes(flags.project);
  job.folders = {"."};
  job.options.extension = job.as_pytorch = true;
}

std::string read_standard_input() {
  std::string text;
  char block[65536];
  while (const size_t count = text.size() > kMostSourceBytes ? 0 : std::fread(block, 1, sizeof block, stdin))
    text.append(block, count);
  check(std::ferror(stdin) == 0, "cannot read standard input");
  return text;
}

void print_bytes(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stdout); }

// Its text has the end of each line.
void print_lines(std::FILE* stream, std::string text) {
  if (!text.empty()) {
    text.pop_back();
    print_line(stream, std::move(text));
  }
}

ProjectResult translate_all(Flags& flags) {
  Job& job = flags.job;
  const bool is_alone = flags.paths.size() == 1 && job.files.size() == 1 && !flags.in_place &&
                        (flags.output.empty() || (!is_folder(flags.output) && !flags.output.ends_with('/')));
  const bool is_piped = flags.paths == std::vector<std::string>{"-"};
  if (!is_alone && !is_piped) return translate_project(job);
  if (job.output == "-") job.output.clear();
  const std::string path = is_piped ? "stdin.cu" : shown_path(job.files[0]);
  const std::string source =
      is_piped ? read_standard_input() : about(path, [&] { return read_source(job.files[0]); });
  std::string text;
  FileResult file = translate_alone(job, path, source, text);
  if (job.output.empty() && job.writes && !flags.json) print_bytes(text);
  ProjectResult result;
  result.files.push_back(std::move(file));
  return result;
}

std::string json_or_null(const std::string& text) { return text.empty() ? "null" : json_string(text); }

template <class Counts>
JsonObject json_counts(const Counts& counts) {
  JsonObject json;
  for (const auto& [name, count] : counts) json.add(name, count);
  return json;
}

std::string file_json(const FileResult& file) {
  constexpr const char* kStatuses[] = {"written",   "current",    "unchanged",
                                       "generated", "unwritable", "failed"};
  const auto warning_json = [](const Warning& warning) {
    JsonObject json;
    json.add("line", warning.line).add("column", warning.column).add("kind", warning.kind);
    return json.add("name", warning.name).add("message", warning.message).text();
  };
  JsonObject json;
  json.add("source", file.source).add("original", file.original);
  json.encoded("output", json_or_null(file.output)).add("status", kStatuses[file.status]);
  json.encoded("error", json_or_null(file.error)).add("translated", file.changes.renamings.size());
  return json.add("launches", file.changes.launches)
      .encoded("warnings", json_array(file.changes.warnings, warning_json))
      .text();
}

std::string report_json(const std::vector<FileResult>& files) {
  const Summary summary(files);
  JsonObject totals, names, json;
  totals.add("files", summary.sources).add("changed", summary.changed).add("failed", summary.failed);
  totals.add("translated", summary.renamings)
      .add("launches", summary.launches)
      .add("warnings", summary.warnings);
  for (const auto& [cuda, name] : summary.names)
    names.add(cuda, JsonObject().add("hip", name.hip).add("library", name.library).add("count", name.count));
  json.add("version", kReportVersion)
      .add("totals", totals)
      .add("warnings_by_kind", json_counts(summary.kinds));
  json.add("unsupported", json_counts(summary.unsupported)).add("libraries", json_counts(summary.libraries));
  return json.add("names", names).encoded("files", json_array(files, file_json)).text();
}

// In hipify_torch's form.
void write_dump(const std::string& path, const Job& job, const std::vector<FileResult>& files) {
  JsonObject json;
  for (const FileResult& file : files)
    json.add(file.source, JsonObject()
                              .encoded("hipified_path", json_or_null(file.output))
                              .add("status", to_string(file.status)));
  const std::string dump = absolute_path(path);
  const std::string backup = about(path, [&] {
    check_is_no_input(dump, job, files);
    return write_output(dump, json.text() + "\n");
  });
  if (!backup.empty()) print_lines(stderr, backup_lines({{dump, backup}}));
}

int run_job(Flags& flags) {
  if (flags.threads > 0) set_num_threads(flags.threads);
  make_job(flags);
  if (flags.lists) {
    for (const std::string& path : list_sources(flags.job)) print_line(stdout, path);
    return 0;
  }
  ProjectResult result = translate_all(flags);
  std::vector<FileResult>& files = result.files;
  std::string messages = flags.quiet ? "" : backup_lines(result.backups);
  int status = 0;
  for (FileResult& file : files) {
    std::erase_if(file.changes.warnings, [&](const Warning& warning) {
      return std::ranges::count(flags.whitelist, warning.name) > 0;
    });
    if (!flags.quiet) messages += warning_lines(file);
    const bool is_due = flags.check && file.status == FileResult::written;
    if (is_due) messages += format("{}: its translation is not up to date\n", shown_path(file.source));
    status |= is_due || !file.error.empty();
    print_bytes(file.diff);
  }
  for (const FileResult& file : files) messages += file.error.empty() ? "" : file.error + "\n";
  if (files.empty()) messages += "warning: there is no source to translate, or all are excluded\n";
  if (flags.stats) messages += Summary(files).text();
  print_lines(stderr, messages);
  if (flags.json) print_bytes(report_json(files) + "\n");
  if (flags.report && !flags.json) print_lines(stdout, Summary(files).text());
  if (flags.is_project() && flags.job.writes) write_dump(flags.dump, flags.job, files);
  return status;
}

}  // namespace
}  // namespace taper::detail::hipify

namespace taper::cli {

int translate_to_hip(int argc, char** argv) {
  CLI::App app("Translates CUDA source to HIP.", "taper hipify");
  detail::hipify::Flags flags;
  detail::hipify::declare(app, flags);
  try {
    app.parse(detail::hipify::usual_words(app, argc, argv));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return detail::hipify::run_job(flags);
}

}  // namespace taper::cli

#ifdef TAPER_HIPIFY_ALONE
int main(int argc, char** argv) {
  return taper::cli::exit_status([&] { return taper::cli::translate_to_hip(argc, argv); });
}
#endif
