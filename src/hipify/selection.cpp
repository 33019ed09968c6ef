#include "hipify/selection.h"

#include <algorithm>

#include "hipify/files.h"

namespace taper::detail::hipify {
namespace {

std::string_view file_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

}  // namespace

Selection::Selection(const Job& job, std::string_view alias)
    : job_(job), includes_(job.includes, job.root, alias), ignores_(job.ignores, job.root, alias) {
  system_folders_ = {"/usr/include", "/usr/lib", "/usr/local/include", "/usr/local/lib"};
  for (const std::string& folder : job.include_folders) {
    // A toolkit may be installed anywhere, even in an environment inside the project.
    for (const char* sign :
         {"/cuda_runtime_api.h", "/hip/hip_runtime_api.h", "/ATen/ATen.h", "/torch/all.h", "/Python.h"}) {
      if (is_file(folder + sign)) system_folders_.push_back(folder);
    }
  }
  std::erase_if(system_folders_, [&](const std::string& folder) { return is_inside(job.root, folder); });

  const std::string output = job.output == job.root ? "" : identity(job.output);
  const auto enters = [&](const std::string& folder) {
    return !is_passed_over(folder) && !is_system(folder) && (output.empty() || identity(folder) != output);
  };
  const auto search = [&](const std::string& folder, const std::vector<std::string>& extensions,
                          auto&& goes_on) {
    for (std::string& path : files_below(folder, goes_on)) {
      if ((ends_with_any(path, extensions) || includes_.name(path)) && passes_globs(path))
        sources_.push_back(std::move(path));
    }
  };
  for (const std::string& folder : job.only_files ? std::vector<std::string>() : job.folders)
    search(folder, job.extensions, enters);
  sources_.insert(sources_.end(), job.files.begin(), job.files.end());
  for (const std::string& folder : job.include_folders) {
    if (job.as_pytorch && !job.only_files && is_folder(folder) && !is_system(folder))
      search(folder, job.header_extensions, [&](const std::string& inner) { return !is_system(inner); });
  }
  std::unordered_set<std::string> seen;
  std::erase_if(sources_, [&](const std::string& path) { return !seen.insert(path).second; });
  listed_.insert(sources_.begin(), sources_.end());
  for (const std::string& path : sources_) {
    if (job.naming == Naming::mirror) by_name_.emplace(file_name(path), &path);
  }
}

bool Selection::is_passed_over(std::string_view path) const {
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
  if (listed_.contains(path)) return true;
  if (job_.naming == Naming::in_place || !passes_globs(path)) return false;
  const bool in_root = is_inside(path, job_.root);
  if (in_root && (!job_.as_pytorch || (ends_with_any(path, job_.extensions) && !is_passed_over(path))))
    return true;
  return job_.naming != Naming::mirror && ends_with_any(path, job_.header_extensions) &&
         std::ranges::any_of(job_.include_folders,
                             [&](const std::string& folder) { return is_inside(path, folder); });
}

// A mirror renames headers and holds no originals, so it must find them even without include folders.
std::optional<Found> Selection::by_ending(const std::string& path) const {
  if (hip_file_path(path, Naming::mirror) == path || find_name(path)) return {};
  const auto [first, end] = by_name_.equal_range(file_name(path));
  std::optional<Found> found;
  for (auto entry = first; entry != end; ++entry) {
    const std::string& source = *entry->second;
    if (!source.ends_with("/" + path) || (found && found->path < source)) continue;
    const std::string folder = absolute_path(source.substr(0, source.size() - path.size()));
    if (is_inside(folder, job_.root)) found = {source, folder};
  }
  return found;
}

std::optional<Found> Selection::resolve(std::string_view written, bool quoted,
                                        const std::string& from) const {
  if (written.size() > 4096 || written.find('\0') != std::string_view::npos) return {};
  const std::string name = with_slashes(without_splices(written));
  for (size_t i = quoted ? 0 : 1; i <= job_.include_folders.size(); ++i) {
    const std::string folder = i == 0 ? std::string(parent_path(from)) : job_.include_folders[i - 1];
    std::string path = absolute_path(name, folder);
    // Past a symbolic link, .. leads elsewhere than it seems to.
    if (const std::string real = folder + "/" + name;
        name.find("..") != std::string::npos && is_file(real) && identity(real) != identity(path))
      path = real_path(real);
    if (!listed_.contains(path) && !is_file(path)) continue;
    if (is_system(path) && !listed_.contains(path)) return {};
    return Found{path, i == 0 ? "" : folder};
  }
  return by_ending(name);
}

}  // namespace taper::detail::hipify
