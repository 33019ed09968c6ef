#include "hipify/project/paths.h"

#include <algorithm>
#include <filesystem>

#include "base/check.h"
#include "base/platform/files.h"
#include "hipify/names/file_names.h"

namespace taper::detail::hipify {
namespace {

namespace fs = std::filesystem;

// The rest of a path or a pattern that begins with `folder`.
std::string part_below(std::string_view path, std::string_view folder) {
  const size_t start = folder == "/" ? 1 : folder.size() + 1;
  return std::string(path.substr(std::min(path.size(), start)));
}

void remove_last_slashes(std::string& path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
}

// Whether a pattern matches the path or one of its folders.
bool any_matches(const std::vector<std::string>& patterns, const std::string& path) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return platform::matches_glob(pattern, path) ||
           (!pattern.ends_with('*') && platform::matches_glob(pattern + "/*", path));
  });
}

}  // namespace

std::string absolute_path(std::string_view path, std::string_view base) {
  platform::check_path(path);
  fs::path full = path;
  if (full.is_relative()) {
    platform::check_path(base);
    full = fs::path(base) / full;
  }
  if (full.is_relative()) {
    std::error_code error;
    full = fs::current_path(error) / full;
    check(!error, "cannot find the working folder");
  }
  std::string normal = full.lexically_normal().generic_string();
  remove_last_slashes(normal);
  return normal;
}

std::string relative_path(std::string_view path, std::string_view base) {
  return fs::path(path).lexically_relative(base).generic_string();
}

std::string shown_path(const std::string& path) {
  const std::string here = absolute_path("");
  return is_inside(path, here) && here != "/" ? relative_path(path, here) : path;
}

std::string parent_path(std::string_view path) { return fs::path(path).parent_path().generic_string(); }

std::string file_name(std::string_view path) { return fs::path(path).filename().string(); }

bool is_inside(std::string_view path, std::string_view folder) {
  if (folder == "/") return true;
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

bool ends_with_any(std::string_view path, const std::vector<std::string>& endings) {
  return std::ranges::any_of(endings, [&](const std::string& ending) { return path.ends_with(ending); });
}

Globs::Globs(const std::vector<std::string>& patterns, std::string root, std::string_view alias)
    : root_(std::move(root)) {
  for (const std::string& written : patterns) {
    std::string pattern = with_slashes(written);
    while (pattern.starts_with("./")) pattern.erase(0, 2);
    remove_last_slashes(pattern);
    // The root is cut off the pattern, since brackets or stars in the root's own name must not act as a
    // pattern.
    const bool is_in_root = is_inside(pattern, root_);
    const bool is_in_alias = is_inside(pattern, alias) && (!is_in_root || alias.size() > root_.size());
    if (is_in_root || is_in_alias) {
      const std::string rest = part_below(pattern, is_in_alias ? alias : root_);
      relative_patterns_.push_back(rest.empty() ? "*" : rest);
    } else if (!pattern.empty()) {
      whole_patterns_.push_back(pattern);
      if (!pattern.starts_with('/')) relative_patterns_.push_back(pattern);
    }
  }
}

bool Globs::match(const std::string& path) const {
  if (any_matches(whole_patterns_, path)) return true;
  return is_inside(path, root_) && any_matches(relative_patterns_, part_below(path, root_));
}

bool Globs::name_exactly(const std::string& path) const {
  if (std::ranges::count(whole_patterns_, path) > 0) return true;
  return is_inside(path, root_) && std::ranges::count(relative_patterns_, part_below(path, root_)) > 0;
}

std::string escape_glob(std::string_view path) {
  std::string glob;
  for (const char c : path) {
    const bool is_special = c == '*' || c == '?' || c == '[';
    glob += is_special ? std::string{'[', c, ']'} : std::string{c};
  }
  return glob;
}

}  // namespace taper::detail::hipify
