// Finding, reading and writing the files of a project. Paths are absolute, and errors leave naming them to
// the caller.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/function_ref.h"

namespace taper::detail::hipify {

inline constexpr size_t kMostFiles = 2'000'000;  // That one walk may meet.

// These follow symbolic links.
bool is_file(const std::string& path);
bool is_folder(const std::string& path);
// The same for every path that leads to one file or folder. Empty if there is none.
std::string identity(const std::string& path);
// Without symbolic links, if it is there.
std::string real_path(const std::string& path);

// All but the folders below `folder`, in order. It follows symbolic links, but not round in a circle.
std::vector<std::string> files_below(const std::string& folder, FunctionRef<bool(const std::string&)> enters);

std::string read_source(const std::string& path);
// Whether the file is there, with just these bytes.
bool holds(const std::string& path, std::string_view text);
// With its parents. Adds those that it made to `made`, outermost first.
void make_folder(const std::string& path, std::vector<std::string>& made);

// Each file that hipify writes gets a hash of its bytes as an extended attribute. A file that has been edited
// since, or lies where there are no such attributes, counts as the user's.
enum class Origin : uint8_t { user, copy, translation };
Origin origin_of(const std::string& path);
// For a file that holds this translation already.
void adopt_output(const std::string& path, std::string_view text);

// A file of the user's that was replaced, and where its bytes are kept.
struct Backup {
  std::string file, copy;
};

// These two write atomically. They return the path of the old file's backup, or nothing if it needed none.

// It keeps any old file but an unedited translation.
std::string write_output(const std::string& path, std::string_view text);
// It keeps the old file if told to.
std::string replace_source(const std::string& path, std::string_view text, bool keeps);

// Makes `to` hold the files of `from`, but for Git's and CMake's own folders.
std::vector<Backup> copy_tree(const std::string& from, const std::string& to);

}  // namespace taper::detail::hipify
