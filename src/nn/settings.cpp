// Matching a layer's arguments to its signature.
#include <charconv>

#include "nn/module.h"

namespace taper::detail {
namespace {

// As Python writes it, but for a string, which has no quotes.
Value parse_default(std::string_view text) {
  if (text == "None") return {};
  if (text == "True" || text == "False") return text == "True";
  double number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) return text;
  return text.find_first_of(".e") == std::string_view::npos ? Value(static_cast<int64_t>(number))
                                                            : Value(number);
}

}  // namespace

Settings::Settings(std::string_view callee, std::string_view signature, std::span<const Argument> arguments) {
  const auto refuse = [&](const std::string& problem) {
    fail_type("{}: {}. It takes: {}", callee, problem, signature);
  };
  size_t used = 0;
  for (std::string_view rest = signature; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    const std::string_view name = word.substr(0, word.find('='));
    const bool by_place = items.size() < arguments.size() && arguments[items.size()].name.empty();
    const auto given = by_place ? arguments.begin() + std::ssize(items)
                                : std::ranges::find(arguments, name, &Argument::name);
    if (given == arguments.end() && name == word) refuse(format("argument '{}' is missing", name));
    used += given != arguments.end() ? 1 : 0;
    items.emplace_back(name,
                       given != arguments.end() ? given->value : parse_default(word.substr(name.size() + 1)));
  }
  if (used == arguments.size()) return;
  for (const Argument& argument : arguments) {
    if (!argument.name.empty() && !find(argument.name))
      refuse(format("there is no argument '{}'", argument.name));
  }
  refuse("there are too many arguments, or one is given twice");
}

const Value* Settings::find(std::string_view name) const {
  const auto found = std::ranges::find(items, name, &std::pair<std::string, Value>::first);
  return found == items.end() ? nullptr : &found->second;
}

const Value& Settings::operator[](std::string_view name) const {
  const Value* value = find(name);
  check(value != nullptr, "there is no setting '{}'", name);
  return *value;
}

void Settings::set(std::string_view name, Value value) {
  if (!find(name)) items.emplace_back(name, Value());
  *const_cast<Value*>(find(name)) = std::move(value);
}

}  // namespace taper::detail
