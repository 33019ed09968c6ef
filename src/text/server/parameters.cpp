#include "text/server/parameters.h"

#include <algorithm>

#include "base/text.h"
#include "formats/containers/json_writer.h"
#include "text/server/http_parser.h"

namespace taper::text::server {
namespace {

std::string encode_nested(const Json& value, int depth) {
  constexpr int kMaxDepth = 32;
  check(depth <= kMaxDepth, "'{}' is nested more than {} deep", value.name(), kMaxDepth);
  if (value.is_null()) return json_null();
  if (value.is_boolean()) return json_boolean(value.boolean());
  if (value.is_integer()) return json_integer(value.integer());
  if (value.is_string()) return json_string(value.string());
  if (value.is_list())
    return json_array(value.items(), [&](const Json& item) { return encode_nested(item, depth + 1); });
  if (!value.is_object()) return json_real(value.real());
  JsonObject object;
  for (const Json& member : value.members()) object.encoded(member.name(), encode_nested(member, depth + 1));
  return object.text();
}

}  // namespace

void refuse_unsupported(std::string_view name, std::string_view cure) {
  throw ApiError(
      400, format("the parameter {} is not supported{}{}", excerpt(name), cure.empty() ? "" : ". ", cure),
      "unsupported_parameter", std::string(name.substr(0, 100)));
}

std::string text_of(const Json& value) {
  std::string text = to_valid_utf8(value.string());
  check(text == value.string(), "'{}' has half of a surrogate pair, which is not a character", value.name());
  return text;
}

std::string encode_json(const Json& value) { return encode_nested(value, 0); }

JsonParameters::JsonParameters(std::string_view body) try : document_(without_byte_order_mark(body)) {
  check(document_.root().is_object(), "the body must be a JSON object");
  check(is_strict_json(without_byte_order_mark(body)),
        "the body must be JSON in UTF-8, without NaN or Infinity");
} catch (const Error&) {
  throw caught_api_error(400);
}

std::optional<Json> JsonParameters::find(std::string_view name) {
  taken_.emplace(name);
  return document_.root().find(name);
}

void JsonParameters::refuse_missing(std::string_view name) {
  throw ApiError(400, format("the request needs '{}'", name), "missing_required_parameter",
                 std::string(name));
}

bool JsonParameters::flag(std::string_view name) {
  return take(name, [](const Json& value) { return value.boolean(); }).value_or(false);
}

std::optional<int64_t> JsonParameters::integer(std::string_view name, int64_t min, int64_t max) {
  return take(name, [&](const Json& value) {
    const int64_t number = value.integer();
    check(number >= min, "'{}' must be at least {}, not {}", name, min, number);
    check(number <= max, "'{}' must be at most {}, not {}", name, max, number);
    return number;
  });
}

std::optional<double> JsonParameters::number(std::string_view name, double min, double max) {
  return take(name, [&](const Json& value) {
    const double number = value.real();
    check(number >= min && number <= max, "'{}' must be from {} to {}, not {}", name, min, max, number);
    return number;
  });
}

void JsonParameters::ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) taken_.emplace(name);
}

void JsonParameters::allow_only(std::string_view name,
                                std::initializer_list<std::string_view> neutral_values) {
  const std::optional<std::string> value = take(name, encode_json);
  if (value && std::ranges::count(neutral_values, *value) == 0)
    refuse_unsupported(name, format("Leave it out, or set it to {}", join(neutral_values, " or ")));
}

void JsonParameters::refuse_the_rest() const {
  std::set<std::string_view> seen;
  for (const Json& member : document_.root().members()) {
    if (member.is_null()) continue;
    if (!taken_.contains(member.name())) refuse_unsupported(member.name());
    if (!seen.insert(member.name()).second)
      throw ApiError(400, format("'{}' is given twice", member.name()), "", std::string(member.name()));
  }
}

FormParameters::FormParameters(std::string_view content_type, std::string_view body) {
  constexpr size_t kMaxBoundaryBytes = 70;  // By RFC 2046.
  constexpr size_t kMaxFields = 64;
  const std::string boundary = header_parameter(content_type, "boundary").value_or("");
  if (!to_lower_case(content_type).starts_with("multipart/form-data") || boundary.empty() ||
      boundary.size() > kMaxBoundaryBytes)
    throw ApiError(415, "the Content-Type must be multipart/form-data, with a boundary");

  const std::string delimiter = "\r\n--" + boundary;
  const auto take_part = [&](std::string_view end) {
    const size_t size = body.find(end);
    if (size == std::string_view::npos) throw ApiError(400, "the form ends before its last boundary");
    const std::string_view part = body.substr(0, size);
    body.remove_prefix(size + end.size());
    return part;
  };
  take_part(std::string_view(delimiter).substr(2));  // The first delimiter needs no line break before it.
  while (!body.starts_with("--")) {
    if (fields_.size() == kMaxFields) throw ApiError(400, format("the form has over {} fields", kMaxFields));
    add_part(take_part(delimiter));
  }
}

// A part starts with the end of its boundary's line. Its headers follow, then an empty line, then its value.
void FormParameters::add_part(std::string_view part) {
  constexpr std::string_view kEmptyLine = "\r\n\r\n";
  const size_t head_size = part.substr(0, HttpParser::kMaxHeadBytes).find(kEmptyLine);
  std::string_view head = head_size == std::string_view::npos ? "" : part.substr(0, head_size);
  while (!head.empty()) {
    const std::string_view line = take_until(head, '\r');
    if (!to_lower_case(line).starts_with("\ncontent-disposition:")) continue;
    if (const std::optional<std::string> name = header_parameter(line, "name")) {
      fields_.emplace(*name, part.substr(head_size + kEmptyLine.size()));
      return;
    }
  }
  throw ApiError(400, "a field of the form has no Content-Disposition with a name");
}

std::vector<std::string_view> FormParameters::take_all(const std::string& name) {
  std::vector<std::string_view> values;
  const auto [first, last] = fields_.equal_range(name);
  for (auto field = first; field != last; ++field) values.push_back(field->second);
  fields_.erase(first, last);
  return values;
}

std::optional<std::string_view> FormParameters::take(const std::string& name) {
  const std::vector<std::string_view> values = take_all(name);
  if (values.size() > 1) throw ApiError(400, format("'{}' is given twice", name), "", name);
  return values.empty() ? std::nullopt : std::optional(values[0]);
}

void FormParameters::refuse_the_rest() const {
  if (!fields_.empty()) refuse_unsupported(fields_.begin()->first);
}

}  // namespace taper::text::server
