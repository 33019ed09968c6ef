// Paths as the translator keeps them: absolute, with slashes, and with no dots, doubled slashes or last
// slash. These functions are lexical, so a symbolic link stays in a path. All but absolute_path() take such
// paths.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace taper::detail::hipify {

// Resolves a relative `path` against `base`. An empty or a relative `base` is resolved against the working
// folder.
std::string absolute_path(std::string_view path, std::string_view base = "");
std::string relative_path(std::string_view path, std::string_view base);
// The form for messages, which is relative if the path lies inside the working folder.
std::string shown_path(const std::string& path);
std::string parent_path(std::string_view path);
std::string file_name(std::string_view path);
// Whether the path is that folder, or lies anywhere below it.
bool is_inside(std::string_view path, std::string_view folder);
bool ends_with_any(std::string_view path, const std::vector<std::string>& endings);

// A list of patterns as in Python's fnmatch, where `*` also matches slashes. A pattern may match a whole
// path, the part of a path below the root, or a folder of either.
class Globs {
 public:
  // A pattern that begins with `root`, or with the root's other name `alias`, is about the part below the
  // root.
  Globs(const std::vector<std::string>& patterns, std::string root, std::string_view alias);

  bool match(const std::string& path) const;
  // Whether one of the patterns is literally this path.
  bool name_exactly(const std::string& path) const;

 private:
  std::string root_;
  std::vector<std::string> whole_patterns_;
  std::vector<std::string> relative_patterns_;
};

// A pattern that matches this path and nothing else.
std::string escape_glob(std::string_view path);

}  // namespace taper::detail::hipify
