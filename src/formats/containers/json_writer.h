// Writing JSON as text.
#pragma once

#include <cmath>

#include "base/check.h"
#include "formats/containers/json.h"

namespace taper::detail {

// A number that is not finite is null.
inline std::string json_number(double value) {
  if (!std::isfinite(value)) return "null";
  return value == std::floor(value) && std::abs(value) < 1e18 ? show_fixed(value, 0) : show_digits(value, 9);
}

// `encode` gives the JSON of an item.
template <class Range, class Encode>
std::string json_array(const Range& items, Encode encode) {
  std::string text = "[";
  for (const auto& item : items) text.append(text.size() > 1 ? ", " : "").append(encode(item));
  return text + "]";
}

template <class Range>
std::string json_integers(const Range& numbers) {
  return "[" + join(numbers) + "]";
}

class JsonObject {
 public:
  JsonObject& encoded(std::string_view key, std::string_view json) {
    text_.append(text_.empty() ? "" : ", ").append(json_string(key)).append(": ").append(json);
    return *this;
  }
  JsonObject& add(std::string_view key, std::string_view value) { return encoded(key, json_string(value)); }
  JsonObject& add(std::string_view key, const JsonObject& value) { return encoded(key, value.text()); }
  JsonObject& add(std::string_view key, const std::vector<std::string>& values) {
    return encoded(key, json_array(values, json_string));
  }
  template <class T>
    requires std::is_arithmetic_v<T>
  JsonObject& add(std::string_view key, T value) {
    if constexpr (std::is_same_v<T, bool>) return encoded(key, value ? "true" : "false");
    return encoded(key,
                   std::is_integral_v<T> ? std::to_string(value) : json_number(static_cast<double>(value)));
  }

  const std::string& members() const { return text_; }
  std::string text() const { return "{" + text_ + "}"; }

 private:
  std::string text_;
};

}  // namespace taper::detail
