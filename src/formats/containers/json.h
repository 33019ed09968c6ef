// Checked access to JSON: a missing member or a wrong type is an error that names the place.
#pragma once

#include <rapidjson/fwd.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail {

// RapidJSON's own allocator returns null when memory runs out, and RapidJSON then writes through that.
struct JsonAllocator;
using JsonPool = rapidjson::MemoryPoolAllocator<JsonAllocator>;
using JsonValue = rapidjson::GenericValue<rapidjson::UTF8<char>, JsonPool>;
struct JsonTree;

// Valid while its JsonDocument lives.
class Json {
 public:
  Json(const JsonValue& value, std::string_view name) : value_(&value), name_(name) {}

  // The member's name, or that of the list which holds it.
  std::string_view name() const { return name_; }
  bool is_null() const;
  bool is_boolean() const;
  bool is_integer() const;
  bool is_string() const;
  bool is_object() const;
  bool is_list() const;

  bool boolean() const;
  int64_t integer() const;
  // Also from the strings "Infinity", "-Infinity" and "NaN".
  double real() const;
  std::string_view string() const;
  std::vector<Json> items() const;
  std::vector<Json> members() const;

  Json operator[](std::string_view key) const;
  // Nothing if the member is absent or null.
  std::optional<Json> find(std::string_view key) const;
  // The one member of a tagged union.
  Json choice() const;

 private:
  void expect(bool ok, const char* what) const;

  const JsonValue* value_;
  std::string_view name_;
};

class JsonDocument {
 public:
  explicit JsonDocument(std::string_view text);
  ~JsonDocument();
  Json root() const;

 private:
  std::string text_;  // Parsed in place.
  std::unique_ptr<JsonTree> document_;
};

// One value, in UTF-8, with no bare NaN: what any reader takes.
bool is_strict_json(std::string_view text);

// `text` as a JSON string, with its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace taper::detail
