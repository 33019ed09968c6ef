// Reading and writing UTF-8. Text is checked once on its way in, and all other functions trust it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/check.h"

namespace taper::text::tokenization {

using namespace detail;

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
inline bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

// The number of bytes in the character that starts with `lead`.
inline size_t character_size(char lead) {
  const auto byte = static_cast<uint8_t>(lead);
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

// Returns the character that starts at `at`, and moves `at` past it.
inline char32_t read_character(std::string_view text, size_t& at) {
  const char32_t lead = static_cast<uint8_t>(text[at++]);
  if (lead < 0x80) return lead;
  const size_t more = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
  char32_t c = lead & (0x3FU >> more);
  for (size_t i = 0; i < more; ++i) c = c << 6 | (static_cast<uint8_t>(text[at++]) & 0x3FU);
  return c;
}

inline char32_t character_at(std::string_view text, size_t at) { return read_character(text, at); }

// Where the character that ends at `at` starts.
inline size_t previous_character(std::string_view text, size_t at) {
  --at;
  while (is_continuation(text[at])) --at;
  return at;
}

void append_character(std::string& text, char32_t c);
size_t count_characters(std::string_view text);

// The position of the first byte from `at` on that is not ASCII, or the text's size.
size_t skip_ascii(std::string_view text, size_t at = 0);

// How the bytes at the start of some unchecked text read.
struct Utf8Sequence {
  enum Kind : uint8_t { valid, unfinished, invalid };
  Kind kind;
  size_t size;  // Of the character, or of the bytes that one U+FFFD replaces.
};
Utf8Sequence first_sequence(std::string_view bytes);

// The size of the longest start of `bytes` that is valid UTF-8.
size_t valid_utf8_size(std::string_view bytes);
// Throws unless `bytes` is valid UTF-8. `what` names it.
void check_utf8(std::string_view bytes, std::string_view what);

// Byte-level tokenizers write each byte as one printable character, such as Ġ for a space.
std::string_view byte_level_character(char byte);
// The byte that such a character stands for, or -1.
int byte_of_byte_level(char32_t c);

}  // namespace taper::text::tokenization
