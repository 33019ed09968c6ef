#include "backends/cpu/kernels/lapack.h"

#include <cstdlib>
#include <limits>

#include "base/check.h"
#include "base/platform/shared_library.h"

namespace taper::detail::cpu {
namespace {

const char* chosen_library() { return std::getenv("TAPER_LAPACK"); }

platform::SharedLibrary open_lapack() {
  if (chosen_library()) return platform::SharedLibrary::open(chosen_library());
  const auto found = platform::SharedLibrary::open("liblapack.so.3");
  return found.is_open() ? found : platform::SharedLibrary::open("libopenblas.so.0");
}

const platform::SharedLibrary& library() {
  static const platform::SharedLibrary opened = open_lapack();
  return opened;
}

// Returns the letter with which LAPACK's routines for that type begin.
const char* type_prefix(DType dtype) {
  if (dtype == DType::float32) return "s";
  if (dtype == DType::float64) return "d";
  return dtype == DType::complex64 ? "c" : "z";
}

}  // namespace

bool has_lapack() { return library().is_open(); }

void* lapack_routine(DType dtype, std::string_view name) {
  check(has_lapack(),
        "this needs LAPACK, and {} cannot be opened. Install libopenblas0 (Debian, Ubuntu) or openblas "
        "(Fedora, conda), or set TAPER_LAPACK to the library's path. A static executable cannot open it",
        chosen_library() ? chosen_library() : "liblapack.so.3");
  const std::string symbol = format("{}{}_", type_prefix(dtype), name);
  void* routine = library().find(symbol.c_str());
  check(routine != nullptr, "the LAPACK library has no routine {}", symbol);
  return routine;
}

int lapack_int(int64_t count) {
  check(count <= std::numeric_limits<int>::max(),
        "the matrix is too large for LAPACK, which would have to count to {}", count);
  return static_cast<int>(count);
}

}  // namespace taper::detail::cpu
