#include "formats/containers/json.h"

#include <rapidjson/document.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <algorithm>

#include <charconv>
#include <limits>

#include "base/limits.h"

namespace taper::detail {

struct JsonAllocator : rapidjson::CrtAllocator {
  void* Malloc(size_t size) { return checked(CrtAllocator::Malloc(size), size); }
  void* Realloc(void* old, size_t old_size, size_t size) {
    return checked(CrtAllocator::Realloc(old, old_size, size), size);
  }
  static void* checked(void* block, size_t size) {
    return block || size == 0 ? block : throw std::bad_alloc();
  }
};

// RapidJSON 1.1 misreads some numbers, such as 0e-62, so it only finds where each ends.
struct JsonTree : rapidjson::GenericDocument<rapidjson::UTF8<char>, JsonPool, JsonAllocator> {
  bool RawNumber(const char* text, rapidjson::SizeType length, bool /*copy*/) {
    const auto read = [&](auto& number) {
      const auto [end, error] = std::from_chars(text, text + length, number);
      return error == std::errc() && end == text + length;
    };
    if (int64_t whole = 0; read(whole)) return Int64(whole);
    double real = 0;
    check(read(real), "the JSON has a number that float64 cannot hold: {}",
          std::string_view(text, length).substr(0, 40));
    return Double(real);
  }

  bool StartObject() { return enter() && GenericDocument::StartObject(); }
  bool StartArray() { return enter() && GenericDocument::StartArray(); }
  bool EndObject(rapidjson::SizeType count) { return leave() && GenericDocument::EndObject(count); }
  bool EndArray(rapidjson::SizeType count) { return leave() && GenericDocument::EndArray(count); }

 private:
  bool enter() {
    if (++depth_ > deepest_)
      check_limit(Limit::json_depth, deepest_ = depth_, "the JSON is nested more than {} deep");
    return true;
  }
  bool leave() { return --depth_ >= 0; }

  int64_t depth_ = 0, deepest_ = 0;
};

namespace {

int64_t depth_of(std::string_view text) {
  int64_t deepest = 0;
  bool is_in_string = false;
  for (int64_t i = 0, depth = 0; i < std::ssize(text); ++i) {
    if (text[i] == '"')
      is_in_string = !is_in_string;
    else if (is_in_string)
      i += text[i] == '\\' ? 1 : 0;
    else if (text[i] == '[' || text[i] == '{')
      deepest = std::max(deepest, ++depth);
    else if (text[i] == ']' || text[i] == '}')
      --depth;
  }
  return deepest;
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
  expect(text == "Infinity" || text == "-Infinity" || text == "NaN", "a number");
  return text == "NaN" ? std::numeric_limits<double>::quiet_NaN()
                       : (text[0] == '-' ? -1 : 1) * std::numeric_limits<double>::infinity();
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
  // The iterative parser needs no stack. Older archives hold bare Infinity and NaN.
  constexpr unsigned kFlags = rapidjson::kParseInsituFlag | rapidjson::kParseIterativeFlag |
                              rapidjson::kParseNanAndInfFlag | rapidjson::kParseNumbersAsStringsFlag;
  rapidjson::GenericReader<rapidjson::UTF8<>, rapidjson::UTF8<>, JsonAllocator> reader;
  rapidjson::InsituStringStream stream(text_.data());
  const auto parse = [&](auto& /*base*/) { return !reader.Parse<kFlags>(stream, *document_).IsError(); };
  document_->Populate(parse);
  check(!reader.HasParseError(), "the JSON is broken at byte {}: {}", reader.GetErrorOffset(),
        rapidjson::GetParseError_En(reader.GetParseErrorCode()));
}

JsonDocument::~JsonDocument() = default;

Json JsonDocument::root() const { return {*document_, "the document"}; }

bool is_strict_json(std::string_view text) {
  rapidjson::GenericReader<rapidjson::UTF8<>, rapidjson::UTF8<>, JsonAllocator> reader;
  rapidjson::MemoryStream stream(text.data(), text.size());
  rapidjson::BaseReaderHandler<> ignored;
  constexpr unsigned kFlags = rapidjson::kParseIterativeFlag | rapidjson::kParseValidateEncodingFlag |
                              rapidjson::kParseNumbersAsStringsFlag;
  return depth_of(text) < get_limit(Limit::json_depth) && !reader.Parse<kFlags>(stream, ignored).IsError() &&
         stream.Tell() == text.size();
}

std::string json_string(std::string_view text) {
  if (std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }))
    return std::string(1, '"').append(text) += '"';
  std::string valid;
  while (!text.empty()) {
    rapidjson::MemoryStream stream(text.data(), text.size());
    unsigned code_point = 0;
    const bool ok = rapidjson::UTF8<>::Decode(stream, &code_point);
    valid += ok ? text.substr(0, stream.Tell()) : "\xEF\xBF\xBD";
    text.remove_prefix(ok ? stream.Tell() : 1);
  }
  using Utf8 = rapidjson::UTF8<>;
  rapidjson::GenericStringBuffer<Utf8, JsonAllocator> buffer;
  rapidjson::Writer<decltype(buffer), Utf8, Utf8, JsonAllocator>(buffer).String(
      valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
  return {buffer.GetString(), buffer.GetSize()};
}

}  // namespace taper::detail
