// Reads a short text from left to right, for the small grammars of schemas and operators' arguments.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <limits>
#include <string_view>

#include "base/check.h"
#include "base/function_ref.h"

namespace taper::detail {

// Every method but until() first skips white space. Text that is not as expected raises an Error.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  bool at_end() {
    skip_spaces();
    return rest_.empty();
  }
  void expect_end() { check(at_end(), "expected nothing more, but found '{}'", rest_); }

  // Consumes `token` if it comes next, and returns whether it did.
  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) { check(take(token), "expected '{}' before '{}'", token, rest_); }

  // Consumes letters, digits, underscores and the characters of `more`. The result may be empty.
  std::string_view word(std::string_view more = "") {
    skip_spaces();
    const auto is_part = [&](char c) {
      return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' ||
             more.find(c) != std::string_view::npos;
    };
    return cut(std::ranges::find_if_not(rest_, is_part) - rest_.begin());
  }

  // Consumes a number that fits T. A float may be "inf" or "nan".
  template <class T>
  T number() {
    const std::string_view text = word("+-.");
    const char* const last = text.data() + text.size();
    T value{};
    const auto [end, error] = std::from_chars(text.data(), last, value);
    check(end == last && error == std::errc(), "expected a number from {} to {}, but found '{}'",
          std::numeric_limits<T>::lowest(), std::numeric_limits<T>::max(), text);
    return value;
  }

  // Consumes everything through the next `token`, and returns what stood before it.
  std::string_view until(std::string_view token) {
    const std::string_view text = cut(std::min(rest_.find(token), rest_.size()));
    expect(token);
    return text;
  }

  // Calls `read_item` for each item of a list with commas, and then consumes `end`.
  void list(std::string_view end, FunctionRef<void()> read_item) {
    if (take(end)) return;
    read_item();
    while (take(",")) read_item();
    expect(end);
  }

 private:
  void skip_spaces() { cut(std::min(rest_.find_first_not_of(" \n\t"), rest_.size())); }

  std::string_view cut(size_t count) {
    const std::string_view head = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return head;
  }

  std::string_view rest_;
};

}  // namespace taper::detail
