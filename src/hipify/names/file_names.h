// The names that translated files and their folders get. They follow PyTorch's hipify.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace taper::detail::hipify {

// Except with `in_place`, .cu becomes .hip, and cuda, CUDA and THC become hip, HIP and THH in folders and
// stems.
enum class Naming : uint8_t {
  // For a PyTorch extension. If the path has not changed, its stem gains _hip. A file with nothing to
  // translate
  // gets no output.
  extension,
  // For PyTorch's own tree. If the folder has not changed, it gains hip/. Some folders are translated in
  // place.
  pytorch,
  // The output is a separate tree, so a path needs no further change.
  mirror,
  // The translation replaces the source, which is kept as .prehip.
  in_place,
};

// Both take a path that is relative to the project's root.
std::string hip_file_path(std::string_view relative, Naming naming);
std::string hip_folder_path(std::string_view relative);

// Turns backslashes into slashes, for paths that were written on Windows.
std::string with_slashes(std::string_view path);

}  // namespace taper::detail::hipify
