#include "hipify/command/request.h"

#include <array>
#include <cstdio>

#include "base/check.h"
#include "base/text.h"
#include "formats/containers/json.h"
#include "hipify/project/files.h"
#include "hipify/project/paths.h"
#include "hipify/project/project.h"

namespace taper::detail::hipify {
namespace {

// hipify_torch reads this custom map from the working folder without being asked.
constexpr const char* kDefaultCustomMap = "custom_hipify_mappings.json";

void read_json_file(const std::string& path, FunctionRef<void(const Json&)> read) {
  with_error_context(path, [&] {
    const std::string contents = read_source(absolute_path(path));
    read(JsonDocument(without_byte_order_mark(contents)).root());
  });
}

void append_strings(const Json& config, std::string_view key, std::vector<std::string>& values) {
  const std::optional<Json> list = config.find(key);
  if (!list) return;
  for (const Json& item : list->items()) values.emplace_back(item.string());
}

// Relative paths in hipify_torch's settings start from the folder of the settings file.
void apply_config(const Json& config, Request& request, Job& job) {
  const std::string folder = parent_path(absolute_path(request.config));
  request.project = absolute_path(with_slashes(config["project_directory"].string()), folder);
  if (const std::optional<Json> output = config.find("output_directory"))
    request.output = absolute_path(with_slashes(output->string()), folder);
  const std::optional<Json> map = config.find("custom_map_json");
  if (map && !map->string().empty()) {
    request.custom_map = with_slashes(map->string());
    if (!is_file(request.custom_map)) request.custom_map = absolute_path(request.custom_map, folder);
  }
  if (const std::optional<Json> only = config.find("hipify_extra_files_only"))
    job.only_files = only->boolean();
  append_strings(config, "includes", request.includes);
  append_strings(config, "ignores", request.ignores);
  append_strings(config, "header_include_dirs", request.include_folders);
  append_strings(config, "extra_files", job.files);
}

// For a request that names files and folders. The root is the deepest folder that holds all of them.
void select_paths(const Request& request, Job& job) {
  for (const std::string& written : request.paths) {
    const std::string path = absolute_path(file_id(written) ? written : with_slashes(written));
    const bool names_folder = is_folder(path);
    if (job.root.empty()) job.root = names_folder ? path : parent_path(path);
    while (!is_inside(path, job.root)) job.root = parent_path(job.root);
    std::vector<std::string>& list = names_folder ? job.folders : job.files;
    list.push_back(path);
  }
  const Globs ignores(job.ignores, job.root, job.root);
  std::erase_if(job.files, [&](const std::string& path) { return ignores.match(path); });
  // As for a compiler, an include folder is relative to the working folder. If it is not there, the root is
  // tried.
  for (std::string& folder : job.include_folders) {
    if (is_folder(with_slashes(folder))) folder = absolute_path(with_slashes(folder));
  }
  job.extensions = {".cu", ".cuh", ".c",   ".cc",  ".cpp", ".cxx", ".h",
                    ".hh", ".hpp", ".hxx", ".inl", ".inc", ".ipp", ".tpp"};
  job.header_extensions = job.extensions;
  if (request.in_place) {
    job.naming = Naming::in_place;
  } else {
    job.naming = request.output.empty() ? Naming::extension : Naming::mirror;
  }
}

void select_project(const Request& request, Job& job) {
  job.root = with_slashes(request.project);
  job.folders = {"."};
  job.options.extension = true;
  job.as_pytorch = true;
}

// It stops once it has more than the lexer accepts, which then refuses the text.
std::string read_standard_input() {
  std::string text;
  std::array<char, 65536> block;
  while (text.size() <= kMaxSourceBytes) {
    const size_t count = std::fread(block.data(), 1, block.size(), stdin);
    if (count == 0) break;
    text.append(block.data(), count);
  }
  check(std::ferror(stdin) == 0, "cannot read standard input");
  return text;
}

}  // namespace

Job make_job(Request request) {
  Job job;
  job.options = request.options;
  if (!request.config.empty())
    read_json_file(request.config, [&](const Json& config) { apply_config(config, request, job); });
  if (request.is_project() && request.custom_map.empty() && is_file(kDefaultCustomMap))
    request.custom_map = kDefaultCustomMap;
  if (!request.custom_map.empty()) {
    read_json_file(request.custom_map, [&](const Json& map) {
      for (const Json& entry : map["custom_map"].members())
        job.options.custom_map[std::string(entry.name())] = entry.string();
    });
  }
  for (const std::string& path : {request.config, request.custom_map}) {
    if (!path.empty()) job.settings_files.push_back(absolute_path(path));
  }

  if (!request.includes.empty()) job.includes = request.includes;
  job.ignores = request.ignores;
  for (const std::string& path : request.excluded) {
    if (!path.empty()) job.ignores.push_back(escape_glob(absolute_path(with_slashes(path))));
  }
  job.include_folders = request.include_folders;
  job.output = request.output;
  const bool has_destination = !request.output.empty() || request.in_place || request.is_project();
  job.writes = !request.no_output && !request.check && !request.diff && (has_destination || !request.report);
  job.diffs = request.diff;
  if (request.is_project()) {
    select_project(request, job);
  } else {
    select_paths(request, job);
  }
  return job;
}

RequestResult run_job(const Request& request, Job job) {
  const bool is_piped = request.paths.size() == 1 && request.paths[0] == "-";
  const bool is_output_folder = is_folder(job.output) || job.output.ends_with('/');
  const bool is_single_file =
      request.paths.size() == 1 && job.files.size() == 1 && !request.in_place && !is_output_folder;
  if (!is_single_file && !is_piped) return {translate_project(std::move(job)), ""};

  if (job.output == "-") job.output.clear();
  const std::string path = is_piped ? "stdin.cu" : shown_path(job.files[0]);
  const std::string source =
      is_piped ? read_standard_input() : with_error_context(path, [&] { return read_source(job.files[0]); });
  std::string translation;
  RequestResult result;
  result.files.push_back(translate_single_file(job, path, source, translation));
  if (job.output.empty() && job.writes) result.text_to_print = std::move(translation);
  return result;
}

}  // namespace taper::detail::hipify
