#include "wordpiece.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <stdexcept>

namespace {

constexpr std::array<std::string_view, 5> kSpecial{"[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"};
constexpr int kLongestWord = 100;  // In characters.

bool is_in(int32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  return utf8proc_category(c) >= first && utf8proc_category(c) <= last;
}

bool is_space(int32_t c) {
  return c == '\t' || c == '\n' || c == '\r' || is_in(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

// Controls and accents.
bool is_dropped(int32_t c) {
  return c == 0xFFFD || utf8proc_category(c) == UTF8PROC_CATEGORY_MN ||
         is_in(c, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

// Punctuation and Chinese characters.
bool stands_alone(int32_t c) {
  constexpr std::pair<int32_t, int32_t> kRanges[] = {
    {'!', '/'},         {':', '@'},         {'[', '`'},        {'{', '~'},
    {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
    {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  return is_in(c, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO) ||
         std::ranges::any_of(kRanges,
                             [&](const auto& range) { return c >= range.first && c <= range.second; });
}

// In lower case, and without accents.
std::vector<std::string> words_in(std::string_view text) {
  const auto decompose = [&](std::vector<int32_t>& to) {
    return utf8proc_decompose(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), to.data(),
                              std::ssize(to), UTF8PROC_DECOMPOSE);
  };
  std::vector<int32_t> characters;
  const ptrdiff_t count = decompose(characters);
  if (count < 0) throw std::invalid_argument("the text is not UTF-8");
  characters.resize(count);
  decompose(characters);

  std::vector<std::string> words(1);
  for (const int32_t c : characters) {
    if (is_space(c) || stands_alone(c)) words.emplace_back();
    if (is_space(c) || is_dropped(c)) continue;
    std::array<uint8_t, 4> bytes{};
    words.back().append(bytes.begin(),
                        bytes.begin() + utf8proc_encode_char(utf8proc_tolower(c), bytes.data()));
    if (stands_alone(c)) words.emplace_back();
  }
  return words;
}

}  // namespace

WordPiece::WordPiece(const std::string& vocabulary) {
  std::istringstream lines(vocabulary);
  int64_t id = 0;
  for (std::string piece; std::getline(lines, piece);) ids_[piece] = id++;
  for (const std::string_view special : kSpecial) {
    if (!ids_.contains(std::string(special)))
      throw std::runtime_error("the vocabulary has no " + std::string(special));
  }
}

// The longest piece that fits comes first. A word that pieces cannot cover is unknown as a whole.
void WordPiece::add_word(const std::string& word, std::vector<int64_t>& ids) const {
  const size_t before = ids.size();
  const bool is_too_long =
      std::ranges::count_if(word, [](char byte) { return (byte & 0xC0) != 0x80; }) > kLongestWord;
  for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
    auto found = ids_.end();
    for (end = is_too_long ? 0 : word.size(); end > begin; --end) {
      found = ids_.find((begin > 0 ? "##" : "") + word.substr(begin, end - begin));
      if (found != ids_.end()) break;
    }
    if (found == ids_.end()) {
      ids.resize(before);
      return ids.push_back(ids_.at("[UNK]"));
    }
    ids.push_back(found->second);
  }
}

std::vector<int64_t> WordPiece::encode(std::string_view text, size_t longest) const {
  std::vector<int64_t> ids{ids_.at("[CLS]")};
  for (size_t begin = 0, end = 0; end <= text.size(); ++end) {
    const auto* special =
        std::ranges::find_if(kSpecial, [&](auto name) { return text.substr(end).starts_with(name); });
    if (special == kSpecial.end() && end < text.size()) continue;
    for (const std::string& word : words_in(text.substr(begin, end - begin))) {
      if (ids.size() < longest) add_word(word, ids);
    }
    if (special == kSpecial.end()) break;
    ids.push_back(ids_.at(std::string(*special)));
    begin = end + special->size();
  }
  ids.resize(std::min(ids.size(), longest - 1));
  ids.push_back(ids_.at("[SEP]"));
  return ids;
}
