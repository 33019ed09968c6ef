// A library for sound that is opened on its first use, so that a host needs it only for the jobs that do.
#pragma once

#include <cstdlib>
#include <string>

#include "base/check.h"
#include "base/platform/shared_library.h"

namespace taper::text {

class SoundLibrary {
 public:
  struct Names {
    const char* job;
    const char* file;
    const char* variable;  // The environment variable that can name another file.
    const char* debian_package;
    const char* other_package;
  };

  // Throws an Error that names the package if the library cannot be opened.
  explicit SoundLibrary(const Names& names) {
    const char* chosen = std::getenv(names.variable);
    file_ = chosen ? chosen : names.file;
    library_ = detail::platform::SharedLibrary::open(file_);
    detail::check(
        library_.is_open(),
        "{} needs {}, which cannot be opened. Install {} (Debian, Ubuntu) or {} (Fedora, conda), or "
        "set {} to the library's path",
        names.job, file_, names.debian_package, names.other_package, names.variable);
  }

  template <class Function>
  Function* function(const char* symbol) const {
    Function* found = library_.find_function<Function>(symbol);
    detail::check(found != nullptr, "{} has no function {}", file_, symbol);
    return found;
  }

 private:
  std::string file_;
  detail::platform::SharedLibrary library_;
};

}  // namespace taper::text
