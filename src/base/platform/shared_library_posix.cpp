// Shared libraries on POSIX systems. dlinfo() and dl_iterate_phdr() are as the GNU C library has them.
#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>
#include <cstring>

#include "base/check.h"
#include "base/platform/shared_library.h"

namespace taper::detail::platform {

SharedLibrary SharedLibrary::open(const std::string& name, LoadMode mode, std::string* error) {
  SharedLibrary library;
  library.handle_ = load_library(name.c_str(), mode);
  if (!library.is_open() && error) {
    const char* reason = dlerror();
    *error = reason ? reason : "this executable is static";
  }
  return library;
}

std::string SharedLibrary::folder() const {
  std::array<char, PATH_MAX> origin{};
  if (!is_open() || dlinfo(handle_, RTLD_DI_ORIGIN, origin.data()) != 0) return "";
  return origin.data();
}

void* SharedLibrary::find(const char* symbol) const { return is_open() ? dlsym(handle_, symbol) : nullptr; }

std::string path_of_library_at(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 ? info.dli_fname : "";
}

std::string path_beside_taper(std::string_view name) {
  static constexpr char kInsideTaper = 0;
  const std::string own = path_of_library_at(&kInsideTaper);
  return format("{}lib{}.so", own.substr(0, own.rfind('/') + 1), name);
}

bool is_library_loaded(const char* part) {
  const auto matches = [](dl_phdr_info* library, size_t /*size*/, void* wanted) {
    return std::strstr(library->dlpi_name, *static_cast<const char**>(wanted)) ? 1 : 0;
  };
  return dl_iterate_phdr(matches, static_cast<void*>(&part)) != 0;
}

}  // namespace taper::detail::platform
