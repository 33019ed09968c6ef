#include "text/tokenizer/characters.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/text.h"

namespace taper::text::tokenization {
namespace {

uint32_t from_hexadecimal(std::string_view digits) {
  uint32_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  return value;
}

// A table lists runs as "length:value". A run without a value has that of the run before the last.
std::vector<CharacterMap::Run> parse_runs(std::string_view table) {
  std::vector<CharacterMap::Run> runs;
  std::array<uint8_t, 2> values{0, 1};
  char32_t end = 0;
  for (std::string_view word : split_text(table, ' ')) {
    end += from_hexadecimal(take_until(word, ':'));
    uint8_t& value = values[runs.size() % 2];
    if (!word.empty()) value = static_cast<uint8_t>(from_hexadecimal(word));
    runs.push_back({end, value});
  }
  return runs;
}

std::vector<CharacterMap::Run> runs_of(const CharacterSet& set) {
  std::vector<CharacterMap::Run> runs;
  for (const char32_t bound : set.bounds()) runs.push_back({bound, static_cast<uint8_t>(runs.size() % 2)});
  runs.push_back({kCodePointCount, 0});
  return runs;
}

// Sets bit n if `wanted` is the nth of `names`, or is that name's first letter and `by_initial` is true.
uint64_t values_named(std::string_view names, std::string_view wanted, bool by_initial) {
  const auto same_letter = [](char a, char b) { return (a | 0x20) == (b | 0x20); };
  uint64_t values = 0;
  uint64_t bit = 1;
  for (const std::string_view name : split_text(names, ' ')) {
    bit <<= 1;
    if (std::ranges::equal(by_initial ? name.substr(0, 1) : name, wanted, same_letter)) values |= bit;
  }
  return values;
}

}  // namespace

CharacterSet CharacterSet::parse(std::string_view table, uint64_t values) {
  CharacterSet set;
  char32_t begin = 0;
  for (const CharacterMap::Run& run : parse_runs(table)) {
    if ((values >> run.value & 1) != 0) set.add_last(begin, run.end);
    begin = run.end;
  }
  return set;
}

void CharacterSet::add_last(char32_t begin, char32_t end) {
  if (!empty() && begin <= bounds_.back()) {
    bounds_.back() = std::max(bounds_.back(), end);
  } else {
    bounds_.insert(bounds_.end(), {begin, end});
  }
}

CharacterSet CharacterSet::operator|(const CharacterSet& other) const {
  CharacterSet set;
  auto mine = bounds_.begin();
  auto theirs = other.bounds_.begin();
  while (mine != bounds_.end() || theirs != other.bounds_.end()) {
    auto& lower = theirs == other.bounds_.end() || (mine != bounds_.end() && *mine < *theirs) ? mine : theirs;
    set.add_last(lower[0], lower[1]);
    lower += 2;
  }
  return set;
}

CharacterSet CharacterSet::operator~() const {
  CharacterSet set;
  char32_t begin = 0;
  for (size_t i = 0; i < bounds_.size(); i += 2) {
    if (begin < bounds_[i]) set.add_last(begin, bounds_[i]);
    begin = bounds_[i + 1];
  }
  if (begin < kCodePointCount) set.add_last(begin, kCodePointCount);
  return set;
}

bool CharacterSet::contains(char32_t c) const {
  return (std::ranges::upper_bound(bounds_, c) - bounds_.begin()) % 2 == 1;
}

std::optional<CharacterSet> find_property(std::string_view name) {
  if (const uint64_t values = values_named(kCategoryNames, name, name.size() == 1))
    return CharacterSet::parse(kCategories, values);
  if (const uint64_t values = values_named(kScriptNames, name, false))
    return CharacterSet::parse(kScripts, values);
  return std::nullopt;
}

CharacterSet word_characters(std::string_view others) {
  uint64_t values = 0;
  for (const std::string_view name : {"L", "M", "Nd", "Nl", "Pc"})
    values |= values_named(kCategoryNames, name, name.size() == 1);
  return CharacterSet::parse(kCategories, values) | CharacterSet::parse(others);
}

CharacterSet white_space() {
  constexpr char32_t kLastWhiteSpace = 0x3000;
  CharacterSet set;
  for (char32_t c = 0; c <= kLastWhiteSpace; ++c) {
    if (is_white_space(c)) set = set | CharacterSet(c);
  }
  return set;
}

CharacterMap::CharacterMap(const std::vector<Run>& runs) {
  std::array<std::optional<uint32_t>, 256> uniform_blocks;
  auto run = runs.begin();
  for (char32_t first = 0; first < kCodePointCount; first += kBlock) {
    while (run->end <= first) ++run;
    const auto start = static_cast<uint32_t>(values_.size());
    if (run->end >= first + kBlock) {
      std::optional<uint32_t>& shared = uniform_blocks[run->value];
      if (!shared) {
        shared = start;
        values_.resize(start + kBlock, run->value);
      }
      block_starts_.push_back(*shared);
      continue;
    }
    block_starts_.push_back(start);
    for (char32_t c = first; c < first + kBlock; ++c) {
      while (run->end <= c) ++run;
      values_.push_back(run->value);
    }
  }
}

CharacterMap::CharacterMap(const CharacterSet& set) : CharacterMap(runs_of(set)) {}

CharacterMap CharacterMap::parse(std::string_view table) { return CharacterMap(parse_runs(table)); }

size_t skip_white_space(std::string_view text, size_t at) {
  while (at < text.size() && is_white_space(character_at(text, at))) at += character_size(text[at]);
  return at;
}

size_t skip_white_space_backward(std::string_view text, size_t at) {
  while (at > 0 && is_white_space(character_at(text, previous_character(text, at))))
    at = previous_character(text, at);
  return at;
}

const CharacterMap& word_character_table() {
  static const CharacterMap map(word_characters(kOtherWordCharacters));
  return map;
}

char32_t to_lowercase(char32_t c) {
  if (!character_table<kChangedByLowercase>()[c]) return c;
  const auto lower = static_cast<char32_t>(utf8proc_tolower(static_cast<int32_t>(c)));
  if (lower != c) return lower;
  for (std::string_view pairs = kNewLowercase; !pairs.empty();) {
    std::string_view pair = take_until(pairs, ' ');
    if (from_hexadecimal(take_until(pair, ':')) == c) return from_hexadecimal(pair);
  }
  return c;
}

}  // namespace taper::text::tokenization
