// Binding a layer's positional and keyword arguments to its typed options.
#include <taper/nn/layer.h>

#include <algorithm>

#include "base/check.h"

namespace taper::detail {
namespace {

bool is_none_argument(const nn::Argument& given) {
  const auto* tensor = std::get_if<Tensor>(&given.value);
  return tensor ? !tensor->defined() : std::holds_alternative<std::monostate>(given.value);
}

// Each assign() returns whether the argument has a type that the variable can take.

template <class T>
bool assign_exactly(const nn::Argument& given, T& variable) {
  const T* value = std::get_if<T>(&given.value);
  if (value) variable = *value;
  return value != nullptr;
}

template <class T>
bool assign(const nn::Argument& given, T& variable) {
  if constexpr (std::is_arithmetic_v<T>) {
    const auto* number = std::get_if<Scalar>(&given.value);
    if (!number || (std::is_same_v<T, int64_t> && !number->is_integer() && !number->is_bool())) return false;
    variable = number->to<T>();
    return true;
  } else {
    return assign_exactly(given, variable);
  }
}

bool assign(const nn::Argument& given, Shape& variable) {
  int64_t size = 0;
  if (!assign(given, size)) return assign_exactly(given, variable);
  variable = Shape{size};
  return true;
}

bool assign(const nn::Argument& given, nn::Padding& variable) {
  return assign(given, variable.emplace<Shape>()) || assign(given, variable.emplace<std::string>());
}

bool assign(const nn::Argument& given, Device& variable) {
  const auto* name = std::get_if<std::string>(&given.value);
  if (name) variable = Device(*name);
  return name != nullptr;
}

template <class T>
bool assign(const nn::Argument& given, std::optional<T>& variable) {
  return assign(given, variable.emplace());
}

// None empties an optional, a tensor or a list, and is false as a flag. It is no number, text or padding.
template <class T>
bool assign_none(T& variable) {
  variable = T();
  return !std::is_same_v<T, int64_t> && !std::is_same_v<T, double> && !std::is_same_v<T, std::string> &&
         !std::is_same_v<T, nn::Padding>;
}

// Returns a default as Python writes it, but for a string, which gets no quotes.
template <class T>
std::string show_default(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value ? "True" : "False";
  } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    return format("{}", value);
  } else if constexpr (std::is_same_v<T, Shape>) {
    return value.empty() ? "None" : join(value, ",");
  } else if constexpr (std::is_same_v<T, nn::Padding>) {
    return std::visit([](const auto& held) { return show_default(held); }, value);
  } else if constexpr (std::is_same_v<T, std::optional<double>>) {
    return value ? show_default(*value) : "None";
  } else {
    return "None";
  }
}

}  // namespace

ArgumentBinder& ArgumentBinder::required(const char* name, Variable variable) {
  entries_.push_back({name, variable, true});
  return *this;
}

ArgumentBinder& ArgumentBinder::optional(const char* name, Variable variable) {
  entries_.push_back({name, variable, false});
  return *this;
}

std::string ArgumentBinder::signature() const {
  std::vector<std::string> words;
  for (const auto& [name, variable, is_required] : entries_) {
    const std::string value = std::visit([](const auto* held) { return show_default(*held); }, variable);
    words.push_back(is_required ? name : format("{}={}", name, value));
  }
  return join(words, " ");
}

void ArgumentBinder::bind(std::string_view callee, const std::vector<nn::Argument>& arguments) const {
  // No variable is assigned until all arguments are matched, so that the signature shows the defaults.
  const auto refuse = [&](const std::string& problem) {
    fail_type("{}: {}. It takes: {}", callee, problem, signature());
  };
  std::vector<const nn::Argument*> matched(entries_.size());
  for (size_t position = 0; position < arguments.size(); ++position) {
    const nn::Argument& argument = arguments[position];
    size_t index = position;
    if (!argument.name.empty()) {
      index = std::ranges::find(entries_, argument.name, &Entry::name) - entries_.begin();
      if (index == entries_.size()) refuse(format("there is no argument '{}'", argument.name));
    }
    if (index >= entries_.size()) refuse("there are too many arguments");
    if (matched[index]) refuse(format("argument '{}' is given twice", entries_[index].name));
    matched[index] = &argument;
  }
  for (size_t i = 0; i < entries_.size(); ++i) {
    const bool is_missing = !matched[i] || is_none_argument(*matched[i]);
    if (entries_[i].is_required && is_missing) refuse(format("argument '{}' is missing", entries_[i].name));
  }
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!matched[i]) continue;
    const nn::Argument& given = *matched[i];
    const auto assign_to = [&](auto* variable) {
      return is_none_argument(given) ? assign_none(*variable) : assign(given, *variable);
    };
    if (!std::visit(assign_to, entries_[i].variable))
      fail_type("{}: argument '{}' has the wrong type", callee, entries_[i].name);
  }
}

}  // namespace taper::detail
