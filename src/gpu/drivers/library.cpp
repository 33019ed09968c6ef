#include "gpu/drivers/library.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "base/shared_library.h"

namespace taper::detail::gpu {
namespace {

std::string folder_under(const char* variable, const char* folder) {
  const char* root = std::getenv(variable);
  return root && *root ? format("{}/{}", root, folder) : "";
}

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

Places cuda_places() { return {folder_under("CUDA_HOME", "lib64"), "/usr/local/cuda/lib64"}; }
Places rocm_places() { return {folder_under("ROCM_PATH", "lib"), "/opt/rocm/lib"}; }

Library::Library(const std::vector<std::string>& files, const Places& places) {
  std::string cause;
  const auto opens = [&](const std::string& path) {
    handle_ = open_shared_library(path.c_str());
    // That a file is absent is said below. It matters more if one is there and something that it needs is
    // not.
    const std::string error = [](const char* text) { return text ? text : ""; }(handle_ ? "" : dlerror());
    if (cause.empty() && !error.starts_with(path + ": cannot open")) cause = error;
    return is_open();
  };
  for (const std::string& file : files) {
    if (!places.first.empty() && opens(places.first + "/" + file)) return;
  }
  // One that is in the first place and does not open is not passed over in silence.
  for (const std::string& file : cause.empty() ? files : std::vector<std::string>()) {
    if (opens(file) || (!places.last.empty() && opens(places.last + "/" + file))) return;
  }
  problem_ = cause.empty() ? format("cannot find {}", join(files, " or ")) : cause;
}

Places Library::beside() const {
  std::array<char, PATH_MAX> folder{};
  return {handle_ && dlinfo(handle_, RTLD_DI_ORIGIN, folder.data()) == 0 ? folder.data() : "", ""};
}

void Library::require(std::string_view cure) const { check(is_open(), "{}. {}", problem_, cure); }

void* Library::find(const char* name) const { return handle_ && name ? dlsym(handle_, name) : nullptr; }

}  // namespace taper::detail::gpu
