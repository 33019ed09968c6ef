// Compiled kernels on disk, both in the cache and in the directories that `taper compile` writes. A kernel is
// two files: its source and its binary. The source's last line is a comment with the format's version and the
// binary's checksum.
#pragma once

#include "backends/gpu/driver.h"

namespace taper::detail::gpu {

// Returns the kernel whose source is the dialect's prelude followed by `body`. It is loaded from the
// settings' kernel directory or cache if one has exactly that source. Otherwise it is compiled and written to
// the cache.
Handle load_or_compile(Driver& driver, Device::Type dialect, const std::string& name, const std::string& body,
                       const taper::gpu::Settings& settings);

// These take an architecture such as "sm_90" or "gfx942", and need no device.
Device::Type dialect_of(const std::string& architecture);
std::string compile_for(const Source& source, const std::string& architecture);

// The name of a kernel's files without their extensions: the kernel's name and a checksum of its source.
std::string stem_of(const Source& source);
// Writes both files, and creates the directory if need be.
void write_kernel(const std::string& directory, Device::Type dialect, const Source& source,
                  const std::string& binary);
// Returns the binary, or nothing if a file is missing or damaged, or belongs to a different source.
std::optional<std::string> read_kernel(const std::string& directory, Device::Type dialect,
                                       const Source& source);
std::string source_path(const std::string& directory, Device::Type dialect, const Source& source);

}  // namespace taper::detail::gpu
