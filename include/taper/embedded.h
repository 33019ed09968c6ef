// The model inside an executable that CMake's taper_add_executable() made.
#pragma once

#include <taper/program.h>

namespace taper {
namespace detail {

Program load_in_place(void* data, size_t size, const LoadOptions& options);

}  // namespace detail

// Its weights are the executable's own pages, which all such programs share. They are compared with their
// checksums only with `verify`. With `mmap` false the program has a copy.
Program load_embedded(const LoadOptions& options = {});

}  // namespace taper
