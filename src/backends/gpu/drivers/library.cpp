#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {
namespace {

using platform::is_library_loaded;

constexpr const char* kLlvmConflict =
    "Debian 12's ROCm and OpenCL cannot share a process, and this one has opened {}";

}  // namespace

void check_rocm_can_load() {
  check(!is_library_loaded("-linux-gnu/libamdhip64.so.5") || !is_library_loaded("/libclang-cpp.so.15"),
        kLlvmConflict, "OpenCL");
}

void check_opencl_can_load() {
  check(!is_library_loaded("-linux-gnu/libamd_comgr.so.2") || !is_library_loaded("/libLLVM-15."),
        kLlvmConflict, "ROCm");
}

Library::Library(const std::vector<std::string>& files, const SearchPaths& paths) {
  // Prefer a copy that is already loaded. A second copy would bind to the first one's dependencies, which may
  // be of another release.
  for (const std::string& file : files) {
    library_ = platform::SharedLibrary::open(file, platform::LoadMode::already_loaded);
    if (is_open()) return;
  }
  // The first error from a file that exists but does not load, as when one of its dependencies is missing.
  std::string load_error;
  const auto try_folders = [&](const std::vector<std::string>& folders) {
    for (const std::string& file : files) {
      for (const std::string& folder : folders) {
        const std::string path = folder.empty() ? file : format("{}/{}", folder, file);
        std::string error;
        library_ = platform::SharedLibrary::open(path, platform::LoadMode::local, &error);
        if (is_open()) return true;
        const bool is_absent = error.starts_with(path + ": cannot open");
        if (load_error.empty() && !is_absent) load_error = error;
      }
    }
    return false;
  };
  if (try_folders(paths.requested)) return;
  if (load_error.empty() && try_folders(paths.defaults)) return;
  open_error_ = load_error.empty() ? format("cannot find {}", join(files, " or ")) : load_error;
}

std::string Library::folder() const { return library_.folder(); }

SearchPaths Library::sibling_paths() const {
  return is_open() ? SearchPaths{.requested = {folder()}} : SearchPaths{};
}

void Library::require(std::string_view advice) const { check(is_open(), "{}. {}", open_error_, advice); }

void* Library::find(const char* name) const { return name ? library_.find(name) : nullptr; }

}  // namespace taper::detail::gpu
