// Reading JSON.
#include <cmath>
#include <limits>

#include "formats/containers/json.h"
#include "support/format_testing.h"

namespace taper::detail::format_tests {
namespace {

TEST(JsonReading, GivesEachKindOfValue) {
  const JsonDocument document(
      R"({"flag": true, "count": -9223372036854775808, "real": 0.1, "text": "a\u00e9\n", "list": [1, [2]], "nothing": null, "union": {"as_int": 3}})");
  const Json root = document.root();
  EXPECT_TRUE(root["flag"].boolean());
  EXPECT_EQ(root["count"].integer(), std::numeric_limits<int64_t>::min());
  EXPECT_EQ(root["real"].real(), 0.1);
  EXPECT_EQ(root["text"].string(), "a\xc3\xa9\n");
  EXPECT_EQ(root["list"].items().at(1).items().at(0).integer(), 2);
  EXPECT_FALSE(root.find("nothing"));
  EXPECT_EQ(root["union"].choice().name(), "as_int");
  EXPECT_EQ(root.members().at(2).name(), "real");
}

TEST(JsonReading, TakesPyTorchsSpellingsOfNonFiniteNumbers) {
  const JsonDocument document(R"([Infinity, "-Infinity", NaN, "NaN"])");
  const std::vector<Json> items = document.root().items();
  EXPECT_EQ(items[0].real(), INFINITY);
  EXPECT_EQ(items[1].real(), -INFINITY);
  EXPECT_TRUE(std::isnan(items[2].real()));
  EXPECT_TRUE(std::isnan(items[3].real()));
}

TEST(JsonReading, NamesTheMemberThatIsWrong) {
  const JsonDocument document(R"({"size": "four", "huge": 18446744073709551616, "inner": {"a": 1, "b": 2}})");
  const Json root = document.root();
  EXPECT_TRUE(fails_with("'size' must be a number", [&] { root["size"].real(); }));
  EXPECT_TRUE(fails_with("'huge' must be a 64-bit integer", [&] { root["huge"].integer(); }));
  EXPECT_TRUE(fails_with("'inner' must be a list", [&] { root["inner"].items(); }));
  EXPECT_TRUE(fails_with("'inner' must be an object with one member", [&] { root["inner"].choice(); }));
  EXPECT_TRUE(fails_with("'inner' has no 'c'", [&] { root["inner"]["c"]; }));
}

TEST(JsonReading, ExplainsBrokenText) {
  EXPECT_TRUE(fails_with("the JSON is broken at byte 6", [] { const JsonDocument document("[1, 2 3]"); }));
  EXPECT_TRUE(fails_with("the JSON is broken", [] { const JsonDocument document(R"({"a": )"); }));
  EXPECT_TRUE(fails_with("deep", [] { const JsonDocument document(std::string(100'000, '[')); }));
}

}  // namespace
}  // namespace taper::detail::format_tests
