#include "formats/pt2/print_calls.h"

#include <charconv>

#include "op_args.h"

namespace taper::detail {
namespace {

// Returns the argument for "{}", "{0}" or "{name}". `next` counts the fields of the first kind.
const Value& field_value(std::string_view field, size_t& next, std::span<const Argument> arguments) {
  size_t position = field.empty() ? next++ : arguments.size();
  std::from_chars(field.data(), field.data() + field.size(), position);
  if (position < arguments.size() && arguments[position].name.empty()) return arguments[position].value;
  const auto named = std::ranges::find(arguments, field, &Argument::name);
  check(!field.empty() && named != arguments.end(),
        "the text to print has a field '{}', but no such argument", field);
  return named->value;
}

}  // namespace

Node print_node(std::string_view text, const Value& value, std::string_view spec) {
  const std::array arguments{Argument{"", text}, Argument{"", value}, Argument{"", spec}};
  return {&op_print_value::op, bind_arguments(op_print_value::op, arguments)};
}

std::vector<Node> print_nodes(std::string_view pattern, std::span<const Argument> arguments) {
  std::vector<Node> nodes;
  std::string text;
  size_t next = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const bool is_escaped = pattern.substr(i, 2) == "{{" || pattern.substr(i, 2) == "}}";
    if (is_escaped || pattern[i] != '{') {
      text += pattern[i];
      if (is_escaped) ++i;
      continue;
    }
    const size_t end = pattern.find('}', i);
    check(end != std::string_view::npos, "the text to print has a brace that is never closed");
    const std::string_view field = pattern.substr(i + 1, end - i - 1);
    const Value& value = field_value(field.substr(0, field.find_first_of("!:")), next, arguments);
    if (value.is<Tensor>() || value.is<Scalar>()) {  // Only a run knows the value.
      const std::string_view spec = field.substr(std::min(field.find(':'), field.size()));
      nodes.push_back(print_node(text, value, spec));
      text.clear();
    } else {
      text += value.is<std::string>() ? value.get<std::string>() : to_string(value);
    }
    i = end;
  }
  nodes.push_back(print_node(text + "\n"));
  return nodes;
}

}  // namespace taper::detail
