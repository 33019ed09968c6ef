#include "backends/gpu/drivers/library.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "base/shared_library.h"

namespace taper::detail::gpu {
namespace {

bool is_loaded(const char* part) {
  const auto matches = [](dl_phdr_info* library, size_t /*size*/, void* wanted) {
    return std::strstr(library->dlpi_name, *static_cast<const char**>(wanted)) ? 1 : 0;
  };
  return dl_iterate_phdr(matches, static_cast<void*>(&part)) != 0;
}

constexpr const char* kOneLlvm =
    "Debian 12's ROCm and OpenCL cannot share a process, and this one has opened {}";

}  // namespace

void check_room_for_rocm() {
  check(!is_loaded("-linux-gnu/libamdhip64.so.5") || !is_loaded("/libclang-cpp.so.15"), kOneLlvm, "OpenCL");
}

void check_room_for_opencl() {
  check(!is_loaded("-linux-gnu/libamd_comgr.so.2") || !is_loaded("/libLLVM-15."), kOneLlvm, "ROCm");
}

Library::Library(const std::vector<std::string>& files, const SearchPaths& places) {
  // A second copy would find the first one's parts under their names, and they may be of another release.
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    if (is_open()) return;
  }
  std::string cause;
  const auto opens = [&](const std::string& place, const std::string& file) {
    const std::string path = place.empty() ? file : place + "/" + file;
    handle_ = open_shared_library(path.c_str());
    // That a file is absent is said below. It matters more if one is there and something that it needs is
    // not.
    const std::string error = [](const char* text) { return text ? text : ""; }(handle_ ? "" : dlerror());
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

std::string Library::folder() const {
  std::array<char, PATH_MAX> origin{};
  return handle_ && dlinfo(handle_, RTLD_DI_ORIGIN, origin.data()) == 0 ? origin.data() : "";
}

SearchPaths Library::beside() const { return is_open() ? SearchPaths{.named = {folder()}} : SearchPaths{}; }

void Library::require(std::string_view cure) const { check(is_open(), "{}. {}", problem_, cure); }

void* Library::find(const char* name) const { return handle_ && name ? dlsym(handle_, name) : nullptr; }

}  // namespace taper::detail::gpu
