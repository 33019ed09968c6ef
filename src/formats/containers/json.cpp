#include "formats/containers/json.h"

#include <rapidjson/document.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <limits>

#include "base/limits.h"
#include "base/text.h"
#include "formats/containers/json_allocator.h"

namespace taper::detail {

// RapidJSON's document, with handlers of its own for numbers and for nesting.
struct JsonTree : rapidjson::GenericDocument<rapidjson::UTF8<char>, JsonPool, JsonAllocator> {
  // RapidJSON 1.1 misreads some numbers, such as 0e-62. So it only finds each number's text, which is read
  // here.
  bool RawNumber(const char* start, rapidjson::SizeType length, bool /*copy*/) {
    const std::string_view text(start, length);
    if (const std::optional<int64_t> whole = parse_decimal<int64_t>(text)) return Int64(*whole);
    const std::optional<double> real = parse_decimal<double>(text);
    if (!real) fail("the JSON has a number that float64 cannot hold: {}", text.substr(0, 40));
    return Double(*real);
  }

  bool StartObject() {
    enter();
    return GenericDocument::StartObject();
  }
  bool StartArray() {
    enter();
    return GenericDocument::StartArray();
  }
  bool EndObject(rapidjson::SizeType count) {
    --depth_;
    return GenericDocument::EndObject(count);
  }
  bool EndArray(rapidjson::SizeType count) {
    --depth_;
    return GenericDocument::EndArray(count);
  }

 private:
  void enter() {
    ++depth_;
    if (depth_ <= max_depth_) return;
    max_depth_ = depth_;
    check_limit(Limit::json_depth, depth_, "the JSON is nested more than {} deep");
  }

  int64_t depth_ = 0;
  int64_t max_depth_ = 0;
};

namespace {

using JsonReader = rapidjson::GenericReader<rapidjson::UTF8<>, rapidjson::UTF8<>, JsonAllocator>;

// The greatest depth of lists and objects in the text, found without parsing it.
int64_t max_depth_of(std::string_view text) {
  int64_t depth = 0;
  int64_t max_depth = 0;
  bool is_in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      is_in_string = !is_in_string;
    } else if (is_in_string) {
      if (c == '\\') ++i;  // The next character is escaped.
    } else if (c == '[' || c == '{') {
      ++depth;
      max_depth = std::max(max_depth, depth);
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return max_depth;
}

std::string_view view(const JsonValue& string) { return {string.GetString(), string.GetStringLength()}; }

}  // namespace

void Json::expect(bool ok, const char* what) const { check(ok, "'{}' must be {}", name_, what); }

bool Json::is_null() const { return value_->IsNull(); }
bool Json::is_boolean() const { return value_->IsBool(); }
bool Json::is_integer() const { return value_->IsInt64(); }
bool Json::is_list() const { return value_->IsArray(); }
bool Json::is_string() const { return value_->IsString(); }
bool Json::is_object() const { return value_->IsObject(); }

bool Json::boolean() const {
  expect(is_boolean(), "true or false");
  return value_->GetBool();
}

int64_t Json::integer() const {
  expect(is_integer(), "a 64-bit integer");
  return value_->GetInt64();
}

double Json::real() const {
  if (value_->IsNumber()) return value_->GetDouble();
  const std::string_view text = is_string() ? string() : "";
  if (text == "Infinity") return std::numeric_limits<double>::infinity();
  if (text == "-Infinity") return -std::numeric_limits<double>::infinity();
  expect(text == "NaN", "a number");
  return std::numeric_limits<double>::quiet_NaN();
}

std::string_view Json::string() const {
  expect(is_string(), "a string");
  return view(*value_);
}

std::vector<Json> Json::items() const {
  expect(value_->IsArray(), "a list");
  std::vector<Json> result;
  result.reserve(value_->Size());
  for (const JsonValue& item : value_->GetArray()) result.emplace_back(item, name_);
  return result;
}

std::vector<Json> Json::members() const {
  expect(is_object(), "an object");
  std::vector<Json> result;
  result.reserve(value_->MemberCount());
  for (const auto& member : value_->GetObject()) result.emplace_back(member.value, view(member.name));
  return result;
}

std::optional<Json> Json::find(std::string_view key) const {
  expect(is_object(), "an object");
  for (const auto& member : value_->GetObject()) {
    if (view(member.name) == key && !member.value.IsNull()) return Json(member.value, view(member.name));
  }
  return std::nullopt;
}

Json Json::operator[](std::string_view key) const {
  const std::optional<Json> member = find(key);
  if (!member) fail("'{}' has no '{}'", name_, key);
  return *member;
}

Json Json::choice() const {
  expect(is_object() && value_->MemberCount() == 1, "an object with one member");
  return {value_->MemberBegin()->value, view(value_->MemberBegin()->name)};
}

JsonDocument::JsonDocument(std::string_view text) : text_(text), document_(std::make_unique<JsonTree>()) {
  // The iterative parser does not recurse, so deep nesting cannot overflow the stack. Older archives hold
  // bare Infinity and NaN.
  constexpr unsigned kFlags = rapidjson::kParseInsituFlag | rapidjson::kParseIterativeFlag |
                              rapidjson::kParseNanAndInfFlag | rapidjson::kParseNumbersAsStringsFlag;
  JsonReader reader;
  rapidjson::InsituStringStream stream(text_.data());
  const auto parse = [&](auto& /*base*/) { return !reader.Parse<kFlags>(stream, *document_).IsError(); };
  document_->Populate(parse);
  check(!reader.HasParseError(), "the JSON is broken at byte {}: {}", reader.GetErrorOffset(),
        rapidjson::GetParseError_En(reader.GetParseErrorCode()));
}

JsonDocument::~JsonDocument() = default;

Json JsonDocument::root() const { return {*document_, "the document"}; }

bool starts_like_json_object(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && text[first] == '{';
}

bool is_strict_json(std::string_view text) {
  JsonReader reader;
  rapidjson::MemoryStream stream(text.data(), text.size());
  rapidjson::BaseReaderHandler<> ignored;
  constexpr unsigned kFlags = rapidjson::kParseIterativeFlag | rapidjson::kParseValidateEncodingFlag |
                              rapidjson::kParseNumbersAsStringsFlag;
  return max_depth_of(text) < get_limit(Limit::json_depth) &&
         !reader.Parse<kFlags>(stream, ignored).IsError() && stream.Tell() == text.size();
}

}  // namespace taper::detail
