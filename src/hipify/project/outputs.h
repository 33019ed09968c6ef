// Writing the translator's outputs without ever losing a user's work. Each file is written atomically, and a
// file of the user's that is replaced is kept as a backup.
//
// To recognize its own files, the translator stamps each with a hash of its bytes, as an extended attribute.
// A file that has been edited since then counts as the user's. So does any file on a file system without such
// attributes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail::hipify {

// Who wrote a file's present contents.
enum class Author : uint8_t { user, tree_copy, translation };
Author author_of(const std::string& path);

// Stamps a file that already holds this translation as the translator's own.
void adopt_output(const std::string& path, std::string_view text);

// Both of these return the path of the old file's backup, or an empty string if they made none.

// Backs the old file up unless it is an unedited translation.
std::string write_output(const std::string& path, std::string_view text);
std::string replace_source(const std::string& path, std::string_view text, bool makes_backup);

// A file of the user's that was replaced, and the path at which its old bytes are kept.
struct Backup {
  std::string file;
  std::string copy;
};

// Copies the files below `from` to the same places below `to`, except for Git's and CMake's own folders. A
// copy that is up to date is left alone.
std::vector<Backup> copy_tree(const std::string& from, const std::string& to);

}  // namespace taper::detail::hipify
