// What the functions of the text library's C API share.
#pragma once

#include <taper/text.h>
#include <taper/text/c_api.h>

#include "capi/boundary.h"

struct taper_text_model {
  taper::text::Model model;
  std::string task = to_string(model.task());
};

namespace taper::detail::capi {

inline const text::Model& model_of(const taper_text_model* handle) { return given(handle, "model")->model; }

inline std::vector<std::string> to_strings(const char* const* texts, size_t count, const char* name) {
  std::vector<std::string> strings;
  for (const char* one : given(texts, count, name)) {
    if (!one) fail_type("'{}' has NULL at index {}", name, strings.size());
    strings.emplace_back(one);
  }
  return strings;
}

inline const char* or_empty(const char* text) { return text ? text : ""; }

// Zero means that an option is not set.
template <class T>
std::optional<T> unless_zero(T value) {
  return value == T{} ? std::nullopt : std::optional(value);
}

}  // namespace taper::detail::capi
