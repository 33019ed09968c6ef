#include "autograd/plugins.h"

#include <taper/library.h>

#include <map>

#include "base/check.h"
#include "base/mutex.h"
#include "base/platform/files.h"
#include "base/platform/shared_library.h"
#include "base/scoped.h"

namespace taper::library {

std::vector<std::string> load(const std::string& path) {
  using namespace detail;
  return with_error_context(path, [&] {
    platform::check_path(path);
    std::vector<std::string> names;
    const Scoped noting(names_defined(), &names);
    // Without a slash, the name would be looked up among the system's libraries. The library is never closed,
    // because its operators are never removed.
    const std::string file = path.find('/') == std::string::npos ? "./" + path : path;
    std::string reason;
    const auto plugin = platform::SharedLibrary::open(file, platform::LoadMode::local, &reason);
    check(plugin.is_open(), "cannot load the plug-in: {}", reason);
    {
      // Static initializers run only on the first load, so the names that they defined are remembered.
      static constinit Mutex mutex;
      static auto& by_initializers =
          *new std::map<const void*, std::vector<std::string>>;  // Threads may outlive main().
      const std::lock_guard lock(mutex);
      if (!names.empty()) by_initializers[plugin.handle()] = names;
      names = by_initializers[plugin.handle()];
    }
    auto* const entry = plugin.find_function<void()>("taper_define_operators");
    check(entry || !names.empty(),
          "this is no plug-in: it lacks `extern \"C\" void taper_define_operators()`");
    if (entry) entry();
    return names;
  });
}

}  // namespace taper::library
