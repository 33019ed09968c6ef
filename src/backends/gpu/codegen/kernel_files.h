// Compiled kernels on disk, in the cache and in what `taper compile` writes. Each is a source file and a
// binary. The source's last line has the format's version and the binary's checksum.
#pragma once

#include "backends/gpu/driver.h"

namespace taper::detail::gpu {

// From a file if one has just this source, and otherwise compiled and kept. `body` lacks the dialect's
// prelude.
Handle obtain_function(Driver& driver, Device::Type dialect, const std::string& name, const std::string& body,
                       const taper::gpu::Settings& settings);

// For an architecture such as "sm_90" or "gfx942".
Device::Type dialect_of(const std::string& architecture);
std::string compile_for(const Source& source, const std::string& architecture);

// The name of a kernel's files, without their endings.
std::string stem_of(const Source& source);
// It makes the directory.
void write_kernel(const std::string& directory, Device::Type dialect, const Source& source,
                  const std::string& binary);
// Nothing if a file is missing, is damaged, or is of another source.
std::optional<std::string> read_kernel(const std::string& directory, Device::Type dialect,
                                       const Source& source);
std::string source_path(const std::string& directory, Device::Type dialect, const Source& source);

}  // namespace taper::detail::gpu
