#include "backends/cpu/kernels/lapack.h"

#include <dlfcn.h>

#include <cstdlib>
#include <limits>

#include "base/check.h"
#include "base/shared_library.h"

namespace taper::detail::cpu {
namespace {

const char* chosen_library() { return std::getenv("TAPER_LAPACK"); }

// It is never closed, as it may have threads of its own.
void* library() {
  static void* const handle = [] {
    const auto open = open_shared_library;
    if (chosen_library()) return open(chosen_library());
    void* found = open("liblapack.so.3");
    return found ? found : open("libopenblas.so.0");
  }();
  return handle;
}

}  // namespace

bool has_lapack() { return library() != nullptr; }

void* lapack_routine(DType dtype, std::string_view name) {
  check(has_lapack(),
        "this needs LAPACK, and {} cannot be opened. Install libopenblas0 (Debian, Ubuntu) or openblas "
        "(Fedora, conda), or set TAPER_LAPACK to the library's path. A static executable cannot open it",
        chosen_library() ? chosen_library() : "liblapack.so.3");
  const std::string symbol = format("{}{}_",
                                    dtype == DType::float32     ? "s"
                                    : dtype == DType::float64   ? "d"
                                    : dtype == DType::complex64 ? "c"
                                                                : "z",
                                    name);
  void* routine = dlsym(library(), symbol.c_str());
  check(routine != nullptr, "the LAPACK library has no routine {}", symbol);
  return routine;
}

int lapack_int(int64_t count) {
  check(count <= std::numeric_limits<int>::max(),
        "the matrix is too large for LAPACK, which would have to count to {}", count);
  return static_cast<int>(count);
}

}  // namespace taper::detail::cpu
