#include "backends/gpu/drivers/library.h"

#include <algorithm>

namespace taper::detail::gpu {
namespace {

using platform::is_library_loaded;

constexpr const char* kOneLlvm =
    "Debian 12's ROCm and OpenCL cannot share a process, and this one has opened {}";

}  // namespace

void check_room_for_rocm() {
  check(!is_library_loaded("-linux-gnu/libamdhip64.so.5") || !is_library_loaded("/libclang-cpp.so.15"),
        kOneLlvm, "OpenCL");
}

void check_room_for_opencl() {
  check(!is_library_loaded("-linux-gnu/libamd_comgr.so.2") || !is_library_loaded("/libLLVM-15."), kOneLlvm,
        "ROCm");
}

Library::Library(const std::vector<std::string>& files, const SearchPaths& places) {
  // A second copy would find the first one's parts under their names, and they may be of another release.
  for (const std::string& file : files) {
    library_ = platform::SharedLibrary::open(file, platform::LoadMode::already_loaded);
    if (is_open()) return;
  }
  std::string cause;
  const auto opens = [&](const std::string& place, const std::string& file) {
    const std::string path = place.empty() ? file : place + "/" + file;
    std::string error;
    library_ = platform::SharedLibrary::open(path, platform::LoadMode::local, &error);
    // That a file is absent is said below. It matters more if one is there and something that it needs is
    // not.
    if (cause.empty() && !error.starts_with(path + ": cannot open")) cause = error;
    return is_open();
  };
  const auto opens_in = [&](const std::vector<std::string>& folders) {
    return std::ranges::any_of(files, [&](const std::string& file) {
      return std::ranges::any_of(folders, [&](const std::string& place) { return opens(place, file); });
    });
  };
  if (opens_in(places.named) || (cause.empty() && opens_in(places.usual))) return;
  problem_ = cause.empty() ? format("cannot find {}", join(files, " or ")) : cause;
}

std::string Library::folder() const { return library_.folder(); }

SearchPaths Library::beside() const { return is_open() ? SearchPaths{.named = {folder()}} : SearchPaths{}; }

void Library::require(std::string_view cure) const { check(is_open(), "{}. {}", problem_, cure); }

void* Library::find(const char* name) const { return name ? library_.find(name) : nullptr; }

}  // namespace taper::detail::gpu
