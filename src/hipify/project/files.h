// Finding and reading the files of a project. Unless a function says otherwise, it follows symbolic links,
// and the message of its error leaves the path for the caller to add.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "base/platform/files.h"

namespace taper::detail::hipify {

using platform::FileId;

bool is_file(const std::string& path);
bool is_folder(const std::string& path);
// Returns nothing if the path leads to no file or folder.
std::optional<FileId> file_id(const std::string& path);
// The path without symbolic links. It is returned unchanged if it leads nowhere.
std::string real_path(const std::string& path);

// Everything below `folder` that is not a folder, sorted by name within each folder. The search goes into a
// subfolder only if `enters` says so, and never follows links in a circle. Its errors name the folder.
std::vector<std::string> files_below(const std::string& folder, FunctionRef<bool(const std::string&)> enters);

// Unlike read_file(), this accepts an empty file. It refuses one that is too large for the lexer.
std::string read_source(const std::string& path);
// Whether the path leads to a regular file that holds exactly these bytes.
bool has_contents(const std::string& path, std::string_view contents);

// Also creates the folder's parents. Appends the folders that it created to `created`, outermost first.
void make_folder(const std::string& path, std::vector<std::string>& created);

}  // namespace taper::detail::hipify
