#include "text/tokenizer/settings.h"

#include <algorithm>

#include "base/cancel.h"

namespace taper::text::tokenization {
namespace {

void collect_steps(const Json& step, std::string_view list, std::vector<Json>& steps) {
  if (text_of(step["type"]) == "Sequence") {
    for (const Json& inner : step[list].items()) collect_steps(inner, list, steps);
    return;
  }
  check(steps.size() < kMaxSteps, "'{}' has more than {} steps", list, kMaxSteps);
  steps.push_back(step);
}

}  // namespace

std::string_view text_of(const Json& value) {
  check_utf8(value.string(), value.name());
  return value.string();
}

std::string_view character_of(const Json& value) {
  const std::string_view text = text_of(value);
  check(count_characters(text) == 1, "'{}' must be one character, not '{}'", value.name(), text);
  return text;
}

Token id_of(const Json& value) {
  const int64_t id = value.integer();
  check(id >= 0 && id <= kMaxTokenId, "a token's id must be from 0 to {}, not {}", kMaxTokenId, id);
  return static_cast<Token>(id);
}

size_t count_of(const Json& value) {
  check(value.integer() >= 0, "'{}' must not be negative, but is {}", value.name(), value.integer());
  return static_cast<size_t>(value.integer());
}

size_t choice_of(const Json& value, std::initializer_list<std::string_view> names) {
  const auto* const found = std::ranges::find(names, text_of(value));
  if (found == names.end())
    fail("'{}' must be one of {}, not '{}'", value.name(), join(names), value.string());
  return found - names.begin();
}

bool flag_of(const Json& object, std::string_view key, bool otherwise) {
  const std::optional<Json> member = object.find(key);
  return member ? member->boolean() : otherwise;
}

std::string_view text_of(const Json& object, std::string_view key, std::string_view otherwise) {
  const std::optional<Json> member = object.find(key);
  return member ? text_of(*member) : otherwise;
}

void for_each_step(const Json& root, std::string_view key, std::string_view list,
                   FunctionRef<void(std::string_view, const Json&)> visit) {
  std::vector<Json> steps;
  if (const std::optional<Json> section = root.find(key)) collect_steps(*section, list, steps);
  for (const Json& step : steps) {
    stop_if_cancelled();
    const std::string_view type = step["type"].string();
    with_error_context(format("the {} {}", key, type), [&] { visit(type, step); });
  }
}

}  // namespace taper::text::tokenization
