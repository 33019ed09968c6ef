// The fuzz target of the tokenizer: its file, and then a text.
#include <taper/text/tokenizer.h>

#include <stdexcept>

#include "base/text.h"
#include "targets.h"

namespace taper::detail::fuzz {
namespace {

// Not an Error, which is what a refused input ends in.
void expect_that(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

void check_decoding(const text::Tokenizer& tokenizer, std::span<const text::Token> ids) {
  const std::string whole = tokenizer.decode(ids, false);
  text::DecodeStream stream(tokenizer, false);
  std::string joined;
  for (const text::Token id : ids) {
    const std::string piece = stream.step(id);
    expect_that(piece == to_valid_utf8(piece), "each piece is valid UTF-8");
    joined += piece;
  }
  expect_that(joined + stream.finish() == whole, "the pieces join to the whole");
  const std::string rest = text::DecodeStream(tokenizer, true, ids).finish();
  expect_that(rest == to_valid_utf8(rest), "what follows a context is valid UTF-8");
}

void check_encoding(const text::Tokenizer& tokenizer, std::string_view input) {
  const text::Encoding plain = tokenizer.encode_fully(input);
  const text::Encoding aligned = tokenizer.encode_fully(input, {}, {.with_offsets = true});
  expect_that(plain.ids == aligned.ids && aligned.offsets.size() == plain.ids.size(), "offsets change no id");
  for (const text::Offsets& range : aligned.offsets)
    expect_that(range.begin <= input.size() && range.end <= input.size(), "offsets lie within the text");
  check_decoding(tokenizer, plain.ids);

  text::EncodeOptions options{.max_length = 5 + input.size() % 16,
                              .truncate_left = input.size() % 3 == 0,
                              .with_offsets = input.size() % 2 == 0,
                              .literal = {{input.size() / 3, input.size()}},
                              .offsets_in_characters = true};
  const text::Encoding counted = tokenizer.encode_fully(input, input, options);
  options.count_truncated = false;
  const text::Encoding cut = tokenizer.encode_fully(input, input, options);
  expect_that(cut.ids == counted.ids && (cut.truncated > 0) == (counted.truncated > 0),
              "ending early changes no id");
  tokenizer.encode(input);
}

}  // namespace

void feed_tokenizer(std::string_view input) {
  const auto tokenizer = text::Tokenizer::from_str(take_until(input, '\0'));
  std::vector<text::Token> ids;
  for (const char byte : input) ids.push_back(static_cast<uint8_t>(byte) % (tokenizer.get_vocab_size() + 1));
  check_decoding(tokenizer, ids);
  check_encoding(tokenizer, to_valid_utf8(input));
  tokenizer.encode(input);
}

}  // namespace taper::detail::fuzz
