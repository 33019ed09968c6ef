#include "text/tokenizer/utf8.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace taper::text::tokenization {
namespace {

// Printable Latin-1 stands for itself, and the other bytes take the code points from 256 up.
struct ByteAlphabet {
  constexpr ByteAlphabet() {
    bytes.fill(-1);
    int next = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool is_printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
      const int c = is_printable ? byte : next++;
      bytes[c] = static_cast<int16_t>(byte);
      characters[byte] = {static_cast<char>(c < 0x80 ? c : 0xC0 | c >> 6),
                          static_cast<char>(0x80 | (c & 0x3F))};
    }
  }

  std::array<std::array<char, 2>, 256> characters{};
  std::array<int16_t, 324> bytes{};
};

constexpr ByteAlphabet kByteAlphabet;

}  // namespace

void append_character(std::string& text, char32_t c) {
  if (c < 0x80) return text.push_back(static_cast<char>(c));
  const int more = c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
  text.push_back(static_cast<char>(0xFF80U >> more | c >> (6 * more)));
  for (int i = more - 1; i >= 0; --i) text.push_back(static_cast<char>(0x80 | (c >> (6 * i) & 0x3F)));
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

size_t skip_ascii(std::string_view text, size_t at) {
  for (uint64_t eight = 0; at + sizeof eight <= text.size(); at += sizeof eight) {
    std::memcpy(&eight, text.data() + at, sizeof eight);
    if ((eight & 0x8080808080808080) != 0) break;
  }
  while (at < text.size() && is_ascii(text[at])) ++at;
  return at;
}

Utf8Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Utf8Sequence::valid, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Sequence::invalid, 1};
  // The second byte's range rules out overlong forms, surrogates, and code points past the last.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t size = character_size(bytes[0]);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Utf8Sequence::unfinished, i};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {Utf8Sequence::invalid, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Utf8Sequence::valid, size};
}

size_t valid_utf8_size(std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    if (is_ascii(bytes[at])) {
      at = skip_ascii(bytes, at);
      continue;
    }
    const Utf8Sequence sequence = first_sequence(bytes.substr(at));
    if (sequence.kind != Utf8Sequence::valid) break;
    at += sequence.size;
  }
  return at;
}

void check_utf8(std::string_view bytes, std::string_view what) {
  const size_t valid = valid_utf8_size(bytes);
  check(valid == bytes.size(), "{} is not valid UTF-8, at byte {}", what, valid);
}

std::string_view byte_level_character(char byte) {
  const std::array<char, 2>& character = kByteAlphabet.characters[static_cast<uint8_t>(byte)];
  return {character.data(), is_ascii(character[0]) ? 1U : 2U};
}

int byte_of_byte_level(char32_t c) { return c < kByteAlphabet.bytes.size() ? kByteAlphabet.bytes[c] : -1; }

}  // namespace taper::text::tokenization
