#include "backends/gpu/drivers/search_paths.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "base/mutex.h"
#include "base/platform/shared_library.h"
#include "base/text.h"

namespace taper::detail::gpu {
namespace {

using Folder = std::filesystem::path;

// The Python module sets these when it is imported. They are never destroyed, as a thread may outlive main().
constinit Mutex python_folders_mutex;
auto& python_path = *new std::vector<std::string>;
auto& python_prefix = *new std::string;

Folder folder_in_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Returns the sorted entries whose names start with `prefix`. A folder that cannot be read has none.
std::vector<Folder> entries_of(const Folder& folder, std::string_view prefix) {
  std::vector<Folder> entries;
  std::error_code error;
  std::filesystem::directory_iterator entry(folder, error);
  for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    if (entry->path().filename().string().starts_with(prefix)) entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

// CUDA 12's wheels have a folder each, such as nvidia/cublas/lib. Most of CUDA 13's share nvidia/cu13/lib.
void add_wheels(std::vector<std::string>& folders, const Folder& packages) {
  for (const Folder& wheel : entries_of(packages / "nvidia", "")) folders.push_back(wheel / "lib");
}

// Adds the wheels and the libraries of a virtual or conda environment. `lib` is its PREFIX/lib.
void add_environment(std::vector<std::string>& folders, const Folder& lib) {
  for (const Folder& python : entries_of(lib, "python")) add_wheels(folders, python / "site-packages");
  folders.push_back(lib);
}

// Adds the environment in which Taper itself is installed. The `taper` command has no Python to ask.
void add_own_environment(std::vector<std::string>& folders) {
  const std::string own_library = platform::path_of_library_at(&python_folders_mutex);
  if (own_library.empty()) return;
  std::error_code error;
  const Folder lib = std::filesystem::canonical(own_library, error).parent_path();
  if (error) return;
  // A wheel keeps Taper's libraries in site-packages/taper/lib.
  const Folder packages = lib.parent_path().parent_path();
  if (!packages.string().ends_with("-packages")) return add_environment(folders, lib);
  add_wheels(folders, packages);
  folders.push_back(packages.parent_path().parent_path());
}

void add_ld_library_path(std::vector<std::string>& folders) {
  const std::string list = folder_in_variable("LD_LIBRARY_PATH");
  for (const std::string_view folder : split_text(list, ':')) folders.emplace_back(folder);
}

void add_python(std::vector<std::string>& folders) {
  const std::lock_guard lock(python_folders_mutex);
  for (const std::string& packages : python_path) {
    if (packages.starts_with('/')) add_wheels(folders, packages);
  }
  if (!python_prefix.empty()) folders.push_back(Folder(python_prefix) / "lib");
}

}  // namespace

// An environment's libraries come before the system's. A process can hold only one library of each name, and
// a PyTorch that is imported later needs the ones that were installed with it.
SearchPaths cuda_search_paths() {
  SearchPaths paths{.defaults = {}};
  const Folder home = folder_in_variable("CUDA_HOME");
  if (!home.empty()) paths.requested = {home / "lib64", home / "lib"};
  add_ld_library_path(paths.defaults);
  add_python(paths.defaults);
  add_own_environment(paths.defaults);
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const Folder prefix = folder_in_variable(variable); !prefix.empty())
      add_environment(paths.defaults, prefix / "lib");
  }
  paths.defaults.insert(paths.defaults.end(), {"", "/usr/local/cuda/lib64"});
  return paths;
}

SearchPaths rocm_search_paths() {
  SearchPaths paths{.defaults = {"", "/opt/rocm/lib"}};
  if (const Folder home = folder_in_variable("ROCM_PATH"); !home.empty()) paths.requested = {home / "lib"};
  return paths;
}

void set_python_folders(std::vector<std::string> path, std::string prefix) {
  const std::lock_guard lock(python_folders_mutex);
  python_path = std::move(path);
  python_prefix = std::move(prefix);
}

}  // namespace taper::detail::gpu
