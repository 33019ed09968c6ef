// Reading JSON. Every access is checked: a missing member or a wrong type throws an Error that names the
// member.
#pragma once

#include <rapidjson/fwd.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail {

// These are only declared here, so that few files have to compile RapidJSON.
struct JsonAllocator;
using JsonPool = rapidjson::MemoryPoolAllocator<JsonAllocator>;
using JsonValue = rapidjson::GenericValue<rapidjson::UTF8<char>, JsonPool>;
struct JsonTree;

// A view of one value in a JsonDocument. It is valid while the document lives.
class Json {
 public:
  Json(const JsonValue& value, std::string_view name) : value_(&value), name_(name) {}

  // The key under which this value stands. An item of a list has the list's key.
  std::string_view name() const { return name_; }
  bool is_null() const;
  bool is_boolean() const;
  bool is_integer() const;
  bool is_string() const;
  bool is_object() const;
  bool is_list() const;

  // Each of these throws if the value has another type.
  bool boolean() const;
  int64_t integer() const;
  // Also accepts the strings "Infinity", "-Infinity" and "NaN".
  double real() const;
  std::string_view string() const;
  // The items of a list.
  std::vector<Json> items() const;
  // The members of an object, in their order. Each has its key as its name().
  std::vector<Json> members() const;

  // Throws if the member is absent or null.
  Json operator[](std::string_view key) const;
  // Returns nothing if the member is absent or null.
  std::optional<Json> find(std::string_view key) const;
  // The only member of an object. PyTorch writes a tagged union that way, with the tag as the key.
  Json choice() const;

 private:
  void expect(bool ok, const char* what) const;

  const JsonValue* value_;
  std::string_view name_;
};

// Owns a parsed document.
class JsonDocument {
 public:
  // Throws if the text is not JSON, or is nested past Limit::json_depth. Bare NaN and Infinity are accepted.
  explicit JsonDocument(std::string_view text);
  ~JsonDocument();
  Json root() const;

 private:
  std::string text_;  // It is parsed in place, so the document's strings point into it.
  std::unique_ptr<JsonTree> document_;
};

// Whether the first character after any white space is an opening brace.
bool starts_like_json_object(std::string_view text);

// Whether any reader would accept the text: it is one value, in valid UTF-8, with no bare NaN or Infinity.
bool is_strict_json(std::string_view text);

}  // namespace taper::detail
