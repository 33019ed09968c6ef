#include "formats/containers/json_writer.h"

#include <rapidjson/writer.h>

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "base/text.h"
#include "formats/containers/json_allocator.h"

namespace taper::detail {
namespace {

// An output stream in RapidJSON's sense, which appends to a string.
struct JsonOutput {
  using Ch = char;

  void Put(char c) { text += c; }
  void Flush() {}

  std::string text;
};

using RapidJsonWriter = rapidjson::Writer<JsonOutput, rapidjson::UTF8<>, rapidjson::UTF8<>, JsonAllocator>;

class JsonWriter : public RapidJsonWriter {
 public:
  explicit JsonWriter(JsonOutput& output) : RapidJsonWriter(output) {}

  // Adds encoded values to the array or the object that has just been started. RawValue() would do that too,
  // but without the space after each comma and colon that makes a line easy to read.
  void add_encoded(const std::vector<std::string>& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      Prefix(rapidjson::kStringType);  // Writes the comma or the colon. Any type would do, but a key needs
                                       // this one.
      if (i > 0) os_->Put(' ');
      os_->text += values[i];
    }
  }
};

// Returns what `write` has written to a new JsonWriter.
template <class Write>
std::string written_by(Write write) {
  JsonOutput output;
  JsonWriter writer(output);
  write(writer);
  return std::move(output.text);
}

bool needs_no_escape(char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }

}  // namespace

std::string json_null() {
  return written_by([](JsonWriter& writer) { writer.Null(); });
}

std::string json_boolean(bool value) {
  return written_by([&](JsonWriter& writer) { writer.Bool(value); });
}

std::string json_integer(int64_t value) {
  return written_by([&](JsonWriter& writer) { writer.Int64(value); });
}

std::string json_unsigned(uint64_t value) {
  return written_by([&](JsonWriter& writer) { writer.Uint64(value); });
}

std::string json_number(double value) {
  if (!std::isfinite(value)) return json_null();
  if (value == std::floor(value) && std::abs(value) < 1e18) return json_integer(static_cast<int64_t>(value));
  return written_by([&](JsonWriter& writer) { writer.Double(value); });
}

std::string json_fixed(double value, int decimals) {
  return std::isfinite(value) ? show_fixed(value, decimals) : json_null();
}

std::string json_real(double value) {
  if (std::isnan(value)) return json_string("NaN");
  if (std::isinf(value)) return json_string(value > 0 ? "Infinity" : "-Infinity");
  return show_number(value);
}

std::string json_string(std::string_view text) {
  // Nearly all keys and names take this shortcut, and a trace has millions of them.
  if (std::ranges::all_of(text, needs_no_escape)) {
    std::string quoted = "\"";
    quoted.append(text).push_back('"');
    return quoted;
  }
  const std::string valid = to_valid_utf8(text);
  return written_by([&](JsonWriter& writer) {
    writer.String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
  });
}

std::string json_list(const std::vector<std::string>& encoded) {
  return written_by([&](JsonWriter& writer) {
    writer.StartArray();
    writer.add_encoded(encoded);
    writer.EndArray();
  });
}

JsonObject& JsonObject::encoded(std::string_view key, std::string json) {
  constexpr size_t kTypicalMembers = 8;
  if (keys_and_values_.empty()) keys_and_values_.reserve(2 * kTypicalMembers);
  keys_and_values_.push_back(json_string(key));
  keys_and_values_.push_back(std::move(json));
  return *this;
}

JsonObject& JsonObject::add_members(const JsonObject& other) {
  keys_and_values_.insert(keys_and_values_.end(), other.keys_and_values_.begin(),
                          other.keys_and_values_.end());
  return *this;
}

std::string JsonObject::text() const {
  return written_by([&](JsonWriter& writer) {
    writer.StartObject();
    writer.add_encoded(keys_and_values_);
    writer.EndObject();
  });
}

std::string JsonObject::text_up_to_array(std::string_view key) const {
  std::string whole = JsonObject(*this).encoded(key, json_list({})).text();
  whole.resize(whole.size() - std::string_view("]}").size());
  return whole;
}

}  // namespace taper::detail
