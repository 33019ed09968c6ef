// Decoding and splitting text. Taper reads all text as UTF-8.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail {

// The text of a file's contents: all of them but the byte-order mark that some editors put in front of UTF-8.
std::string_view without_byte_order_mark(std::string_view contents);

// A copy of `text` in which each byte that is not part of a valid UTF-8 character has become U+FFFD.
std::string to_valid_utf8(std::string_view text);

// Returns what comes before the first `separator`, or all of `text` if there is none. It removes that part
// and the separator from `text`.
std::string_view take_until(std::string_view& text, char separator);

// The parts between separators. Empty parts are left out.
std::vector<std::string_view> split_text(std::string_view text, char separator);

// A copy of `text` with `to` in place of each `from`, which must not be empty.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Returns nothing unless the whole of `text` is a decimal number that fits in a T.
template <class T>
std::optional<T> parse_decimal(std::string_view text) {
  T value{};
  const char* const end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

}  // namespace taper::detail
