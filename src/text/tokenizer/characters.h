// Sets of characters, and tables that give a small number for each character.
#pragma once

#include <optional>
#include <vector>

#include "text/tokenizer/unicode_tables.h"
#include "text/tokenizer/utf8.h"

namespace taper::text::tokenization {

inline constexpr char32_t kCodePointCount = 0x110000;

// A set of code points, for building with. CharacterMap is for looking up.
class CharacterSet {
 public:
  CharacterSet() = default;
  CharacterSet(char32_t first, char32_t last) : bounds_{first, last + 1} {}
  explicit CharacterSet(char32_t c) : CharacterSet(c, c) {}
  // The characters whose value n in a table of unicode_tables.h has bit n set in `values`.
  static CharacterSet parse(std::string_view table, uint64_t values = 2);

  CharacterSet operator|(const CharacterSet& other) const;
  CharacterSet operator&(const CharacterSet& other) const { return ~(~*this | ~other); }
  CharacterSet operator~() const;
  bool operator==(const CharacterSet& other) const = default;

  bool empty() const { return bounds_.empty(); }
  bool contains(char32_t c) const;
  // In rising order, the first code point of each range and the first one after that range.
  const std::vector<char32_t>& bounds() const { return bounds_; }

 private:
  void add_last(char32_t begin, char32_t end);

  std::vector<char32_t> bounds_;
};

// The characters of a general category such as "L" or "Lu", or of a script such as "Han", in either case.
std::optional<CharacterSet> find_property(std::string_view name);
// Letters, marks, digits, connectors and the characters of the table `others`.
CharacterSet word_characters(std::string_view others);
CharacterSet white_space();

// A byte for each code point.
class CharacterMap {
 public:
  // The code points from the end of the run before up to `end` have this value.
  struct Run {
    char32_t end;
    uint8_t value;
  };

  // The last run must end at kCodePointCount.
  explicit CharacterMap(const std::vector<Run>& runs);
  // Gives 1 for the members and 0 for the rest.
  explicit CharacterMap(const CharacterSet& set);
  // Reads a table of unicode_tables.h.
  static CharacterMap parse(std::string_view table);

  uint8_t operator[](char32_t c) const { return values_[block_starts_[c / kBlock] + c % kBlock]; }

 private:
  static constexpr char32_t kBlock = 256;

  std::vector<uint32_t> block_starts_;  // Blocks that hold one value throughout share their place.
  std::vector<uint8_t> values_;
};

// A table of unicode_tables.h, which is read on its first use.
template <const std::string_view& Table>
const CharacterMap& character_table() {
  static const CharacterMap map = CharacterMap::parse(Table);
  return map;
}

inline bool is_white_space(char32_t c) {
  if (c < 0x80) return c == ' ' || (c >= '\t' && c <= '\r');
  return c == 0x85 || c == 0xA0 || c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 ||
         c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

// Where the white space that starts at `at` ends, and where the white space that ends at `at` starts.
size_t skip_white_space(std::string_view text, size_t at);
size_t skip_white_space_backward(std::string_view text, size_t at);

// The word characters of the pre-tokenizer Whitespace and of an added token's `single_word`.
const CharacterMap& word_character_table();

// The lower case of any character but İ, whose lower case is two characters.
char32_t to_lowercase(char32_t c);

}  // namespace taper::text::tokenization
