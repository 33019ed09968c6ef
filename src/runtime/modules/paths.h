// The dotted paths that name modules and weights, such as "layer1.0.conv1". The root's path is empty.
#pragma once

#include <string>
#include <string_view>

namespace taper::detail {

// Whether `path` is that module, or something inside it.
inline bool is_within(std::string_view path, std::string_view module) {
  return module.empty() ||
         (path.starts_with(module) && (path.size() == module.size() || path[module.size()] == '.'));
}

inline std::string_view parent_path(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

inline std::string_view last_name(std::string_view path) { return path.substr(path.rfind('.') + 1); }

inline std::string child_path(std::string_view parent, std::string_view name) {
  return parent.empty() ? std::string(name) : std::string(parent).append(".").append(name);
}

}  // namespace taper::detail
