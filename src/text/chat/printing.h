// Values as text, to the byte as Python writes them. What is made of marked bytes stays marked.
#pragma once

#include "text/chat/value.h"

namespace taper::text::jinja {

// Appends Python's str() of the value, which is nothing for an undefined one.
void print(const Value& value, Text& out);
// Returns str() of the value, as a string.
Value stringify(const Value& value);

// The arguments of json.dumps().
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent = {};
  Text item_separator = Text(", ");
  Text key_separator = Text(": ");
};
Text to_json(const Value& value, const JsonStyle& style);

// `pattern % values`, and `pattern.format(...)`.
Text format_with_percent(const Text& pattern, const Value& values);
Text format_with_braces(const Text& pattern, const Arguments& arguments);

}  // namespace taper::text::jinja
