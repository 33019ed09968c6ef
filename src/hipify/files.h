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
// Atomically, but without waiting for the disk, which would take longer than all else: an output can be made
// again.
void write_output(const std::string& path, std::string_view text);
// Atomically, and to the disk, with the permissions of `like`.
void write_for_good(const std::string& path, std::string_view text, const std::string& like);
// Copies what `to` lacks or has only in an older form, but for Git's and CMake's own folders.
void copy_tree(const std::string& from, const std::string& to);

}  // namespace taper::detail::hipify
