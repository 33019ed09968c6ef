#include "hipify/project/selection.h"

#include <algorithm>

#include "hipify/project/files.h"

namespace taper::detail::hipify {

Selection::Selection(const Job& job, std::string_view alias)
    : job_(job), includes_(job.includes, job.root, alias), ignores_(job.ignores, job.root, alias) {
  find_system_folders();
  find_sources();
  source_set_.insert(sources_.begin(), sources_.end());
  if (job.naming != Naming::mirror) return;
  for (const std::string& path : sources_) sources_by_file_name_.emplace(file_name(path), &path);
}

void Selection::find_system_folders() {
  system_folders_ = {"/usr/include", "/usr/lib", "/usr/local/include", "/usr/local/lib"};
  // A toolkit may be installed anywhere, even in an environment inside the project. So it is known by its
  // headers.
  for (const std::string& folder : job_.include_folders) {
    for (const char* header :
         {"/cuda_runtime_api.h", "/hip/hip_runtime_api.h", "/ATen/ATen.h", "/torch/all.h", "/Python.h"}) {
      if (is_file(folder + header)) system_folders_.push_back(folder);
    }
  }
  // A project that itself lies in such a folder is still translated.
  std::erase_if(system_folders_, [&](const std::string& folder) { return is_inside(job_.root, folder); });
}

void Selection::find_sources() {
  const std::optional<FileId> output = job_.output == job_.root ? std::nullopt : file_id(job_.output);
  const auto is_searched = [&](const std::string& folder) {
    return !is_skipped(folder) && !is_system(folder) && (!output || file_id(folder) != output);
  };
  if (!job_.only_files) {
    for (const std::string& folder : job_.folders) add_sources_below(folder, job_.extensions, is_searched);
  }
  sources_.insert(sources_.end(), job_.files.begin(), job_.files.end());
  if (job_.as_pytorch && !job_.only_files) {
    const auto is_not_system = [&](const std::string& folder) { return !is_system(folder); };
    for (const std::string& folder : job_.include_folders) {
      if (is_folder(folder) && !is_system(folder))
        add_sources_below(folder, job_.header_extensions, is_not_system);
    }
  }
  std::unordered_set<std::string> seen;
  std::erase_if(sources_, [&](const std::string& path) { return !seen.insert(path).second; });
}

void Selection::add_sources_below(const std::string& folder, const std::vector<std::string>& extensions,
                                  FunctionRef<bool(const std::string&)> enters) {
  for (std::string& path : files_below(folder, enters)) {
    const bool is_source = ends_with_any(path, extensions) || includes_.name_exactly(path);
    if (is_source && passes_globs(path)) sources_.push_back(std::move(path));
  }
}

// Whether the path belongs to a tool, to a build or to a third party.
bool Selection::is_skipped(std::string_view path) const {
  if (!job_.as_pytorch) return is_among(file_name(path), ".git CMakeFiles");
  const std::string relative = relative_path(path, job_.root);
  return is_inside(relative, ".git") || is_inside(relative, "build") ||
         (relative.starts_with("third_party/") && !is_inside(relative, "third_party/nvfuser"));
}

bool Selection::is_system(const std::string& path) const {
  return std::ranges::any_of(system_folders_,
                             [&](const std::string& folder) { return is_inside(path, folder); });
}

bool Selection::selects(const std::string& path) const {
  if (source_set_.contains(path)) return true;
  if (job_.naming == Naming::in_place || !passes_globs(path)) return false;
  if (is_inside(path, job_.root)) {
    if (!job_.as_pytorch) return true;
    if (ends_with_any(path, job_.extensions) && !is_skipped(path)) return true;
  }
  if (job_.naming == Naming::mirror || !ends_with_any(path, job_.header_extensions)) return false;
  return std::ranges::any_of(job_.include_folders,
                             [&](const std::string& folder) { return is_inside(path, folder); });
}

// A mirror renames headers and keeps no originals. So an #include of a renamed header must be changed even if
// the user has not named the header's include folder. This looks for a source whose path ends with `name`.
std::optional<ResolvedHeader> Selection::resolve_by_ending(const std::string& name) const {
  if (sources_by_file_name_.empty()) return std::nullopt;
  if (hip_file_path(name, Naming::mirror) == name || find_name(name)) return std::nullopt;
  const auto [first, end] = sources_by_file_name_.equal_range(file_name(name));
  std::optional<ResolvedHeader> found;
  for (auto entry = first; entry != end; ++entry) {
    const std::string& source = *entry->second;
    // Of several candidates the first in alphabetical order wins, so that the result is always the same.
    if (!source.ends_with("/" + name) || (found && found->path < source)) continue;
    const std::string folder = absolute_path(source.substr(0, source.size() - name.size()));
    if (is_inside(folder, job_.root)) found = {source, folder};
  }
  return found;
}

std::optional<ResolvedHeader> Selection::resolve(std::string_view written, bool is_quoted,
                                                 const std::string& includer) const {
  constexpr size_t kMaxPathBytes = 4096;
  if (written.size() > kMaxPathBytes || written.find('\0') != std::string_view::npos) return std::nullopt;
  const std::string name = with_slashes(without_splices(written));
  // Folder 0 is the includer's own, which only a quoted #include searches. The include folders follow it.
  for (size_t i = is_quoted ? 0 : 1; i <= job_.include_folders.size(); ++i) {
    const std::string folder = i == 0 ? parent_path(includer) : job_.include_folders[i - 1];
    std::string path = absolute_path(name, folder);
    if (has_substring(name, "..")) {
      // After a symbolic link, `..` leads somewhere else than absolute_path() makes it seem to.
      const std::string joined = folder + "/" + name;
      if (is_file(joined) && file_id(joined) != file_id(path)) path = real_path(joined);
    }
    if (!source_set_.contains(path)) {
      if (!is_file(path)) continue;
      if (is_system(path)) return std::nullopt;
    }
    return ResolvedHeader{path, i == 0 ? "" : folder};
  }
  return resolve_by_ending(name);
}

}  // namespace taper::detail::hipify
