// The parameters of a request, from a JSON object or from a form. A route takes those that it knows, and any
// that is left over is refused, so that none is ignored in silence.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <set>

#include "formats/containers/json.h"
#include "text/server/api_error.h"

namespace taper::text::server {

// Refuses a parameter that would change the answer. `cure` is a sentence, or empty.
[[noreturn]] void refuse_unsupported(std::string_view name, std::string_view cure = "");

// Returns a string's text, which must be valid Unicode.
std::string text_of(const Json& value);
// Returns the JSON text of a value.
std::string encode_json(const Json& value);

// A member that is null counts as absent.
class JsonParameters {
 public:
  explicit JsonParameters(std::string_view body);

  // Returns what `convert` makes of a member. An Error from `convert` refuses the request.
  template <class Convert>
  auto take(std::string_view name, Convert convert) -> std::optional<std::invoke_result_t<Convert, Json>> {
    const std::optional<Json> value = find(name);
    if (!value) return std::nullopt;
    return blaming(name, [&] { return convert(*value); });
  }
  // Does the same for a member that must be there.
  template <class Convert>
  auto require(std::string_view name, Convert convert) {
    auto value = take(name, convert);
    if (!value) refuse_missing(name);
    return std::move(*value);
  }

  std::optional<std::string> text(std::string_view name) { return take(name, text_of); }
  bool flag(std::string_view name);
  // The limits are inclusive.
  std::optional<int64_t> integer(std::string_view name, int64_t min, int64_t max = INT64_MAX);
  std::optional<double> number(std::string_view name, double min, double max);

  // Accepts members that cannot change the answer, such as "user".
  void ignore(std::initializer_list<std::string_view> names);
  // Accepts an unsupported member only with a value that asks for nothing. Those are given as JSON.
  void allow_only(std::string_view name, std::initializer_list<std::string_view> neutral_values);
  void refuse_the_rest() const;

  [[noreturn]] static void refuse_missing(std::string_view name);

 private:
  std::optional<Json> find(std::string_view name);

  JsonDocument document_;
  std::set<std::string, std::less<>> taken_;
};

// The fields of a multipart/form-data body. Their values point into the body.
class FormParameters {
 public:
  FormParameters(std::string_view content_type, std::string_view body);

  std::optional<std::string_view> take(const std::string& name);
  // Returns the values of a field that may be repeated.
  std::vector<std::string_view> take_all(const std::string& name);
  void refuse_the_rest() const;

 private:
  void add_part(std::string_view part);

  std::multimap<std::string, std::string_view> fields_;
};

}  // namespace taper::text::server
