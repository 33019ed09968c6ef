// Calls into the system's LAPACK library, which is opened on first use.
#pragma once

#include <taper/dtype.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace taper::detail::cpu {

bool has_lapack();
// Returns the address of a routine. `name` leaves out the letter for the type, as "getrf" does. If there is
// no LAPACK, it throws an Error that says which package to install.
void* lapack_routine(DType dtype, std::string_view name);
// Converts a count to LAPACK's 32-bit integer, and throws an Error if it does not fit.
int lapack_int(int64_t count);

// Calls a routine, and returns its `info`. As Fortran requires, numbers and letters are passed by reference,
// and the lengths of the letter arguments follow `info`. LAPACK ends the process on an invalid argument, so
// callers must check theirs first.
template <class... Arguments>
int lapack(DType dtype, std::string_view name, const Arguments&... arguments) {
  const auto address = []<class T>(const T& argument) -> const void* {
    static_assert(!std::is_same_v<T, int64_t>, "convert it with lapack_int()");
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
