// The model inside an executable that CMake's taper_add_executable() made.
#pragma once

#include <taper/program.h>

namespace taper {
namespace detail {

// Loads a model whose weights stay in `data`. The source that taper_add_executable() generates calls it.
Program load_in_place(void* data, size_t size, const LoadOptions& options);

}  // namespace detail

// Loads the executable's model. The weights stay in the executable's own pages, which all programs loaded in
// this way share. Set `options.mmap` to false to give the program a copy. The weights are compared with their
// checksums only if `options.verify` is set.
Program load_embedded(const LoadOptions& options = {});

}  // namespace taper
