#include "autograd/plugins.h"

#include <dlfcn.h>
#include <taper/library.h>

#include <map>

#include "base/check.h"
#include "base/mutex.h"
#include "base/scoped.h"
#include "base/shared_library.h"

namespace taper::library {

std::vector<std::string> load(const std::string& path) {
  using namespace detail;
  return about(path, [&] {
    check(path.find('\0') == std::string::npos, "the path holds a null character");
    std::vector<std::string> names;
    const Scoped noting(names_defined(), &names);
    // Without a slash, the name would be looked up among the system's libraries. The library is never closed,
    // because its operators are never removed.
    void* handle = open_shared_library((path.find('/') == std::string::npos ? "./" + path : path).c_str());
    if (const char* why = dlerror(); !handle)
      fail("cannot load the plug-in: {}", why ? why : "this executable is static");
    {
      // Static initializers run only on the first load, so the names that they defined are remembered.
      static constinit Mutex mutex;
      static auto& by_initializers =
          *new std::map<void*, std::vector<std::string>>;  // Threads may outlive main().
      const std::lock_guard lock(mutex);
      if (!names.empty()) by_initializers[handle] = names;
      names = by_initializers[handle];
    }
    const auto entry = reinterpret_cast<void (*)()>(dlsym(handle, "taper_define_operators"));
    check(entry || !names.empty(),
          "this is no plug-in: it lacks `extern \"C\" void taper_define_operators()`");
    if (entry) entry();
    return names;
  });
}

}  // namespace taper::library
