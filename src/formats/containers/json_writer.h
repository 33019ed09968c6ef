// Writing JSON. All the JSON that Taper writes comes from these functions, and through them from RapidJSON's
// Writer. Each returns one encoded value, which is strict JSON on one line.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace taper::detail {

std::string json_null();
std::string json_boolean(bool value);
std::string json_integer(int64_t value);
std::string json_unsigned(uint64_t value);
// A whole number has no decimals. JSON has no NaN or infinity, so those become null.
std::string json_number(double value);
// Like json_number(), but with exactly that many decimals.
std::string json_fixed(double value, int decimals);
// For a tensor's element, where NaN and infinity must not be lost. Those become the strings "NaN", "Infinity"
// and
// "-Infinity", which Json::real() reads back. A whole number ends in ".0".
std::string json_real(double value);
// Each byte that is not valid UTF-8 becomes U+FFFD.
std::string json_string(std::string_view text);

// An array of values that are already encoded.
std::string json_list(const std::vector<std::string>& encoded);

// An array of the range's items. `encode` returns the JSON of one item.
template <class Range, class Encode>
std::string json_array(const Range& items, Encode encode) {
  std::vector<std::string> encoded;
  for (const auto& item : items) encoded.push_back(encode(item));
  return json_list(encoded);
}

template <class Range>
std::string json_integers(const Range& numbers) {
  return json_array(numbers, json_integer);
}

// Collects the members of an object, and keeps their order.
class JsonObject {
 public:
  // Adds a value that is already encoded.
  JsonObject& encoded(std::string_view key, std::string json);

  JsonObject& add(std::string_view key, std::string_view value) { return encoded(key, json_string(value)); }
  JsonObject& add(std::string_view key, const JsonObject& value) { return encoded(key, value.text()); }
  JsonObject& add(std::string_view key, const std::vector<std::string>& values) {
    return encoded(key, json_array(values, json_string));
  }
  template <class T>
    requires std::is_arithmetic_v<T>
  JsonObject& add(std::string_view key, T value) {
    if constexpr (std::same_as<T, bool>) {
      return encoded(key, json_boolean(value));
    } else if constexpr (std::signed_integral<T>) {
      return encoded(key, json_integer(value));
    } else if constexpr (std::unsigned_integral<T>) {
      return encoded(key, json_unsigned(value));
    } else {
      return encoded(key, json_number(value));
    }
  }
  // Adds all the members of another object.
  JsonObject& add_members(const JsonObject& other);

  std::string text() const;
  // The start of a document that is too large to build in memory: the members so far, and then the opening of
  // an array under `key`. The caller writes the array's items with commas between them, and then "]}".
  std::string text_up_to_array(std::string_view key) const;

 private:
  // Each key and each value is encoded, and they alternate.
  std::vector<std::string> keys_and_values_;
};

}  // namespace taper::detail
