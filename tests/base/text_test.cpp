// Decoding and splitting text.
#include "base/text.h"

#include <gtest/gtest.h>

namespace taper::detail {
namespace {

TEST(Text, OnlyALeadingByteOrderMarkIsDropped) {
  EXPECT_EQ(without_byte_order_mark("\xEF\xBB\xBF{}"), "{}");
  EXPECT_EQ(without_byte_order_mark("{}\xEF\xBB\xBF"), "{}\xEF\xBB\xBF");
  EXPECT_EQ(without_byte_order_mark("\xEF\xBB"), "\xEF\xBB");
}

TEST(Text, EachInvalidByteBecomesAReplacementCharacter) {
  EXPECT_EQ(to_valid_utf8("caf\xC3\xA9"), "caf\xC3\xA9");
  EXPECT_EQ(to_valid_utf8("\xFFx\xC3"), "\xEF\xBF\xBDx\xEF\xBF\xBD");
}

TEST(Text, SplittingLeavesOutEmptyParts) {
  EXPECT_EQ(split_text(":a::b:", ':'), (std::vector<std::string_view>{"a", "b"}));
  std::string_view rest = "a,,b";
  EXPECT_EQ(take_until(rest, ','), "a");
  EXPECT_EQ(take_until(rest, ','), "");
  EXPECT_EQ(take_until(rest, ','), "b");
  EXPECT_EQ(rest, "");
}

TEST(Text, AReplacementIsNotSearchedAgain) { EXPECT_EQ(replace_all("aba", "a", "aa"), "aabaa"); }

TEST(Text, ADecimalMustBeTheWholeText) {
  EXPECT_EQ(parse_decimal<int>("-12"), -12);
  for (const char* text : {"", "12x", " 12", "1.5", "99999999999"})
    EXPECT_EQ(parse_decimal<int>(text), std::nullopt) << text;
}

}  // namespace
}  // namespace taper::detail
