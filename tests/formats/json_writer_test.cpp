// Writing JSON.
#include "formats/containers/json_writer.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "formats/containers/json.h"

namespace taper::detail {
namespace {

TEST(JsonWriter, MembersKeepTheirOrderAndTheirTypes) {
  JsonObject json;
  json.add("b", true).add("i", -3).add("u", UINT64_MAX).add("whole", 2.0).add("half", 0.5).add("s", "x");
  json.add("empty", JsonObject()).encoded("list", json_integers(std::vector{1, 2}));
  EXPECT_EQ(json.text(), R"({"b": true, "i": -3, "u": 18446744073709551615, "whole": 2, "half": 0.5, )"
                         R"("s": "x", "empty": {}, "list": [1, 2]})");
}

TEST(JsonWriter, NoNumberIsABareNanOrInfinity) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const double value : {std::nan(""), kInfinity, -kInfinity}) {
    EXPECT_EQ(json_number(value), "null");
    EXPECT_EQ(json_fixed(value, 3), "null");
    EXPECT_TRUE(is_strict_json(json_real(value)));
    const double read = JsonDocument(json_real(value)).root().real();
    EXPECT_TRUE(std::isnan(value) ? std::isnan(read) : read == value);
  }
}

TEST(JsonWriter, NumbersAreReadBackExactly) {
  for (const double value : {0.1, 1.0 / 3, -1e-300, 1e18, 1.7976931348623157e308})
    EXPECT_EQ(JsonDocument(json_number(value)).root().real(), value);
}

TEST(JsonWriter, AnyBytesMakeAValidString) {
  using namespace std::string_view_literals;
  const std::string json = json_string("\"\\\n\0\xC3\xA9\xFF"sv);
  EXPECT_TRUE(is_strict_json(json));
  EXPECT_EQ(JsonDocument(json).root().string(), "\"\\\n\0\xC3\xA9\xEF\xBF\xBD"sv);
}

TEST(JsonWriter, ALongArrayCanFollowTheMembers) {
  EXPECT_EQ(JsonObject().add("a", 1).text_up_to_array("events") + "2]}", R"({"a": 1, "events": [2]})");
}

}  // namespace
}  // namespace taper::detail
