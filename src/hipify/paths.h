// The names of translated files, and the globs that choose their sources.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail::hipify {

// In all but the last, .cu becomes .hip, and cuda, CUDA and THC become hip, HIP and THH in folders and stems.
enum class Naming : uint8_t {
  extension,  // A name that is still the same gains _hip. A file with nothing to translate gets no output.
  pytorch,    // A folder that is still the same gains hip/, as in PyTorch's own tree. Parts of that are in
              // place.
  mirror,     // Nothing more, as the output is another tree.
  in_place,   // The source is replaced, and kept as .prehip.
};

std::string hip_file_path(std::string_view relative, Naming naming);
std::string hip_folder_path(std::string_view relative);

// These are lexical: a symbolic link stays in a path. All but the first take and give what it gives.

// Without dots, doubled slashes or a last slash. A relative `base` is in the working folder.
std::string absolute_path(std::string_view path, std::string_view base = "");
std::string relative_path(std::string_view path, std::string_view base);
// Relative, if it is inside the working folder.
std::string shown_path(const std::string& path);
std::string_view parent_path(std::string_view path);
// Or is that folder.
bool is_inside(std::string_view path, std::string_view folder);
std::string with_slashes(std::string_view path);
bool ends_with_any(std::string_view path, const std::vector<std::string>& endings);

// As Python's fnmatch: `*` matches slashes too. A pattern may match the whole path, the part below the root,
// or a folder of either. One that begins with `root` or `alias` is about what lies below the root.
class Globs {
 public:
  Globs(const std::vector<std::string>& patterns, std::string root, std::string_view alias);
  bool match(const std::string& path) const;
  // Whether a pattern is that very path.
  bool name(const std::string& path) const;

 private:
  std::string root_;
  std::vector<std::string> whole_, below_;
};

}  // namespace taper::detail::hipify
