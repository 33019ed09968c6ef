// What only C++ can ask of a tokenizer. The Python tests compare it with `tokenizers`.
#include <gtest/gtest.h>
#include <taper/error.h>
#include <taper/text/tokenizer.h>

namespace taper::text {
namespace {

Tokenizer tokenizer_of_three_words() {
  return Tokenizer::from_str(R"({"pre_tokenizer": {"type": "Whitespace"},
      "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "é": 2}, "unk_token": "?"}})");
}

TEST(Tokenizer, OffsetsAreInBytesUnlessCharactersAreAskedFor) {
  const Tokenizer tokenizer = tokenizer_of_three_words();
  EXPECT_TRUE(tokenizer.encode_fully("é a").offsets.empty());
  EXPECT_EQ(tokenizer.encode_fully("é a", {}, {.with_offsets = true}).offsets.at(1).begin, 3U);
  const EncodeOptions in_characters{.with_offsets = true, .offsets_in_characters = true};
  EXPECT_EQ(tokenizer.encode_fully("é a", {}, in_characters).offsets.at(1).begin, 2U);
}

TEST(Tokenizer, InvalidUtf8IsRefused) {
  const Tokenizer tokenizer = tokenizer_of_three_words();
  for (const char* text :
       {"a\x80", "a\xC3", "a\xC0\xAF", "a\xE0\x80\x80", "a\xED\xA0\x80", "a\xF4\x90\x80\x80"}) {
    try {
      tokenizer.encode(text);
      ADD_FAILURE() << "it was accepted";
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "the text is not valid UTF-8, at byte 1");
    }
  }
}

TEST(Tokenizer, BadRangesAndAnEmptyTokenizerAreRefused) {
  EXPECT_THROW(tokenizer_of_three_words().encode_fully("a", {}, {.literal = {{0, 2}}}), Error);
  EXPECT_THROW(Tokenizer().encode("a"), Error);
}

TEST(Tokenizer, EndingEarlyGivesTheSameTokens) {
  const Tokenizer tokenizer = tokenizer_of_three_words();
  const std::string_view first = "a a a a a a a a a a", second = "b b b b b b b b b b";
  for (size_t i = 0; i <= first.size(); i += 2) {
    for (size_t j = 0; j <= second.size(); j += 2) {
      const auto pair = j == 0 ? std::nullopt : std::optional(second.substr(0, j));
      const Encoding counted = tokenizer.encode_fully(first.substr(0, i), pair, {.max_length = 5});
      const Encoding cut =
          tokenizer.encode_fully(first.substr(0, i), pair, {.max_length = 5, .count_truncated = false});
      EXPECT_EQ(cut.ids, counted.ids);
      EXPECT_EQ(cut.truncated > 0, counted.truncated > 0);
      EXPECT_EQ(counted.ids.size() + counted.truncated, (i + j) / 2);
    }
  }
}

TEST(DecodeStream, ACopyGoesOnByItself) {
  DecodeStream stream(tokenizer_of_three_words());
  DecodeStream copy = stream;
  EXPECT_EQ(stream.step(1), "a");
  EXPECT_EQ(stream.step(2), " é");
  EXPECT_EQ(copy.step(2), "é");
}

}  // namespace
}  // namespace taper::text
