// The system's LAPACK, which is opened on first use.
#pragma once

#include <taper/dtype.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace taper::detail::cpu {

bool has_lapack();
// `name` lacks the letter for the type. Where there is no LAPACK, the error names the package.
void* lapack_routine(DType dtype, std::string_view name);
// Refuses a count that LAPACK's 32-bit integers cannot hold.
int lapack_int(int64_t count);

// Passes numbers and letters by reference, as Fortran takes them. Then come `info`, which is returned, and
// the letters' lengths. LAPACK ends the process on an argument that it dislikes, so callers check theirs.
template <class... Arguments>
int lapack(DType dtype, std::string_view name, const Arguments&... arguments) {
  const auto address = []<class T>(const T& argument) -> const void* {
    static_assert(!std::is_same_v<T, int64_t>);
    if constexpr (std::is_pointer_v<T>)
      return argument;
    else
      return &argument;
  };
  int info = 0;
  using Routine = void (*)(decltype(address(arguments))..., int*, size_t, size_t, size_t, size_t);
  reinterpret_cast<Routine>(lapack_routine(dtype, name))(address(arguments)..., &info, 1, 1, 1, 1);
  return info;
}

}  // namespace taper::detail::cpu
