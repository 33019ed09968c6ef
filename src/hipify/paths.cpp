#include "hipify/paths.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

std::string replaced(std::string_view text, std::string_view old_part, std::string_view new_part) {
  std::string result;
  for (size_t at = 0; (at = text.find(old_part)) != std::string_view::npos;
       text.remove_prefix(at + old_part.size()))
    result.append(text.substr(0, at)).append(new_part);
  return std::move(result.append(text));
}

std::string_view below(std::string_view path, std::string_view folder) {
  return path.substr(std::min(path.size(), folder == "/" ? 1 : folder.size() + 1));
}

}  // namespace

std::string hip_folder_path(std::string_view relative) {
  return replaced(replaced(replaced(relative, "cuda", "hip"), "CUDA", "HIP"), "THC", "THH");
}

std::string hip_file_path(std::string_view relative, Naming naming) {
  const bool stays = naming == Naming::pytorch &&
                     (relative.starts_with("torch/") || relative.starts_with("third_party/nvfuser/") ||
                      relative.starts_with("tools/autograd/templates/"));
  if (stays || naming == Naming::in_place) return std::string(relative);
  const std::string_view folder = relative.substr(0, relative.rfind('/') + 1),
                         name = relative.substr(folder.size());
  // The dots that begin a name begin no extension.
  const size_t dot = name.rfind('.') > name.find_first_not_of('.') ? name.rfind('.') : name.size();
  const std::string_view extension = name.substr(std::min(dot, name.size()));
  std::string new_folder = hip_folder_path(folder), stem = hip_folder_path(name.substr(0, dot));
  if (folder == "caffe2/core/") stem = replaced(replaced(name.substr(0, dot), "cuda", "hip"), "CUDA", "HIP");
  if (naming == Naming::pytorch && new_folder == folder) new_folder += "hip/";
  if (naming == Naming::extension && new_folder == folder && name.substr(0, dot) == stem &&
      extension != ".cu")
    stem += "_hip";
  return new_folder + stem + std::string(extension == ".cu" ? ".hip" : extension);
}

std::string absolute_path(std::string_view path, std::string_view base) {
  check(path.find('\0') == std::string_view::npos, "the path holds a null character");
  std::string result;
  if (char here[PATH_MAX]; !path.starts_with('/')) {
    check(!base.empty() || getcwd(here, sizeof here), "cannot find the working folder");
    result = base.empty() ? absolute_path(here) : absolute_path(base);
    if (result == "/") result.clear();
  }
  for (size_t at = 0, end = 0; at < path.size(); at = end + 1) {
    end = std::min(path.find('/', at), path.size());
    const std::string_view part = path.substr(at, end - at);
    if (part == "..") {
      result.resize(std::min(result.rfind('/'), result.size()));
    } else if (!part.empty() && part != ".") {
      result.append("/").append(part);
    }
  }
  return result.empty() ? "/" : result;
}

std::string relative_path(std::string_view path, std::string_view base) {
  std::string up;
  for (; !is_inside(path, base); base = parent_path(base)) up += "../";
  return up.append(below(path, base));
}

std::string shown_path(const std::string& path) {
  const std::string here = absolute_path("");
  return is_inside(path, here) && here != "/" ? relative_path(path, here) : path;
}

std::string_view parent_path(std::string_view path) {
  return path.substr(0, std::max<size_t>(path.rfind('/'), 1));
}

bool is_inside(std::string_view path, std::string_view folder) {
  return folder == "/" ||
         (path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/'));
}

std::string with_slashes(std::string_view path) { return replaced(path, "\\", "/"); }

bool ends_with_any(std::string_view path, const std::vector<std::string>& endings) {
  return std::ranges::any_of(endings, [&](const std::string& ending) { return path.ends_with(ending); });
}

Globs::Globs(const std::vector<std::string>& patterns, std::string root, std::string_view alias)
    : root_(std::move(root)) {
  for (const std::string& written : patterns) {
    std::string pattern = with_slashes(written);
    while (pattern.starts_with("./")) pattern.erase(0, 2);
    while (pattern.size() > 1 && pattern.ends_with('/')) pattern.pop_back();
    // The root's own name is no pattern, whatever brackets it has.
    const bool is_alias =
        is_inside(pattern, alias) && (!is_inside(pattern, root_) || alias.size() > root_.size());
    if (is_alias || is_inside(pattern, root_)) {
      const std::string_view rest = below(pattern, is_alias ? alias : root_);
      below_.emplace_back(rest.empty() ? "*" : rest);
    } else if (!pattern.empty()) {
      whole_.push_back(pattern);
      if (!pattern.starts_with('/')) below_.push_back(pattern);
    }
  }
}

bool Globs::match(const std::string& path) const {
  const auto matches = [](const std::vector<std::string>& patterns, const char* text) {
    return std::ranges::any_of(patterns, [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), text, FNM_NOESCAPE) == 0 ||
             (!pattern.ends_with('*') && fnmatch((pattern + "/*").c_str(), text, FNM_NOESCAPE) == 0);
    });
  };
  return matches(whole_, path.c_str()) ||
         (is_inside(path, root_) && matches(below_, below(path, root_).data()));
}

bool Globs::name(const std::string& path) const {
  return std::ranges::count(whole_, path) > 0 ||
         (is_inside(path, root_) && std::ranges::count(below_, below(path, root_)) > 0);
}

}  // namespace taper::detail::hipify
